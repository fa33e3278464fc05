"""Measures activation memory by one method for any trainer, with no help from it."""

import gc
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def held_for_backward(step: Callable[[], object]) -> int:
    """The bytes that `step` has allocated and still holds when its first backward begins, other than parameters.

    So the parameters that ZeRO-3 has gathered do not count, and a gradient that a fused loss has made early does.
    """
    with _Allocations() as allocations:
        step()
    if allocations.held is None:
        raise ValueError("the step has no backward")
    return allocations.held


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.held: int | None = None
        self._alive: WeakSet[UntypedStorage] = WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.held is None and torch._C._current_graph_task_id() != -1:
            gc.collect()
            parameters = _storages([x for x in gc.get_objects() if type(x) is nn.Parameter])
            self.held = sum(storage.nbytes() for storage in set(self._alive) - parameters)
        result = op(*args, **(kwargs or {}))
        if self.held is None:
            self._alive |= _storages(result) - _storages((args, kwargs))
        return result


def _storages(values: object) -> set[UntypedStorage]:
    return {x.untyped_storage() for x in tree_leaves(values) if type(x) in (Tensor, nn.Parameter) and not x.is_sparse}

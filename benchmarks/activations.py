"""Measures activation memory by one method for any trainer, with no help from it."""

import gc
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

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


def forward_peak(step: Callable[[], object]) -> int:
    """The most bytes that the tensors which `step` makes outside backward hold at once, before its last backward.

    So every micro-batch counts, with its temporaries, and neither backward's gradients nor the optimizer do.
    """
    with _ForwardPeak() as meter:
        step()
    if meter.peak is None:
        raise ValueError("the step has no backward")
    return meter.peak


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.held: int | None = None
        self._alive: WeakSet[UntypedStorage] = WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.held is None and _in_backward():
            gc.collect()
            parameters = _storages([x for x in gc.get_objects() if type(x) is nn.Parameter])
            self.held = sum(storage.nbytes() for storage in set(self._alive) - parameters)
        result = op(*args, **(kwargs or {}))
        if self.held is None:
            self._alive |= _storages(result) - _storages((args, kwargs))
        return result


class _ForwardPeak(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak: int | None = None
        self._so_far = 0
        self._sizes: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if _in_backward():
            self.peak = self._so_far
        elif made := _storages(result) - _storages((args, kwargs)):
            self._sizes.update({storage: storage.nbytes() for storage in made})
            self._so_far = max(self._so_far, sum(self._sizes.values()))
        return result


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _storages(values: object) -> set[UntypedStorage]:
    return {x.untyped_storage() for x in tree_leaves(values) if type(x) in (Tensor, nn.Parameter) and not x.is_sparse}

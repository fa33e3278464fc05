"""Counts the bytes of the tensors that are alive, on any device."""

import weakref
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorMeter(TorchDispatchMode):
    """Measures the peak bytes of live tensors, from each op's results.

    torch's profiler would miss the tensors that gloo's own threads free.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak: int = 0
        self._total = 0
        self._sizes: dict[int, int] = {}
        self._freed: list[int] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        while self._freed:
            self._total -= self._sizes.pop(self._freed.pop())
        for x in tree_leaves(result):
            if isinstance(x, Tensor) and not (x.is_meta or x.is_sparse) and id(x.untyped_storage()) not in self._sizes:
                storage = x.untyped_storage()
                self._sizes[id(storage)] = storage.nbytes()
                self._total += storage.nbytes()
                weakref.finalize(storage, self._freed.append, id(storage))
        self.peak = max(self.peak, self._total)
        return result

"""Adds a weight's gradient straight to its `grad`, where autograd would make a tensor of its size and add that.

Autograd still runs the parameter's hooks, by which ZeRO knows that a gradient is ready.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional as F

from dscc.runtime.ops.derivatives import first_order
from dscc.runtime.ops.matmul import add_matmul

_open: set[int] = set()
"""The ids of the parameters whose gradients are added in place. Backward may run on another thread."""


@contextmanager
def accumulating(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Only for backward passes that dscc starts itself. A user's `autograd.grad` must leave `grad` alone."""
    ids = {id(parameter) for parameter in parameters if not _is_watched(parameter)}
    _open.update(ids)
    try:
        yield
    finally:
        _open.difference_update(ids)


def is_accumulating() -> bool:
    return bool(_open)


def _is_watched(parameter: nn.Parameter) -> bool:
    """Whether a user's hook wants to see its gradient."""
    hooks = (parameter._backward_hooks or {}).values()
    return any(not isinstance(hook, Shaping) for hook in hooks)


class Lent(Function):
    """A parameter's values as a tensor of their own, which stays valid when ZeRO-3 releases the parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0]


@dataclass(frozen=True, eq=False)
class Shaping:
    """A released parameter has no elements. A call gives it its shape without the memory, and no usable values."""

    parameter: Tensor
    shape: torch.Size

    def __call__(self, grad: Tensor | None = None) -> None:
        if self.parameter.shape != self.shape:
            self.parameter.data = self.parameter.new_full((), math.nan).expand(self.shape)


@dataclass(frozen=True)
class Sink:
    """Where the gradient of a matrix goes. Each method returns what is left for autograd to add."""

    parameter: Tensor | None
    transposed: bool

    @classmethod
    def of(cls, weight: Tensor) -> "Sink":
        """Only the parameter or its transpose counts. Another view of it may stand for a sum over ranks."""
        made: Any = weight.grad_fn
        transposed = type(made).__name__ == "TransposeBackward0"
        for passed in ("TransposeBackward0", f"{Lent.__name__}Backward"):
            made = made.next_functions[0][0] if type(made).__name__ == passed else made
        source = weight if made is None else getattr(made, "variable", None)
        if id(source) in _open and weight.requires_grad:
            return cls(source, transposed)
        return cls(None, weight.stride(1) != 1)

    @property
    def so_far(self) -> Tensor | None:
        grad = None if self.parameter is None else self.parameter.grad
        return grad.T if grad is not None and self.transposed else grad

    def add(self, term: Tensor, factor: Tensor | None = None) -> Tensor | None:
        """It takes `term` over."""
        if (so_far := self.so_far) is not None:
            _ = so_far.add_(term) if factor is None else so_far.addcmul_(term, factor)
            return None
        term = term if factor is None else term.mul_(factor)
        if self.parameter is None:
            return term
        grad = (term.T if self.transposed else term).to(self.parameter.grad_dtype).contiguous()
        Shaping(self.parameter, grad.shape)()
        self.parameter.grad = grad
        return None

    def add_matmul(self, left: Tensor, right: Tensor) -> Tensor | None:
        # In the layout of the parameter, so that nothing has to copy it.
        left, right = (right.T, left.T) if self.transposed else (left, right)
        if self.parameter is not None and self.parameter.grad is not None:
            add_matmul(self.parameter.grad, left, right)
            return None
        term = self.product(left, right)
        return self.add(term.T if self.transposed else term)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right`, in the dtype that the gradient is summed in."""
        if self.parameter is None or self.parameter.grad_dtype is left.dtype:
            return left @ right
        total = left.new_empty(len(left), right.size(1), dtype=self.parameter.grad_dtype)
        return add_matmul(total, left, right, overwrite=True)


def embedding(ids: Tensor, table: Tensor, padding: int | None = None) -> Tensor:
    """`F.embedding`, whose backward touches only the rows that were read, once the table has a gradient."""
    if torch.compiler.is_compiling() or (sink := Sink.of(table)).parameter is None:
        return F.embedding(ids, table, padding)
    return _Embedding.apply(ids, table, padding, sink)  # type: ignore[no-any-return]


class _Embedding(Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding: int | None, sink: Sink) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.entries, ctx.padding, ctx.sink = len(table), padding, sink
        return F.embedding(ids, table).detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        ids, so_far = ctx.saved_tensors[0].flatten(), ctx.sink.so_far
        grad = grad.reshape(len(ids), grad.size(-1)).to(ctx.sink.parameter.grad_dtype)
        if ctx.padding is not None:
            grad = grad.masked_fill((ids == ctx.padding).unsqueeze(1), 0)
        if so_far is None or len(ids) >= ctx.entries:
            return None, ctx.sink.add(_by_entry(grad, ids, ctx.entries)), None, None
        # Each token's terms are summed first, so the order in which a device adds the rows cannot change the result.
        ordered = ids.sort().values
        so_far.index_add_(0, ordered, _by_entry(grad, torch.searchsorted(ordered, ids.contiguous()), len(ids)))
        return None, None, None, None


def _by_entry(grad: Tensor, ids: Tensor, entries: int) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(grad, ids, entries, -1, False)  # type: ignore[no-any-return]

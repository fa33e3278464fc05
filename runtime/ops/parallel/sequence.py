"""A sequence sharded over the tensor-parallel ranks, and the collectives to and from its slices.

All slices have one width, so none is empty and every rank runs the same shapes. Places past the end repeat the last
token, on which every op is as finite as on the real one. Nothing reads them, and their gradient is zero.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from dscc.runtime.comm.group import Group, Pending


@dataclass(frozen=True)
class Slices:
    """`dim` holds `blocks` sequences of `length` tokens: more than one where the rows are flattened into it."""

    group: Group
    dim: int
    length: int
    blocks: int = 1

    @property
    def width(self) -> int:
        return (self.length + self.group.size - 1) // self.group.size

    def own(self, full: Tensor, *, gradient: bool = False) -> Tensor:
        """This rank's slice, as a copy, since a view would keep all of `full` alive."""
        part = full.new_empty(self._resized(full, self.length, self.width))
        self._grid(part, self.width).copy_(self._assigned(full, gradient)[self.group.rank])
        return part

    def summed(self, term: Tensor, *, gradient: bool = False, overlap: bool = False) -> Pending:
        """This rank's slice of the sum of the ranks' terms."""
        summing = self.group.scattered(self._assigned(term, gradient).contiguous(), overlap=overlap)
        sizes = self._resized(term, self.length, self.width)
        return lambda: summing().view(sizes).detach()

    def gathered(self, part: Tensor, *, overlap: bool = False) -> Pending:
        """The full sequence."""
        gathering = self.group.gathered(self._grid(part, self.width).contiguous(), overlap=overlap)
        sizes = self._resized(part, self.width, self.length)
        # Autograd forbids writes to a function's result that is a view, and a model's own code may write.
        return lambda: self._joined(gathering()).view(sizes).detach()

    def _joined(self, parts: Tensor) -> Tensor:
        """The slices' real tokens, in order."""
        if torch.compiler.is_compiling():  # Slicing would make it ask whether there are spare places.
            return parts.transpose(0, 1).flatten(1, 2).index_select(1, torch.arange(self.length, device=parts.device))
        return torch.cat([x[:, : max(self.length - rank * self.width, 0)] for rank, x in enumerate(parts)], 1)

    def _grid(self, x: Tensor, tokens: int) -> Tensor:
        after = self._per_token(x, tokens) * math.prod(x.shape[self.dim + 1 :])
        return x.reshape(math.prod(x.shape[: self.dim]) * self.blocks, tokens, after)

    def _resized(self, x: Tensor, old: int, new: int) -> tuple[int, ...]:
        return (*x.shape[: self.dim], self.blocks * new * self._per_token(x, old), *x.shape[self.dim + 1 :])

    def _per_token(self, x: Tensor, tokens: int) -> int:
        """The entries of `dim` for each token. Quotients of free sizes would nest, and slow `torch.compile` down."""
        return 1 if x.size(self.dim) == self.blocks * tokens else x.size(self.dim) // (self.blocks * tokens)

    def _assigned(self, full: Tensor, gradient: bool) -> Tensor:
        """Each rank's slice, along a new first dim."""
        grid = self._grid(full, self.length)
        if torch.compiler.is_compiling():  # One graph then serves lengths with spare places and without.
            places = torch.arange(self.width * self.group.size, device=grid.device)
            grid = grid.index_select(1, places.clamp(max=self.length - 1))
            grid = grid.masked_fill((places >= self.length).unsqueeze(1), 0) if gradient else grid
        elif spare := self.width * self.group.size - self.length:
            filler = torch.zeros_like(grid[:, -1:]) if gradient else grid[:, -1:]
            grid = torch.cat([grid, filler.expand(-1, spare, -1)], 1)
        return torch.unflatten(grid, 1, (self.group.size, self.width)).transpose(0, 1)


class ToSlice(Function):
    """Takes this rank's slice of a replicated value or, if `local`, of the sum of the ranks' terms."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slices: Slices, local: bool) -> Tensor:
        ctx.slices = slices
        return slices.summed(x)() if local else slices.own(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ctx.slices.gathered(grads[0])(), None, None


class FromSlices(Function):
    """Gathers slices into a replicated value or, if `local`, into one of whose gradient each rank has a term."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, slices: Slices, local: bool) -> Tensor:
        ctx.slices, ctx.local = slices, local
        return slices.gathered(part)()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (grad,), slices = grads, ctx.slices
        return slices.summed(grad, gradient=True)() if ctx.local else slices.own(grad, gradient=True), None, None

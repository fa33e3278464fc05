"""The collectives between the ranks that share a layer.

A value is either *replicated*, the same on every rank and with its full gradient on each, or *local*, where a rank
has some indices and the true gradient is the sum of the ranks' gradients. These ops lead from one kind to the other.
Under sequence parallelism a third kind is a *slice*: some of the tokens, with their full gradient.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F

from dscc.runtime.comm.group import Group
from dscc.runtime.ops.accumulation import embedding
from dscc.runtime.ops.parallel.linears import Entry, linears
from dscc.runtime.ops.parallel.sequence import FromSlices, Slices, ToSlice
from dscc.runtime.spec.layout import Assignment
from dscc.runtime.tensors.parts import indices, select
from dscc.runtime.tensors.rng import next_seed, seeded

T = TypeVar("T")


@dataclass(frozen=True)
class TensorGroup(Group):
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def pick(self, *values: T) -> T:
        """This rank's among one value for each rank."""
        return values[self.rank]

    def sum(self, partial: Tensor) -> Tensor:
        """Local to replicated. Forward: all-reduce, in place. Backward: nothing."""
        result: Tensor = _Sum.apply(partial.contiguous(), self)
        return result

    def sum_grad(self, whole: Tensor) -> Tensor:
        """Replicated to local. Forward: nothing. Backward: all-reduce."""
        result: Tensor = _SumGrad.apply(whole, self)
        return result

    def agree(self, whole: Tensor) -> Tensor:
        """Forward: the first rank's bits on all, so that they decide alike. Backward: nothing."""
        result: Tensor = _Agree.apply(whole, self)
        return result

    def sum_grads(self, *wholes: Tensor) -> tuple[Tensor, ...]:
        """`sum_grad` for several tensors of one dtype, in one all-reduce."""
        if not torch.is_grad_enabled():  # Dynamo would then call `forward` without `ctx`, if there are just two.
            return wholes
        results: tuple[Tensor, ...] = _SumGrads.apply(self, *wholes)
        return results

    def project(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None] | None = None,
        *,
        along: tuple[int, ...] | None = None,
        join: bool = True,
        unshared: Sequence[int] = (),
    ) -> Any:
        """`linears` of `sum_grad(x)`, or of `all_gather(x, *along)`. A single result comes bare."""
        entry = Entry(self, Slices(self, *along) if along else None)
        results = linears(x, weights, biases, join=join, unshared=unshared, entry=entry)
        return results if len(results) > 1 else results[0]

    def reduce_scatter(self, partial: Tensor, dim: int, length: int, blocks: int = 1) -> Tensor:
        """Local to slice. Forward: reduce-scatter. Backward: all-gather."""
        result: Tensor = ToSlice.apply(partial, Slices(self, dim, length, blocks), True)
        return result

    def all_gather(self, part: Tensor, dim: int, length: int, blocks: int = 1) -> Tensor:
        """Slice to local. Forward: all-gather. Backward: reduce-scatter."""
        result: Tensor = FromSlices.apply(part, Slices(self, dim, length, blocks), True)
        return result

    def split(self, whole: Tensor, dim: int, length: int, blocks: int = 1) -> Tensor:
        """Replicated to slice. Forward: keep this rank's tokens. Backward: all-gather."""
        result: Tensor = ToSlice.apply(whole, Slices(self, dim, length, blocks), False)
        return result

    def join(self, part: Tensor, dim: int, length: int, blocks: int = 1) -> Tensor:
        """Slice to replicated. Forward: all-gather. Backward: keep this rank's tokens."""
        result: Tensor = FromSlices.apply(part, Slices(self, dim, length, blocks), False)
        return result

    def sum_shared_grad(self, held: Tensor, dim: int, assignment: Assignment) -> Tensor:
        """Forward: nothing. Backward: sum each index that `assignment` gives to several ranks, among those ranks."""
        result: Tensor = _SumSharedGrad.apply(held, dim, assignment, self)
        return result

    def gather(self, part: Tensor, dim: int, assignment: Assignment) -> Tensor:
        """Local to replicated, for one run a rank. Forward: all-gather. Backward: keep this rank's run."""
        result: Tensor = _Gather.apply(part, dim, assignment, self)
        return result

    def assemble(self, held: Tensor, dim: int, assignment: Assignment) -> Tensor:
        """`gather` for any assignment, by an all-reduce."""
        result: Tensor = _Assemble.apply(held, dim, assignment, self)
        return result

    def take(self, x: Tensor, dim: int, assignment: Assignment) -> Tensor:
        """This rank's indices of `dim`."""
        return select(x, {dim: assignment.runs[self.rank]})

    def take_each(self, x: Tensor, dim: int, assignment: Assignment, repeats: int) -> Tensor:
        """`take`, within each of `repeats` equal blocks of `dim`: the heads of each row, say."""
        return self.take(x.unflatten(dim, (repeats, -1)), dim + 1, assignment).flatten(dim, dim + 1)

    def embed(self, ids: Tensor, rows: Tensor, assignment: Assignment, padding: int | None = None) -> Tensor:
        """This rank's term of a lookup: its own rows of the table, and zeros for other ranks' tokens."""
        ((start, stop),) = assignment.runs[self.rank]
        foreign = (ids < start) | (ids >= stop)
        padding = padding - start if padding is not None and start <= padding < stop else None
        return embedding((ids - start).masked_fill_(foreign, 0), rows, padding).masked_fill_(foreign[..., None], 0)

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's `x` along a new first dim, outside autograd."""
        return self.gathered(x.contiguous())()

    @contextmanager
    def own_rng(self) -> Iterator[None]:
        """Random numbers that differ between ranks, while the stream that the ranks share stays in step."""
        with seeded(self.device, next_seed(), self.rank):
            yield


class _Sum(Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: TensorGroup) -> Tensor:
        if torch.compiler.is_compiling():  # It cannot follow the write, and takes the copy out again.
            return group.summed(partial.clone())()
        ctx.mark_dirty(partial)
        return group.summed(partial)()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0], None


class _SumGrad(Function):
    @staticmethod
    def forward(ctx: Any, full: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return full

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        # Autograd may have handed the same tensor to another node, so it cannot be summed in place.
        return ctx.group.summed(grads[0].clone(memory_format=torch.contiguous_format))(), None


class _Agree(Function):
    @staticmethod
    def forward(ctx: Any, full: Tensor, group: TensorGroup) -> Tensor:
        return _of_first(full, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0], None


class AgreeGrad(Function):
    """Forward: nothing. Backward: the first rank's bits on all."""

    @staticmethod
    def forward(ctx: Any, full: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return full

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _of_first(grads[0], ctx.group), None


def _of_first(x: Tensor, group: TensorGroup) -> Tensor:
    """As a sum with zeros, which unlike a broadcast can stay inside a graph of `torch.compile`."""
    term = x.new_zeros(x.shape) if group.rank else x.clone(memory_format=torch.contiguous_format)
    return group.summed(term)()


class _SumGrads(Function):
    @staticmethod
    def forward(ctx: Any, group: TensorGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        total = ctx.group.summed(torch.cat([grad.flatten() for grad in grads]))()
        parts = total.split([grad.numel() for grad in grads])
        return None, *(part.view(grad.shape) for part, grad in zip(parts, grads, strict=True))


class _SumSharedGrad(Function):
    @staticmethod
    def forward(ctx: Any, held: Tensor, dim: int, assignment: Assignment, group: TensorGroup) -> Tensor:
        ctx.dim, ctx.assignment, ctx.group = dim, assignment, group
        return held

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return sum_among_holders(grads[0], ctx.dim, ctx.assignment, ctx.group), None, None, None


def sum_among_holders(held: Tensor, dim: int, assignment: Assignment, group: Group) -> Tensor:
    """A copy of `held`, in which each index that `assignment` gives to several ranks has the sum of theirs."""
    count, here, slots = _shared(assignment, group.rank, held.device)
    shared = held.new_zeros((*held.shape[:dim], count, *held.shape[dim + 1 :]))
    shared.index_copy_(dim, slots, held.index_select(dim, here))
    group.summed(shared)()
    return held.index_copy(dim, here, shared.index_select(dim, slots))


@cache
def _shared(assignment: Assignment, rank: int, device: torch.device) -> tuple[int, Tensor, Tensor]:
    """How many indices have several holders; where this rank's are in its tensor, and among all of those."""
    mask = assignment.mask
    shared = mask.sum(axis=0) > 1
    here, slots = np.flatnonzero(shared[mask[rank]]), np.flatnonzero(mask[rank][shared])
    return int(shared.sum()), torch.from_numpy(here).to(device), torch.from_numpy(slots).to(device)


class _Gather(Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, dim: int, assignment: Assignment, group: TensorGroup) -> Tensor:
        ctx.dim, ctx.runs = dim, assignment.runs[group.rank]
        # gloo gathers equal sizes only.
        padding = (0, 0) * (part.ndim - dim - 1) + (0, max(assignment.counts) - part.size(dim))
        parts = group.stack(F.pad(part, padding) if padding[-1] else part)
        return torch.cat(
            [padded.narrow(dim, 0, count) for padded, count in zip(parts, assignment.counts, strict=True)], dim
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return select(grads[0], {ctx.dim: ctx.runs}), None, None, None


class _Assemble(_Gather):
    @staticmethod
    def forward(ctx: Any, part: Tensor, dim: int, assignment: Assignment, group: TensorGroup) -> Tensor:
        ctx.dim, ctx.runs = dim, assignment.runs[group.rank]
        owned = select(part, {dim: assignment.owned.within(assignment).runs[group.rank]})
        full = part.new_zeros((*part.shape[:dim], assignment.size, *part.shape[dim + 1 :]))
        full.index_copy_(dim, indices(assignment.owned.runs[group.rank], part.device), owned)
        return group.summed(full)()

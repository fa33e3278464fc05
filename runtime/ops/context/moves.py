"""Moves values between the ranks' shares of a list and the rows, on which a mixer or the loss's end runs."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import Function

from dscc.runtime.comm.group import Group
from dscc.runtime.ops.context.exchange import Channels, Shares
from dscc.runtime.ops.context.shares import SharedTokens


@_disable_dynamo
def gather_rows(
    x: Tensor, live: SharedTokens, dims: tuple[int, int] = (0, 1), *, labelled: bool = False, split: int | None = None
) -> Tensor:
    """`to_rows`, from all ranks' shares. With `split`, a rank gets only its `own_part` of that dim."""
    moved, channels = _layout(x.shape, dims, split, live.group.size)
    exchange = live.to_rows(labelled, by_queries=split == dims[1])
    leading = tuple(range(len(moved)))
    places = exchange.fetch(x.movedim(moved, leading).squeeze(0), channels)
    return torch.unflatten(places, 0, (len(live.live_places), -1)).movedim(leading, moved)


@_disable_dynamo
def scatter_tokens(
    x: Tensor, live: SharedTokens, dims: tuple[int, int] = (0, 1), *, labelled: bool = False, split: int
) -> Tensor:
    """`to_tokens`, for a value of which each rank has its `own_part` of the dim `split`."""
    sizes = [size * live.group.size if dim == split else size for dim, size in enumerate(x.shape)]
    moved, channels = _layout(torch.Size(sizes), dims, split, live.group.size)
    listed, exchange = live.from_rows(labelled, by_queries=split == dims[1])
    leading = tuple(range(len(moved)))
    share = exchange.give_back(x.movedim(moved, leading).flatten(0, 1)[listed], channels)
    return share.unsqueeze(0).movedim(leading, moved)


@_disable_dynamo
def own_part(x: Tensor, live: SharedTokens, dim: int) -> Tensor:
    """This rank's run of a replicated value's channels, or of its places."""
    part = Shares.even(x.size(dim), live.group.size).computed(live.group.rank)
    return x.narrow(dim, part.start, part.stop - part.start)


@_disable_dynamo
def fetch_labelled(x: Tensor, live: SharedTokens, dim: int = 1) -> Tensor:
    """`to_labelled`. The labelled places are shared out anew, as they may all lie at a row's end."""
    return x if live.to_labelled is None else live.to_labelled.fetch(x.movedim(dim, 0)).movedim(0, dim)


@_disable_dynamo
def sum_shares(term: Tensor, live: SharedTokens) -> Tensor:
    """A loss over all labelled places, from that over this rank's."""
    total: Tensor = _Sum.apply(term, live.group, live.has_stand_in(labelled=True))
    return total


@_disable_dynamo
def weigh_share(count: Any, live: SharedTokens, *, labelled: bool = False) -> Any:
    """A count over this rank's share, scaled so that the ranks' mean is the count over the list."""
    return count * (0 if live.has_stand_in(labelled) else live.group.size)


@_disable_dynamo
def mean_grad(x: Tensor, live: SharedTokens) -> Tensor:
    """Forward: nothing. Backward: the ranks' mean, for replicated code that must see the true gradient."""
    result: Tensor = _MeanGrad.apply(x, live.group)
    return result


def _layout(
    sizes: torch.Size, dims: tuple[int, int], split: int | None, ranks: int
) -> tuple[tuple[int, ...], Channels | None]:
    """The dims that an exchange takes first."""
    if split is None or split in dims:
        return dims, None
    return (*dims, split), Channels.even(sizes[split], ranks)


class _Sum(Function):
    """What follows is the same on all ranks, and so is the gradient. Its sum then needs no collective."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group, is_stand_in: bool) -> Tensor:
        ctx.factor = 0 if is_stand_in else group.size
        wide = torch.promote_types(term.dtype, torch.float32)
        own = torch.zeros_like(term, dtype=wide) if is_stand_in else term.to(wide, copy=True)
        return group.summed(own)().to(term.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0] * ctx.factor, None, None


class _MeanGrad(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ctx.group.summed((grads[0] / ctx.group.size).contiguous())(), None

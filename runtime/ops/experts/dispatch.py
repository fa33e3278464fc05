"""The ops that take tokens to their experts and back. A *route* is one choice of one token.

With `k` choices a token, route `r` is that of token `r // k`, and `order` lists the routes sorted by their experts.
Each sum over a token's routes is a gather, never a scatter, so it is deterministic on every device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F

from dscc.runtime.ops.derivatives import first_order
from dscc.runtime.tensors.counts import on_device, on_host

CPU_CHUNK = 2**16
"""So many elements stay in a core's cache for the three passes that `combine`'s backward makes over them."""


def dispatch(tokens: Tensor, order: Tensor, k: int) -> Tensor:
    """A row for each route, in `order`."""
    return _Dispatch.apply(tokens, order, k)  # type: ignore[no-any-return]


def combine(rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    """For each token, the sum of its routes' rows times their `weights`, which have a column for each choice."""
    return _Combine.apply(rows, order, weights.to(rows.dtype))  # type: ignore[no-any-return]


def split_rows(rows: Tensor, counts: Tensor) -> list[Tensor]:
    """Each expert's rows. Any that are left over were dropped."""
    sizes = on_host(counts)
    return [*rows.split([*sizes, len(rows) - sum(sizes)])[:-1]]


def join_rows(parts: Sequence[Tensor], total: int) -> Tensor:
    """The reverse of `split_rows`, with zeros for the dropped rows."""
    return torch.cat([*parts, parts[0].new_zeros((total - sum(map(len, parts)), *parts[0].shape[1:]))])


def row_counts(*parts: Tensor) -> Tensor:
    return on_device([*map(len, parts)], parts[0].device)


def count_in_bins(values: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """`torch.histc`, for integers too. It is deterministic on every device, and the host does not wait for it."""
    values = values.flatten()
    start, stop = values.aminmax() if low == high else (low, high)
    if low == high:  # Then the values give the range, which is widened if they are all one.
        widening = start == stop
        start, stop = start - 1 * widening, stop + 1 * widening
    places = ((values - start) * bins // (stop - start)).sort().values
    # The last bin takes its upper edge too, so it ends where the values above that begin.
    edges = torch.searchsorted(places, torch.arange(bins, device=values.device, dtype=places.dtype))
    return edges.diff(append=(values <= stop).sum()[None]).to(values.dtype)


def group_sizes(ends: Tensor, total: int) -> Tensor:
    """The rows in each group of a `grouped_linear`, whose last group takes all that remain."""
    return torch.diff(ends[:-1], prepend=ends.new_zeros(1), append=ends.new_full((1,), total))


def _places(order: Tensor, k: int) -> Tensor:
    """For each token, where its routes are in `order`."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device)).view(-1, k)


class _Dispatch(Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, k: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.k = k
        return tokens.index_select(0, order // k)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        return F.embedding_bag(_places(ctx.saved_tensors[0], ctx.k), grad.contiguous(), mode="sum"), None, None


class _Combine(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        places = _places(order, weights.size(1))
        ctx.save_for_backward(rows, order, weights, places)
        return F.embedding_bag(places, rows.detach(), mode="sum", per_sample_weights=weights.detach().contiguous())

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, order, weights, places = ctx.saved_tensors
        grad, tokens, factors = grad.contiguous(), order // weights.size(1), weights.flatten()[order].unsqueeze(1)
        spread, dots = rows.new_empty(rows.shape), rows.new_empty(len(rows))
        step = max(1, CPU_CHUNK // rows.size(1)) if rows.is_cpu else len(rows)
        for chunk in (slice(start, start + step) for start in range(0, len(rows), step)):
            torch.index_select(grad, 0, tokens[chunk], out=spread[chunk])
            torch.linalg.vecdot(spread[chunk], rows[chunk], out=dots[chunk])
            spread[chunk].mul_(factors[chunk])
        return spread, None, dots[places]


def _fake_parts(rows: Tensor, counts: Tensor) -> list[Tensor]:
    sizes = [torch.library.get_ctx().new_dynamic_size() for _ in range(counts.size(0))]
    return [rows.new_empty((size, *rows.shape[1:])) for size in sizes]


def _fake_joined(parts: Sequence[Tensor], total: int) -> Tensor:
    return parts[0].new_empty((total, *parts[0].shape[1:]))


# As torch ops these two can be traced, though the sizes of the parts depend on values.
_library = torch.library.Library("dscc", "DEF")
for _function, _fake, _schema in (
    (split_rows, _fake_parts, "(Tensor rows, Tensor counts) -> Tensor[]"),
    (join_rows, _fake_joined, "(Tensor[] parts, SymInt total) -> Tensor"),
):
    _library.define(_function.__name__ + _schema)
    _library.impl(_function.__name__, _function, "Autograd")
    _library.impl(_function.__name__, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dscc::{_function.__name__}", _fake, lib=_library)
traceable: Any = torch.ops.dscc

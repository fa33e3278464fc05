"""Attention on a list of tokens."""

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from dscc.runtime.ops.attention.sdpa import scaled_dot_product_attention, takes_varying_lengths
from dscc.runtime.ops.tokens.live import LiveTokens
from dscc.runtime.ops.tokens.segments import Segments


def segments_of(live: LiveTokens, number: int = 0) -> Segments:
    """What stands for the mask of the reach with this `number`."""
    return live.segments[number]


@_disable_dynamo  # Its calls differ with every batch, and there is nothing between them to fuse.
def attend_tokens(
    query: Tensor, key: Tensor, value: Tensor, mask: Segments, dropout: float = 0.0, *, scale: float | None = None
) -> Tensor:
    """Each tensor is `[1, heads, tokens, width]`. Keys and values may have fewer heads than queries."""
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if mask.key_entries is not None:
        key, value = key.index_select(0, mask.key_entries), value.index_select(0, mask.key_entries)
    at_once = takes_varying_lengths(query, value) and mask.is_regular and not mask.is_one_batch
    result = (_at_once if at_once else _run_by_run)(query, key, value, mask, dropout, scale)
    return result.transpose(0, 1).unsqueeze(0)


def _at_once(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, dropout: float, scale: float | None
) -> Tensor:
    """The flash kernel aligns a segment's queries with its last keys, which is what a shared prefix needs."""
    reach = segments.reach
    query, key, value = map(_aligned, (query, key, value))
    behind, ahead = (-1 if window is None else window for window in (reach.behind, reach.ahead))
    options = {"scale": scale, "window_size_left": behind, "window_size_right": ahead}
    result: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, *segments.bounds, dropout, reach.ahead == 0, False, **options
    )[0]
    return result


def _aligned(x: Tensor) -> Tensor:
    """The kernel loads 16 bytes at a time."""
    steps = x.storage_offset(), *x.stride()[:-1]
    is_aligned = x.stride(-1) == 1 and all(step * x.itemsize % 16 == 0 for step in steps)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _run_by_run(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, dropout: float, scale: float | None
) -> Tensor:
    runs, is_grouped, results = segments.runs, key.size(1) != query.size(1), []
    queries = _parts(query, [run.segments * run.queries for run in runs])
    keys, values = (_parts(x, [run.segments * run.keys for run in runs]) for x in (key, value))
    for run, *tensors in zip(runs, queries, keys, values, strict=True):
        query, key, value = (torch.unflatten(x, 0, (run.segments, -1)).transpose(1, 2) for x in tensors)
        is_causal = run.mask is None and segments.reach.ahead == 0
        result = scaled_dot_product_attention(
            query, key, value, run.mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped
        )
        results.append(result.transpose(1, 2).flatten(0, 1))
    return torch.cat(results) if len(results) > 1 else results[0]


def _parts(x: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """The backward of a split copies, even if there is one part."""
    return x.split(sizes) if len(sizes) > 1 else (x,)

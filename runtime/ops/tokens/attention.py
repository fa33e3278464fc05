"""Attention on a list of tokens."""

import torch
from torch import Tensor

from dscc.runtime.ops.attention.sdpa import scaled_dot_product_attention, takes_varying_lengths
from dscc.runtime.ops.tokens.live import LiveTokens
from dscc.runtime.ops.tokens.segments import PaddedSegments, Segments

_Triple = tuple[Tensor, Tensor, Tensor]
"""The queries, the keys and the values, each `[tokens, heads, width]`."""


def segments_of(live: LiveTokens, number: int = 0) -> Segments:
    """What stands for the mask of the reach with this `number`."""
    return live.segments[number]


def attend_tokens(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Segments | PaddedSegments,
    dropout: float = 0.0,
    *,
    scale: float | None = None,
) -> Tensor:
    """Each tensor is `[1, heads, tokens, width]`. Keys and values may have fewer heads than queries."""
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if takes_varying_lengths(query, value) and mask.is_regular and not mask.is_one_batch:
        result = flash(_with_shared_keys((query, key, value), mask), mask.bounds, mask, dropout, scale)
    elif isinstance(mask, Segments):
        result = _run_by_run(_with_shared_keys((query, key, value), mask), mask, dropout, scale)
    else:
        result = _padded((query, key, value), mask, dropout, scale)
    return result.transpose(0, 1).unsqueeze(0)


def _with_shared_keys(tensors: _Triple, segments: Segments | PaddedSegments) -> _Triple:
    """Each segment gets its own copy of the keys and values of a prefix."""
    (query, key, value), entries = tensors, segments.key_entries
    return tensors if entries is None else (query, key.index_select(0, entries), value.index_select(0, entries))


def flash(
    tensors: _Triple,
    bounds: tuple[Tensor, Tensor, int, int],
    segments: Segments | PaddedSegments,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """The flash kernel aligns a segment's queries with its last keys, which is what a shared prefix needs."""
    left, right = (-1 if window is None else window for window in (segments.behind, segments.ahead))
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    result: Tensor = torch.ops.aten._flash_attention_forward(
        *map(_aligned, tensors), *bounds, dropout, segments.is_causal, False, **options
    )[0]
    return result


def _aligned(x: Tensor) -> Tensor:
    """The kernel loads 16 bytes at a time."""
    if torch.compiler.is_compiling():  # It chooses the strides itself.
        return x.contiguous()
    steps = x.storage_offset(), *x.stride()[:-1]
    is_aligned = x.stride(-1) == 1 and all(step * x.itemsize % 16 == 0 for step in steps)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _run_by_run(tensors: _Triple, segments: Segments, dropout: float, scale: float | None) -> Tensor:
    (query, key, value), runs, results = tensors, segments.runs, []
    queries = _parts(query, [run.segments * run.queries for run in runs])
    keys, values = (_parts(x, [run.segments * run.keys for run in runs]) for x in (key, value))
    for run, *parts in zip(runs, queries, keys, values, strict=True):
        batches = [torch.unflatten(x, 0, (run.segments, -1)) for x in parts]
        results.append(as_batch(batches, run.mask, segments.is_causal, dropout, scale))
    return torch.cat(results) if len(results) > 1 else results[0]


def _parts(x: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """The backward of a split copies, even if there is one part."""
    return x.split(sizes) if len(sizes) > 1 else (x,)


def _padded(tensors: _Triple, segments: PaddedSegments, dropout: float, scale: float | None) -> Tensor:
    """One call, in which each segment is as long as the longest."""
    if segments.is_one_batch:
        batches = [torch.unflatten(x, 0, segments.queries.shape) for x in tensors]
        return as_batch(batches, None, segments.is_causal, dropout, scale)
    entries = segments.queries, segments.keys, segments.keys
    batches = [x[own] for x, own in zip(tensors, entries, strict=True)]
    mask = None if segments.pairs is None else segments.pairs.mask(segments.behind, segments.ahead)
    return as_batch(batches, mask, segments.is_causal, dropout, scale).index_select(0, segments.results)


def as_batch(batches: list[Tensor], mask: Tensor | None, causal: bool, dropout: float, scale: float | None) -> Tensor:
    """From `[segments, places, heads, width]` to a list again."""
    query, key, value = (x.transpose(1, 2) for x in batches)
    is_grouped = key.size(1) != query.size(1)
    result = scaled_dot_product_attention(
        query, key, value, mask, dropout, causal and mask is None, scale=scale, enable_gqa=is_grouped
    )
    return result.transpose(1, 2).flatten(0, 1)

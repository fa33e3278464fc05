"""The flash kernel for lists of tokens: `_flash_attention_forward` with cumulative lengths, and its backward.

torch's own autograd formula joins the two. They refuse what the real ones do, and also the arguments on which those
would fault or leave garbage: misaligned memory, and bounds that do not fit the tensors.
"""

import ctypes
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor | None,
    key_bounds: Tensor | None,
    most_queries: int,
    most_keys: int,
    dropout: float,
    causal: bool,
    debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: Any,
) -> tuple[Tensor, ...]:
    _require((query_bounds is None) == (key_bounds is None), "the cumulative lengths must be both set or both not set")
    if query_bounds is None or debug_mask or any(x is not None for x in others.values()):
        raise NotImplementedError("the stand-in's flash kernel takes only plain lists of tokens")
    _check_tensors(query, key, value)
    _require(dropout < 1, "the dropout must be below 1")
    bounds = _bounds(query_bounds, query, most_queries), _bounds(key_bounds, key, most_keys)
    scores = _scores(query, key, bounds, scale, causal, window_size_left, window_size_right)
    logsumexp = scores.logsumexp(-1).nan_to_num(neginf=torch.inf)  # A query with no key gives zeros.
    state = torch.zeros(2, dtype=torch.int64, device=query.device)
    if dropout:
        state.random_()
    odds = (scores - logsumexp[..., None]).exp() * _kept(scores, dropout, state)
    result = torch.empty_like(query).copy_((odds @ _by_head(value, query)).transpose(0, 1))
    return result, logsumexp, state.view(torch.uint64), query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    most_queries: int,
    most_keys: int,
    dropout: float,
    causal: bool,
    state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    _check_tensors(query, key, value)
    _require(gradient.dtype == result.dtype == query.dtype, "query, out and dout must have the same dtype")
    _require(gradient.shape == result.shape == query.shape, "query, out and dout must have the same shape")
    bounds = _bounds(query_bounds, query, most_queries), _bounds(key_bounds, key, most_keys)
    scores = _scores(query, key, bounds, scale, causal, window_size_left, window_size_right)
    odds, kept = (scores - logsumexp[..., None]).exp(), _kept(scores, dropout, state)
    gradient, result, queries, keys, values = (_by_head(x, query) for x in (gradient, result, query, key, value))
    of_odds = gradient @ values.mT * kept
    of_scores = odds * (of_odds - (gradient * result).sum(-1, keepdim=True)) * _scale(query, scale)
    gradients = of_scores @ keys, of_scores.mT @ queries, (odds * kept).mT @ gradient
    return tuple(map(_summed_like, gradients, (query, key, value)))


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(f"FlashAttention: {message}")


def _check_tensors(query: Tensor, key: Tensor, value: Tensor) -> None:
    _require(query.dtype in (torch.float16, torch.bfloat16), "only the fp16 and bf16 data types are supported")
    for x in (query, key, value):
        _require(x.dtype == query.dtype, "query, key and value must have the same dtype")
        _require(x.is_cuda and x.device == query.device, "query, key and value must be on one CUDA device")
        _require(x.ndim == 3 and x.size(2) == query.size(2), "each tensor must be [tokens, heads, head size]")
        _require(x.stride(2) == 1, "an input tensor must have a contiguous last dimension")
    _require(key.shape == value.shape, "key and value must have the same shape")
    _require(query.size(2) <= 256 and query.size(2) % 8 == 0, "the head size must be a multiple of 8, at most 256")
    _require(query.size(1) % key.size(1) == 0, "the heads of key and value must divide those of query")
    for x in (query, key, value):
        steps = [x.stride(dim) * x.itemsize for dim in (0, 1) if x.size(dim) > 1]
        _require(all(offset % 16 == 0 for offset in (x.data_ptr(), *steps)), "misaligned address")


def _bounds(bounds: Tensor, tokens: Tensor, most: int) -> list[tuple[int, int]]:
    """Each segment's start and end."""
    _require(bounds.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _require(bounds.device == tokens.device, "cu_seqlens must be on the CUDA device")
    _require(bounds.ndim == 1 and bounds.is_contiguous(), "cu_seqlens must be contiguous")
    _require(len(bounds) > 1, "the batch size must be positive")
    values = _read(bounds, ctypes.c_int32)
    _require(values[0] == 0 and values[-1] == len(tokens), "cu_seqlens must cover the tokens")
    _require(all(0 <= end - start <= most for start, end in pairwise(values)), "a segment exceeds max_seqlen")
    return list(pairwise(values))


def _read(x: Tensor, kind: Any) -> list[int]:
    """As a kernel reads it, with no wait of the host's."""
    return list((kind * len(x)).from_address(x.data_ptr()))


def _scores(
    query: Tensor, key: Tensor, bounds: Any, scale: float | None, causal: bool, left: int | None, right: int | None
) -> Tensor:
    """`[heads, queries, keys]`. A segment's last query is aligned with its last key, and a negative window is none."""
    _require(len(bounds[0]) == len(bounds[1]), "cu_seqlens_q and cu_seqlens_k must have the same shape")
    right = 0 if causal else right
    allowed = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (first_query, query_end), (first_key, key_end) in zip(*bounds, strict=True):
        block = allowed[first_query:query_end, first_key:key_end].fill_(True)
        diagonal = block.size(1) - block.size(0)
        if right is not None and right >= 0:
            block.tril_(diagonal + right)
        if left is not None and left >= 0:
            block.triu_(diagonal - left)
    scores = _by_head(query, query) @ _by_head(key, query).mT * _scale(query, scale)
    return scores.masked_fill(~allowed.to(query.device, non_blocking=True), -torch.inf)


def _scale(query: Tensor, scale: float | None) -> float:
    return query.size(2) ** -0.5 if scale is None else scale


def _kept(scores: Tensor, dropout: float, state: Tensor) -> Tensor | float:
    """Dropout's factors, which follow from `state`."""
    if not dropout:
        return 1.0
    generator = torch.Generator().manual_seed(_read(state, ctypes.c_int64)[0])
    factors = (torch.rand(scores.shape, generator=generator) >= dropout) / (1 - dropout)
    return factors.to(scores.device, non_blocking=True)


def _by_head(x: Tensor, query: Tensor) -> Tensor:
    """`[heads, tokens, width]` in fp32, with a head for each of the query's."""
    return x.float().transpose(0, 1).repeat_interleave(query.size(1) // x.size(1), 0)


def _summed_like(gradient: Tensor, x: Tensor) -> Tensor:
    """The reverse of `_by_head`."""
    return torch.empty_like(x).copy_(gradient.unflatten(0, (x.size(1), -1)).sum(1).transpose(0, 1))

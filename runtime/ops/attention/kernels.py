"""Attention kernels other than `scaled_dot_product_attention`, behind one way of calling them."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Kernel = Callable[..., Tensor]


@cache
def is_flash_style(kernel: Kernel) -> bool:
    """Whether it is called as `flash_attn_func` is: heads after positions, and no mask."""
    try:
        return {"softmax_scale", "causal"} <= inspect.signature(kernel).parameters.keys()
    except (TypeError, ValueError):
        return False


def call_kernel(
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    if is_flash_style(kernel):
        tensors = (x.transpose(1, 2) for x in (query, key, value))
        return kernel(*tensors, dropout_p=dropout, softmax_scale=scale, causal=causal).transpose(1, 2)
    if kernel is not flex and (repeats := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return kernel(query, key, value, attn_mask=mask, dropout_p=dropout, is_causal=causal, scale=scale)


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """`flex_attention`, which skips the blocks that a boolean or a causal mask hides."""
    (rows, heads, length, _), keys = query.shape, key.size(2)
    grouped = heads != key.size(1)
    if query.is_cpu and any(x.requires_grad for x in (query, key, value)):  # There, torch has no backward for it.
        mask = None if is_causal else attn_mask
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped
        )
    full = None if attn_mask is None else attn_mask.expand(rows, heads, length, keys)
    score_mod = block_mask = None
    if is_causal:
        block_mask = _causal_blocks(length, keys, query.device)
    elif full is not None and full.dtype is torch.bool:
        block_mask = create_block_mask(lambda b, h, i, j: full[b, h, i, j], rows, heads, length, keys, query.device)
    elif full is not None:
        score_mod = lambda score, b, h, i, j: score + full[b, h, i, j]  # noqa: E731
    kernel = flex_attention if query.is_cpu else _fused_flex()
    return kernel(query, key, value, score_mod, block_mask, scale, grouped)


@cache
def _causal_blocks(length: int, keys: int, device: torch.device) -> Any:
    return create_block_mask(lambda b, h, i, j: j <= i, None, None, length, keys, device)


@cache
def _fused_flex() -> Any:
    return torch.compile(flex_attention)

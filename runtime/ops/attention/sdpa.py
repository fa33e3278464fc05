"""Brings attention's arguments into a form that one of CUDA's fused kernels takes.

Given any other, torch silently falls back on a kernel that stores all of the scores. The flash kernel takes grouped
heads and any width up to 256, but only 16 bits and no mask. The memory-efficient one takes fp32, masks and any aligned
width, but needs a key head for each query head.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_FLASH_WIDTH, _FLASH_WIDTH_ON_SMALL_GPUS = 256, 192
_LARGE_GPUS = ((8, 0), (9, 0), (10, 0))
"""The capabilities that have the shared memory for the flash kernel's backward at every width."""
_ALIGNMENT = 8


def suits_flash(
    dtype: torch.dtype | None, width: int, value_width: int, *, masked: bool, widest: int = _FLASH_WIDTH
) -> bool:
    """A causal mask between equal lengths does not count as `masked`."""
    return dtype in (torch.bfloat16, torch.float16) and not masked and width == value_width and width <= widest


def takes_varying_lengths(query: Tensor, value: Tensor) -> bool:
    """Whether the flash kernel takes these as lists of tokens, for which nothing pads the width."""
    if not query.is_cuda or query.size(-1) % _ALIGNMENT:
        return False
    widest = _widest_flash_head(query.device)
    return suits_flash(query.dtype, query.size(-1), value.size(-1), masked=False, widest=widest)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention, with the arguments and the result of torch's function of this name."""
    if not query.is_cuda:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if not query.ndim == key.ndim == value.ndim == 4 or not query.size(0) == key.size(0) == value.size(0):
        # The fused kernels take a batch, heads, a length and a width, and broadcast only the mask.
        rows = torch.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
        dims = max(x.ndim for x in (query, key, value))
        mask = attn_mask if attn_mask is None or attn_mask.ndim < 4 else _as_batch(attn_mask, rows)
        query, key, value = (_as_batch(x, rows) for x in (query, key, value))
        result = scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return result.view(*rows, *result.shape[-min(dims, 3) :])
    if not enable_gqa:
        heads = max(x.size(1) for x in (query, key, value))
        query, key, value = (x.expand(-1, heads, -1, -1) for x in (query, key, value))
    width, value_width = query.size(-1), value.size(-1)
    masked = attn_mask is not None or (is_causal and query.size(-2) != key.size(-2))
    if not suits_flash(query.dtype, width, value_width, masked=masked, widest=_widest_flash_head(query.device)):
        if enable_gqa:
            key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
        scale, enable_gqa = 1 / math.sqrt(width) if scale is None else scale, False
        query, key, value = map(_padded, (query, key, value))
    mask = None if attn_mask is None else _dense_rows(attn_mask[(None,) * (4 - attn_mask.ndim)])
    query, key, value = map(_dense_rows, (query, key, value))
    result = F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return result if result.size(-1) == value_width else result[..., :value_width]


# Dynamo would end its graph at each of these questions.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _widest_flash_head(device: torch.device) -> int:
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0) or not torch.backends.cuda.flash_sdp_enabled():
        return 0
    return _FLASH_WIDTH if capability in _LARGE_GPUS else _FLASH_WIDTH_ON_SMALL_GPUS


def _as_batch(x: Tensor, rows: torch.Size) -> Tensor:
    """With four dims, of which the first stands for all of `rows`."""
    inner = (1, *x.shape)[-3:]
    return x.expand(*rows, *inner).reshape(rows.numel(), *inner)


def _padded(x: Tensor) -> Tensor:
    """Zeros add nothing to a score."""
    spare = -x.size(-1) % _ALIGNMENT
    return F.pad(x, (0, spare)) if spare else x


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()

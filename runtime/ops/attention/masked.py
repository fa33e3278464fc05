"""Attention under a mask that is known only when the batch is."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from dscc.runtime.ops.attention.kernels import Kernel, call_kernel, is_flash_style
from dscc.runtime.ops.attention.sdpa import scaled_dot_product_attention

HIDDEN = -1e4
"""A score this far below its row's largest gets a weight of exactly zero."""


def is_causal(mask: Tensor) -> bool:
    """Whether a boolean or additive mask shows each position itself and all earlier ones, and nothing else."""
    future = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).triu_(1)
    if mask.dtype is torch.bool:
        return bool((mask != future).all())
    return bool(torch.where(future, mask <= HIDDEN, mask == 0).all())


def hides_a_row(mask: Tensor) -> bool:
    """Whether an additive mask leaves some position nothing to see, as left padding does."""
    return bool((mask.amax(dim=-1) <= HIDDEN / 2).any())


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float = 0.0,
    *,
    scale: float | None = None,
    causal: bool = False,
    by_hand: bool = False,
    replaced: Tensor | None = None,
    kernel: Kernel | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` by its fastest kernel. Keys and values may have fewer heads than queries.

    `causal` says that the mask can be dropped for `is_causal`. `by_hand` spells the computation out: where a finite
    mask hides a whole row, a softmax spreads that row evenly and the fused kernels do not. There it also matters
    that the mask stands in place of the scores at `replaced`, while it is added to the others. Another `kernel` runs
    whenever it can take the mask.
    """
    used = None
    if not causal and mask is not None:
        used = mask if mask.dtype is torch.bool else mask.to(query.dtype)
    if kernel and not by_hand and (used is None or not is_flash_style(kernel)):
        return call_kernel(kernel, query, key, value, used, dropout, causal, scale)
    repeats = query.size(-3) // key.size(-3)
    if by_hand and mask is not None:
        key, value = key.repeat_interleave(repeats, -3), value.repeat_interleave(repeats, -3)
        scores = query @ key.mT * (1 / math.sqrt(query.size(-1)) if scale is None else scale)
        scores = mask + (scores if replaced is None else scores.masked_fill(replaced, 0))
        weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
        return F.dropout(weights.to(value.dtype), dropout) @ value
    return scaled_dot_product_attention(query, key, value, used, dropout, causal, scale=scale, enable_gqa=repeats > 1)

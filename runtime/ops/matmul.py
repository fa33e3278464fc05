"""Matmuls that are added to a total, which may be in a wider dtype than their factors."""

from functools import cache

import torch
from torch import Tensor


def add_matmul(total: Tensor, left: Tensor, right: Tensor, *, overwrite: bool = False) -> Tensor:
    """`total += left @ right`. With `overwrite`, what `total` held is not read."""
    beta = 0 if overwrite else 1
    if total.dtype is left.dtype:
        return total.addmm_(left, right, beta=beta)
    if total.dtype is torch.float32 and _widens(total.device, left.dtype):
        return torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, out=total)
    return total.copy_(left @ right) if overwrite else total.add_(left @ right)


@cache
def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether one kernel adds such a matmul to fp32. That depends on the device, and on the release of torch."""
    factor, total = torch.ones(8, 8, dtype=dtype, device=device), torch.ones(8, 8, device=device)
    try:
        torch.addmm(total, factor, factor, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return bool((total == 9).all())

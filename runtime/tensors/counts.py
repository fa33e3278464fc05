"""Small tensors of counts that the host needs too. Each makes it wait for the device once at most."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

_ON_HOST = "dscc_on_host"


@_disable_dynamo
def on_host(counts: Tensor) -> list[int]:
    """The values of `counts`, read from the device once. Nothing may write to `counts` afterwards."""
    if not hasattr(counts, _ON_HOST):
        remember(counts, counts.tolist())
    return list(getattr(counts, _ON_HOST))


@_disable_dynamo
def on_device(values: Sequence[int], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    counts = queued_copy(torch.tensor(values, dtype=dtype), device)
    remember(counts, values)
    return counts


def queued_copy(x: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory is queued like a kernel, where any other would wait for the kernels before it."""
    return x if device.type == "cpu" else x.pin_memory().to(device, non_blocking=True)


@_disable_dynamo
def remember(counts: Tensor, values: Sequence[int]) -> None:
    """Keeps for `on_host` the values of `counts`, which the host has come by in another way."""
    setattr(counts, _ON_HOST, tuple(values))


def count_true(*masks: Tensor) -> Tensor:
    """How many elements each mask picks."""
    return torch.stack([mask.sum() for mask in masks])


@_disable_dynamo
def nonzero(mask: Tensor, counts: Tensor, number: int, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """`torch.nonzero`, for a mask that is known to pick `counts[number]` elements."""
    places = torch.nonzero_static(mask, size=on_host(counts)[number])
    return places.unbind(1) if as_tuple else places

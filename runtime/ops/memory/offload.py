"""Keeps a recomputed block's inputs in the host's memory, from its forward pass until its backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks


class _OnHost(NamedTuple):
    copy: Tensor
    device: torch.device


def offloaded(block: Any, *args: Any) -> Any:
    """`block.recomputed(*args)`. The copies are queued like kernels, so the host waits for none."""
    with saved_tensors_hooks(_pack, _unpack):
        return block.recomputed(*args)


def _pack(x: Tensor) -> Tensor | _OnHost:
    """What has no gradient, such as a rotary table, is as a rule shared by all layers."""
    if x.is_cpu or not x.requires_grad or isinstance(x, nn.Parameter):
        return x.detach()
    copy = torch.empty_like(x, device="cpu", pin_memory=True)
    return _OnHost(copy.copy_(x.detach(), non_blocking=True), x.device)


def _unpack(saved: Tensor | _OnHost) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved.copy.to(saved.device, non_blocking=True)

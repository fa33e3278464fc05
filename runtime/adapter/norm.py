"""Has DeepSpeed clip, and judge an overflow, by the true norm of the gradient.

Its own norm counts a parameter on every tensor-parallel rank or on one, so it cannot describe parameters that ranks
share in part, and in a ZeRO-0 pipeline it leaves out the later stages.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dscc.runtime.rank.gradients import Gradients, Piece

_UNSCALING = (torch.optim.Adam, torch.optim.AdamW)
"""Their fused kernels divide by `grad_scale` as they read a gradient, which saves clipping a pass of its own."""


def measure_whole(engine: Any, gradients: Gradients) -> None:
    """For an engine without ZeRO."""
    limit = engine.gradient_clipping()

    def before_step(optimizer: Any, *_: Any) -> None:
        norm = engine._global_grad_norm = float(gradients.measure(gradients.unpartitioned()))
        for parameter in gradients.idle():
            parameter.grad = None
        excess = (norm + 1e-6) / limit if 0 < limit < norm + 1e-6 else None
        if type(optimizer) in _UNSCALING and all(group["fused"] for group in optimizer.param_groups):
            optimizer.grad_scale = excess and torch.full((), excess, dtype=torch.float32, device=engine.device)
        elif excess and (grads := [p.grad for p in engine.module.parameters() if p.grad is not None]):
            torch._foreach_div_(grads, excess)

    engine.clip_fp32_gradients = lambda: None
    engine.optimizer.register_step_pre_hook(before_step)


def measure_partitions(engine: Any, gradients: Gradients) -> None:
    """For ZeRO, which skips the step and lowers the loss scale when it is given a norm that is not finite."""
    zero = engine.optimizer
    pieces = _of_stage_3 if engine.zero_optimization_partition_weights() else _of_stages_1_and_2

    def scaled_norm() -> Tensor:
        """On the host, where ZeRO can branch on it without a wait, and scale gradients on either side by it."""
        scale, scaler = float(zero.loss_scale), zero.loss_scaler
        may_overflow = engine.fp16_enabled() and not (scaler.dynamic and scale <= scaler.min_scale)
        return gradients.measure(pieces(zero), scale=scale, may_overflow=may_overflow) * scale

    # Its own search for an overflow would be a second pass over the gradients, and would skip the norm.
    zero.check_overflow = lambda partition_gradients=True: None
    zero.scaled_global_norm = scaled_norm
    zero._get_norm_groups = lambda: [scaled_norm()]


def _of_stages_1_and_2(zero: Any) -> Iterator[Piece]:
    for group, parameters in enumerate(zero.params_in_partition):
        if zero.cpu_offload:
            flat = zero.single_partition_of_fp32_groups[group].grad
            for parameter in parameters:
                _, start, place, count = zero.grad_position[zero.get_param_id(parameter)]
                yield Piece(parameter, start, flat.narrow(0, place, count))
        else:
            values = (x for x in zero.averaged_gradients[group] if not getattr(x, "_zero_padding", False))
            for index, (parameter, piece) in enumerate(zip(parameters, values, strict=False)):
                yield Piece(parameter, 0 if index else int(zero.first_offset[group]), piece.flatten())


def _of_stage_3(zero: Any) -> Iterator[Piece]:
    """DeepSpeed's own accessor would wait for the device once for each parameter."""
    for group, parameters in enumerate(zero.fp16_groups):
        if zero.offload_optimizer:
            partitions = zero.fp32_partitioned_groups_flat[group].grad.split([x.partition_numel() for x in parameters])
        else:
            partitions = zero.averaged_gradients[group]
        for parameter, values in zip(parameters, partitions, strict=True):
            start = len(values) * parameter.ds_zero_partition_rank
            if start < parameter.ds_numel:  # What lies beyond is padding.
                yield Piece(parameter, start, values[: parameter.ds_numel - start])

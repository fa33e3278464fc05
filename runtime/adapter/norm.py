"""Has DeepSpeed clip, and judge an overflow, by the true norm of the gradient.

Its own norm counts a parameter on every tensor-parallel rank or on one, so it cannot describe parameters that ranks
share in part, and in a ZeRO-0 pipeline it leaves out the later stages.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dscc.runtime.adapter.bad_steps import BadSteps
from dscc.runtime.adapter.overrides import Override
from dscc.runtime.rank.gradients import Gradients, Piece

_UNSCALING = (torch.optim.Adam, torch.optim.AdamW)
"""Their fused kernels divide by `grad_scale` as they read a gradient, which saves clipping a pass of its own."""


def measure_unpartitioned(engine: Any, gradients: Gradients) -> None:
    """Has an engine without ZeRO report and clip by dscc's gradient norm, and skip idle parameters."""
    limit = engine.gradient_clipping()

    def before_step(optimizer: Any, *_: Any) -> None:
        norm = float(gradients.measure(gradients.unpartitioned()))
        Override.REPORTED_NORM.replace(engine, norm)
        for parameter in gradients.idle():
            parameter.grad = None
        divisor = _clip_divisor(norm, limit)
        if type(optimizer) in _UNSCALING and all(group["fused"] for group in optimizer.param_groups):
            optimizer.grad_scale = None
            if divisor != 1:
                optimizer.grad_scale = torch.full((), divisor, dtype=torch.float32, device=engine.device)
        elif divisor != 1:
            grads = [p.grad for p in engine.module.parameters() if p.grad is not None]
            if grads:
                torch._foreach_div_(grads, divisor)

    Override.CLIP.replace(engine, lambda: None)
    engine.optimizer.register_step_pre_hook(before_step)


def _clip_divisor(norm: float, limit: float) -> float:
    """1 when the norm is within the limit. A limit of 0 is none."""
    return max((norm + 1e-6) / limit, 1.0) if limit > 0 else 1.0


def measure_partitions(engine: Any, gradients: Gradients, bad_steps: BadSteps) -> None:
    """Gives ZeRO dscc's gradient norm in place of its own.

    ZeRO skips the step and lowers the loss scale when it is given a norm that is not finite.
    """
    zero = engine.optimizer
    is_stage_3 = engine.zero_optimization_partition_weights()
    pieces = _of_stage_3 if is_stage_3 else _of_stages_1_and_2

    def scaled_norm() -> Tensor:
        """On the host, where ZeRO can branch on it without a wait, and scale gradients on either side by it."""
        scale, scaler = float(zero.loss_scale), zero.loss_scaler
        may_overflow = engine.fp16_enabled() and not (scaler.dynamic and scale <= scaler.min_scale)
        measure = partial(gradients.measure, pieces(zero), scale=scale, may_overflow=may_overflow)
        return bad_steps.as_overflow(measure) * scale

    if is_stage_3:
        Override.ZERO_3_OVERFLOW.replace(zero, lambda partition_gradients=True: None)
        Override.ZERO_3_NORM.replace(zero, lambda: [scaled_norm()])
    else:
        Override.ZERO_OVERFLOW.replace(zero, lambda partition_gradients=True: None)
        Override.ZERO_NORM.replace(zero, scaled_norm)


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

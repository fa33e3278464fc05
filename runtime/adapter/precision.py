"""Has DeepSpeed keep in fp32 what a 16-bit run needs so: some parameters, and the sums of gradients."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from dscc.runtime.adapter.overrides import Override
from dscc.runtime.adapter.zero.parameter_groups import set_apart
from dscc.runtime.config.resolve import Resolved
from dscc.runtime.rank.module import RankModule
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.manifest import Manifest


def dtypes_left_alone() -> AbstractContextManager[Any]:
    """An engine that starts inside leaves each parameter the dtype that it has."""
    return Override.CAST_MODULE.replaced(DeepSpeedEngine, lambda *_: None)


def fp32_apart(optimizer: torch.optim.Optimizer, scheduler: Any, module: RankModule) -> Any:
    """ZeRO-1 and 2 flatten a group into one buffer of one dtype. Returns a scheduler for the new groups too."""
    wider = {parameter for parameter in module.held.values() if parameter.dtype != module.dtype}
    return set_apart(wider, optimizer, scheduler, module)


def require_fp32_on_device(manifest: Manifest, config: Resolved) -> None:
    offload = config.values["zero_optimization"].get("offload_param", {})
    if offload.get("device", "none") == "none":
        return
    for layout in manifest.parameters:
        if layout.trainable and layout.dtype != config.dtype:
            raise DsccError(
                f"the model keeps {layout.name} in fp32, and DeepSpeed offloads parameters only in {config.dtype}",
                "remove offload_param from the DeepSpeed config; offload_optimizer may stay",
            )


def sum_in_fp32(zero: Any) -> None:
    """Has ZeRO-1 sum the gradients of 16-bit parameters in fp32, in `grad` itself.

    Asked for that in its config, DeepSpeed would take another optimizer for bf16, and for fp16 add each gradient to a
    second tensor in passes of its own. ZeRO-2 and 3 sum their partitions as the config says.
    """
    for group in zero.bit16_groups:
        for parameter in group:
            parameter.grad_dtype = torch.float32
    # Once it has started, these two say only what its buffers for gradients are made of.
    Override.ZERO_BUCKET_DTYPE.replace(zero, torch.float32)
    Override.ZERO_PARTITION_DTYPE.replace(zero, torch.float32)

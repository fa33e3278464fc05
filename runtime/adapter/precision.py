"""Has ZeRO-1 sum the gradients of 16-bit parameters in fp32, in `grad` itself.

Asked for that in its config, DeepSpeed would take another optimizer for bf16, and for fp16 add each gradient to a
second tensor in passes of its own. ZeRO-2 and 3 sum their partitions as the config says.
"""

from typing import Any

import torch


def sum_in_fp32(zero: Any) -> None:
    for group in zero.bit16_groups:
        for parameter in group:
            parameter.grad_dtype = torch.float32
    # Once it has started, these two say only what its buffers for gradients are made of.
    zero.dtype = zero.gradient_accumulation_dtype = torch.float32

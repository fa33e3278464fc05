"""Norms and rotary embeddings in fewer passes over memory than a model's own spelling of them takes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F

from dscc.runtime.ops.derivatives import first_order


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """RMS norm over the last dim, in fp32 at least. Backward needs `x`, and one number for each token."""
    if x.is_cuda and (weight is None or weight.dtype is x.dtype):  # There torch has a kernel for it.
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    return _RmsNorm.apply(x, weight, eps)  # type: ignore[no-any-return]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + cat([-back, front]) * sin`, for the halves of the last dim. The tables get no gradient."""
    return _Rotate.apply(x, cos, sin)  # type: ignore[no-any-return]


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide)
        scales = norms.square_().div_(x.size(-1)).add_(eps).rsqrt_().contiguous()
        ctx.save_for_backward(x, weight, scales)
        if weight is None:
            return (x * scales).to(x.dtype)  # type: ignore[no-any-return]
        return (x * scales).mul_(weight).to(torch.promote_types(x.dtype, weight.dtype))  # type: ignore[no-any-return]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        """It is the backward of a layer norm about a mean of zero, but for the term that comes of that mean."""
        x, weight, scales = ctx.saved_tensors
        grad, x = grad.to(scales.dtype).contiguous(), x.to(scales.dtype)
        weight = x.new_ones(x.size(-1)) if weight is None else weight.to(x.dtype)
        wanted = [*ctx.needs_input_grad[:2], False]
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, x.shape[-1:], torch.zeros_like(scales), scales, weight, None, wanted
        )
        if wanted[0]:
            of_x += (grad @ weight).unsqueeze(-1) * scales / x.size(-1)
        return of_x, of_weight, None


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        front, back = sin.chunk(2, -1)
        return _crossed(x, cos, -front, back)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        front, back = sin.chunk(2, -1)
        return _crossed(grad, cos, back, -front), None, None


def _crossed(x: Tensor, straight: Tensor, to_front: Tensor, to_back: Tensor) -> Tensor:
    result, half = x * straight, x.size(-1) // 2
    result[..., :half].addcmul_(x[..., half:], to_front)
    result[..., half:].addcmul_(x[..., :half], to_back)
    return result

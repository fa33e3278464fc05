"""Shows a model's own backward code the gradient of the step's loss.

What flows through a rank is a multiple of that gradient: the dp ranks' results are averaged afterwards, and fp16 scales
the loss. Linear code cannot tell. Any other runs between two nodes that take the factor off and put it back.
"""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.function import BackwardCFunction, Function
from torch.utils.hooks import RemovableHandle

from dscc.runtime.spec.errors import DsccError

REPLICAS_SLOT, LOSS_SCALE_SLOT, WEIGHT_SLOT = -3, -2, -1
"""Where emitted code finds the fields of a `Scaling`: at the end of its totals."""


@dataclass(frozen=True)
class Scaling:
    replicas: int
    loss_scale: float
    weight: float
    """Of a call's loss in the step's. It is 1 in `train_batch`, whose totals have done the weighing."""

    @property
    def factor(self) -> float:
        """What flows, over the true gradient."""
        return self.replicas * self.loss_scale


@lru_cache(maxsize=4)
def as_totals(scaling: Scaling, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):
        return tuple(torch.full((), value, dtype=dtype, device=device) for value in astuple(scaling))


def scaled(grad: Tensor, factor: Tensor | float) -> Tensor:
    """The factor keeps its precision and its range beside a 16-bit gradient."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling() and factor != 1:
        raise DsccError(
            "the model has backward code of its own, through which this plan takes no second derivative",
            "use dp1, one micro-batch a step, and no fp16",
        )
    if not isinstance(factor, Tensor):
        return grad if factor == 1 else grad * factor
    return (grad.to(torch.promote_types(grad.dtype, factor.dtype)) * factor).to(grad.dtype)


class ScaledGradient(Function):
    """Forward: `x`. Backward: its gradient times `factor`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return scaled(grads[0], ctx.factor), None


class ScaledShardGradient(ScaledGradient):
    """The same, around an op whose rule lets it run on shards."""


class SideLoss(Function):
    """Forward: `value`. Backward: its gradient times `factor` goes to `term`, this micro-batch's part of the step's."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, term: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, scaled(grads[0], ctx.factor), None


@_disable_dynamo
def hooks_so_far() -> int:
    """A count that grows with every hook that is registered on a tensor, an autograd node or a module."""
    return RemovableHandle.next_id


@_disable_dynamo
def runs_functions(results: Iterable[Tensor], entry: Any = None) -> bool:
    """Whether backward meets an `autograd.Function` on its way from `results` to the node `entry`."""
    seen = {None, entry}
    pending = [x.grad_fn for x in results]
    while pending:
        if (node := pending.pop()) not in seen:
            if isinstance(node, BackwardCFunction):
                return True
            seen.add(node)
            pending += (source for source, _ in node.next_functions)  # type: ignore[union-attr]
    return False


def refusal_of_parts(cause: str, parts: int) -> DsccError:
    return DsccError(
        f"{cause}, and this step's gradient comes in {parts} parts",
        "have it treat each row's gradient by itself, add a side loss to the loss, and clip with gradient_clipping",
        "or use dp1 and one micro-batch a step",
    )

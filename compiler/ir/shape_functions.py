"""The results of the ops for which torch's own shape function is missing, wrong, or of no use to a pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, broadcast_shapes

from dscc.compiler.ir.graph import aten

NO_REDUCTION, MEAN = 0, 1


def _slice(x: Tensor, dim: int, start: Any, stop: Any, step: int) -> Tensor:
    """torch would wrap each size in `min` and `max`, which no pass could see through."""
    sizes, strides = list(x.shape), list(x.stride())
    sizes[dim], strides[dim] = (stop - start + step - 1) // step, strides[dim] * step
    return x.as_strided(sizes, strides, 0)


def _class_loss(op: Any, x: Tensor, target: Tensor, weight: Any = None, reduction: int = MEAN, *rest: Any) -> Tensor:
    """torch takes the `reduction` of `nll_loss` for its `size_average`, and so gives a scalar for "none" too."""
    result: Tensor = op(x, target, weight, reduction, *rest)
    return result.new_empty(x.shape[:1] + x.shape[2:]) if reduction == NO_REDUCTION and x.ndim > 1 else result


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, lengths: Any, its_lengths: Any, blank: int = 0, reduction: int = MEAN, *_: Any
) -> Tensor:
    """torch gives up, because the size of what backward keeps depends on the lengths' values."""
    return log_probs.new_empty(log_probs.shape[1:-1] if reduction == NO_REDUCTION else ())


def _margin_loss(op: Any, count: int, *args: Any) -> Tensor:
    """For an op on `count` tensors, a margin and a reduction. torch expects a word there, and gets its number."""
    mean: Tensor = op(*args[:count])
    unreduced = args[count + 1 :] == (NO_REDUCTION,)
    return mean.new_empty(broadcast_shapes(*(x.shape for x in args[:count]))) if unreduced else mean


SHAPE_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    aten.slice.Tensor: _slice,
    aten.ctc_loss.Tensor: _ctc_loss,
    aten.ctc_loss.IntList: _ctc_loss,
    aten.hinge_embedding_loss.default: partial(_margin_loss, aten.hinge_embedding_loss.default, 2),
    aten.margin_ranking_loss.default: partial(_margin_loss, aten.margin_ranking_loss.default, 3),
    **{
        op: partial(_class_loss, op)
        for op in (aten.cross_entropy_loss.default, aten.nll_loss_nd.default, aten.nll_loss.default)
    },
}

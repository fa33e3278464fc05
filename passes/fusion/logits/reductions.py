"""The ops that reduce over the vocabulary, each in the terms of the algebra."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, dim_argument, first_operand, result_index
from dscc.compiler.ir.dataflow import Dataflow
from dscc.compiler.ir.graph import arguments, aten, info, shape, symbols
from dscc.compiler.ir.ops.records.losses import MEAN, NO_REDUCTION
from dscc.passes.cleanup.simplify import swaps
from dscc.passes.fusion.logits.algebra import Algebra, Irreducible, Value
from dscc.passes.fusion.logits.per_token import Builder, is_float
from dscc.runtime.ops.portable import largest

_SUMS = (aten.sum.default, aten.sum.dim_IntList)
_MEANS = (aten.mean.default, aten.mean.dim)
_LOGSUMEXPS = (aten.logsumexp.default, aten.special_logsumexp.default)
_MAXIMA = (aten.amax.default, aten.max.dim, aten.argmax.default, largest)
_GATHERS = (aten.gather.default, aten.take_along_dim.default)
_CLASS_LOSSES = (aten.cross_entropy_loss.default, aten.nll_loss_nd.default)


def is_reduction(node: Node) -> bool:
    """Whether it takes away the last dim of its operand."""
    op = node.target
    if op in (*_SUMS, *_MEANS, *_LOGSUMEXPS, *_MAXIMA, *_GATHERS):
        return len(shape(first_operand(node))) - 1 in _dims(node)
    if op is aten.index.Tensor:
        return len(argument(node, "indices")) == len(shape(first_operand(node)))
    return op in _CLASS_LOSSES or (op is aten.kl_div.default and argument(node, "reduction") != NO_REDUCTION)


def _dims(node: Node) -> list[int]:
    rank = len(shape(first_operand(node)))
    return sorted(dim % rank for dim in dim_argument(node) or range(rank))


class Reductions:
    def __init__(self, algebra: Algebra, build: Builder, flow: Dataflow) -> None:
        self._algebra, self._build, self._flow = algebra, build, flow

    def replacements(self, node: Node) -> dict[Node, Node]:
        """For each result of a reduction, a node that computes it from statistics."""
        self._build.anchor = node
        results = [node] if info(node).dtype else [user for user in node.users if user.target is operator.getitem]
        return {result: self._like(result, self._rule(node, result)(node)) for result in results}

    def _like(self, result: Node, value: Any) -> Node:
        return self._build.cast(self._build.reshaped(self._node(value), shape(result)), info(result).dtype)

    def _rule(self, node: Node, result: Node) -> Callable[[Node], Any]:
        op = node.target
        if op in _MAXIMA:
            return self._argmax if op is aten.argmax.default or result_index(result) == 1 else self._max
        rules = {
            **dict.fromkeys((*_SUMS, *_MEANS), self._sum),
            **dict.fromkeys(_LOGSUMEXPS, self._logsumexp),
            **dict.fromkeys(_GATHERS, self._gather),
            **dict.fromkeys(_CLASS_LOSSES, self._class_loss),
            aten.index.Tensor: self._index,
            aten.kl_div.default: self._divergence,
        }
        return rules[op]

    def _node(self, value: Any) -> Node:
        """A constant, as the sum of a softmax is, would leave its head without a gradient."""
        if not isinstance(value, Node):
            raise Irreducible
        return value

    def _each_token(self, value: Any, of: Node) -> Node:
        if tuple(shape(self._node(value))) != (*shape(of)[:-1], 1):
            raise Irreducible
        return self._node(value)

    def _alone(self, node: Node) -> Value:
        """The operand of an op that works along the vocabulary, and no other dim."""
        if len(_dims(node)) > 1:
            raise Irreducible
        return Value(first_operand(node))

    def _logsumexp(self, node: Node) -> Node:
        return self._each_token(self._algebra.logsumexp(self._alone(node)), first_operand(node))

    def _argmax(self, node: Node) -> Node:
        return self._algebra.argmax(self._alone(node))

    def _max(self, node: Node) -> Any:
        is_detached = all(user.target is aten.detach.default for user in node.users)
        if node.target is aten.amax.default and node in self._flow.differentiable and not is_detached:
            raise Irreducible  # It shares its gradient among equal maxima.
        return self._algebra.max(self._alone(node))

    def _gather(self, node: Node) -> Any:
        x, value = first_operand(node), self._alone(node)
        index = argument(node, "index" if node.target is aten.gather.default else "indices")
        if shape(index)[:-1] != shape(x)[:-1] or symbols(shape(index)[-1]):
            raise Irreducible
        index = self._build.cast(index, torch.int64)
        if node.target is aten.take_along_dim.default:
            index = self._build.keeping_dtype(aten.remainder.Scalar, index, self._algebra.classes)
        return self._algebra.gather(value, index)

    def _index(self, node: Node) -> Any:
        """`x[arange(len(x)), labels]`."""
        x, indices = arguments(node)
        if len(indices) != 2 or None in indices:
            raise Irreducible
        (rows, labels), build = indices, self._build
        is_aligned = shape(rows) == shape(labels) == shape(x)[:1] and info(labels).dtype is torch.int64
        if rows.target is not aten.arange.default or not is_aligned:
            raise Irreducible
        is_negative = build.call(aten.lt.Scalar, labels, 0, dtype=torch.bool)
        wrapped = build.keeping_dtype(aten.add.Tensor, labels, self._algebra.classes)
        labels = build.call(aten.where.self, is_negative, wrapped, labels, dtype=torch.int64)
        return self._algebra.gather(Value(x), build.reshaped(labels, (*shape(labels), 1)))

    def _sum(self, node: Node) -> Node:
        x, dims, is_mean = first_operand(node), _dims(node), node.target in _MEANS
        each = self._each_token(self._algebra.sum(Value(x)), x)
        each = self._build.times(each, 1 / self._algebra.classes) if is_mean else each
        if len(dims) == 1:
            return each
        sizes = [size for dim, size in enumerate(shape(x)) if dim not in dims]
        if not sizes:
            return self._build.call(aten.mean.default if is_mean else aten.sum.default, each, sizes=())
        return self._build.call(aten.mean.dim if is_mean else aten.sum.dim_IntList, each, dims, False, sizes=(*sizes,))

    def _divergence(self, node: Node) -> Node:
        x = first_operand(node)
        each = self._each_token(self._algebra.sum(Value(self._algebra.spelled_out(node))), x)
        if argument(node, "reduction") == MEAN:
            each = self._build.times(each, 1 / self._algebra.classes)
        return self._over_tokens(node, each)

    def _over_tokens(self, loss: Node, each: Node) -> Node:
        reduction = argument(loss, "reduction")
        if reduction == NO_REDUCTION:
            return each
        return self._build.call(aten.mean.default if reduction == MEAN else aten.sum.default, each, sizes=())

    def _class_loss(self, node: Node) -> Node:
        scores, target, class_weights, reduction, ignored, *rest = arguments(node)
        build, algebra, smoothing = self._build, self._algebra, sum(rest, 0.0)
        log_p = _classes_last(scores)
        if node.target is aten.cross_entropy_loss.default:
            log_p = build.call(aten.log_softmax.int, log_p, -1, None)
        if class_weights and (smoothing or is_float(target)):
            raise Irreducible
        if is_float(target):
            hit = algebra.sum(Value(build.call(aten.mul.Tensor, _classes_last(target), log_p)))
            return self._over_tokens(node, self._smoothed(hit, log_p, smoothing))

        target = build.reshaped(build.cast(target, torch.int64), (*shape(log_p)[:-1], 1))
        is_ignored = build.call(aten.eq.Scalar, target, ignored, dtype=torch.bool)
        labels = build.keeping_dtype(aten.masked_fill.Scalar, target, is_ignored, 0)
        each = self._smoothed(algebra.gather(Value(log_p), labels), log_p, smoothing)
        weights = None
        if class_weights:
            weights = build.keeping_dtype(aten.index.Tensor, class_weights, [labels], sizes=shape(labels))
            weights = build.call(aten.masked_fill.Scalar, build.cast(weights, build.wide), is_ignored, 0)
        each = build.call(aten.masked_fill.Scalar, each, is_ignored, 0)
        each = build.times(each, weights) if weights else each
        if reduction != MEAN:
            return self._over_tokens(node, each)
        weights = weights or build.cast(build.keeping_dtype(aten.bitwise_not.default, is_ignored), build.wide)
        return build.call(aten.div.Tensor, *(build.call(aten.sum.default, x, sizes=()) for x in (each, weights)))

    def _smoothed(self, hit: Any, log_p: Node, smoothing: float) -> Node:
        """Each token's loss, from the log-probability of its target."""
        loss = self._build.times(hit, smoothing - 1)
        if smoothing:
            spread = self._build.times(self._algebra.sum(Value(log_p)), smoothing / self._algebra.classes)
            loss = self._build.plus(loss, spread, -1)
        return self._each_token(loss, log_p)


def _classes_last(x: Node) -> Node:
    """A loss wants the classes on dim 1."""
    if len(shape(x)) == 2:
        return x
    if len(shape(x)) == 3 and swaps(x, 1, 2):
        return first_operand(x)
    raise Irreducible

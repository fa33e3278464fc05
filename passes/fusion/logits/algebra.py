"""Reduces expressions of logits over the vocabulary to a few statistics, and arithmetic on each token's numbers.

It reads an expression from its result back to the heads, in one of three ways:

- as *logits*: a head's, scaled or capped, plus a number for each token. So is a log-softmax.
- as *probabilities*: a softmax, times a number for each token. So is the exponential of logits.
- as a *sum's terms*: anything linear in those two, or in their product.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.dataflow import Dataflow
from dscc.compiler.ir.graph import Shape, arguments, aten, info, number, shape
from dscc.passes.fusion.head import moves_tokens
from dscc.passes.fusion.logits.per_token import Builder, Move, is_float
from dscc.runtime.ops.logits import ARGMAX, EXPECTED_LOG, GATHER, LOGSUMEXP, MAX, MEAN

_LOG_SOFTMAXES = (aten.log_softmax.int, aten.special_log_softmax.default)
_SOFTMAXES = (aten.softmax.int, aten.special_softmax.default)
_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_LEAST = torch.finfo(torch.bfloat16).min


class Irreducible(Exception):
    """The expression needs the logits themselves."""


@dataclass(frozen=True)
class Head:
    hidden: Node
    weight: Node
    bias: Node | None
    is_detached: bool


@dataclass(frozen=True)
class Logits:
    """`z = scale * linear(hidden)`, or `cap * tanh(z)`, after `moves`."""

    head: Head
    moves: tuple[Move, ...]
    scale: float = 1.0
    cap: float | None = None

    @property
    def tokens(self) -> Shape:
        return self.moves[-1].after if self.moves else tuple(shape(self.head.hidden)[:-1])

    def times(self, factor: float) -> "Logits":
        return replace(self, scale=self.scale * factor) if self.cap is None else replace(self, cap=self.cap * factor)


@dataclass(frozen=True)
class Wanted:
    """A statistic that `reduce_logits` is to compute."""

    kind: str
    logits: tuple[Logits, ...]
    index: Node | None = None


@dataclass(frozen=True)
class Value:
    """A node with the vocabulary as its last dim, and what is done to it on its way to a reduction."""

    node: Node
    moves: tuple[Move, ...] = ()
    is_detached: bool = False


@dataclass(frozen=True)
class _Shifted:
    """`logits + offset`, or with `is_normalised`, `log_softmax(logits) + offset`."""

    logits: Logits
    offset: Any = 0
    is_normalised: bool = False


def statistic(serial: int) -> Any:
    """Stands in the graph for a statistic."""
    raise NotImplementedError("a result of reduce_logits replaces this marker")


class Algebra:
    """Each reduction gives a number or a node with a last dim of size 1, or raises `Irreducible`."""

    def __init__(self, build: Builder, flow: Dataflow, heads: Collection[Node], classes: int) -> None:
        self._build, self._flow, self._heads, self.classes = build, flow, heads, classes
        self.markers: dict[Wanted, Node] = {}

    def logsumexp(self, value: Value) -> Any:
        return self._logsumexp(self._shifted(value))

    def gather(self, value: Value, index: Node) -> Any:
        """Its last dim is that of `index`."""
        shifted, is_exp = self._monotone(value)
        return self._at(shifted, is_exp, self._statistic(GATHER, shifted.logits, index=index))

    def max(self, value: Value) -> Any:
        shifted, is_exp = self._monotone(value)
        return self._at(shifted, is_exp, self._statistic(MAX, shifted.logits))

    def argmax(self, value: Value) -> Node:
        shifted, _ = self._monotone(value)
        return self._statistic(ARGMAX, shifted.logits)

    def sum(self, value: Value, under: Logits | None = None) -> Any:
        """With `under`, each term is weighted by the softmax of those."""
        value, build = self._stripped(value), self._build
        value = self._operand(value, self.spelled_out(value.node))
        node, op = value.node, value.node.target
        if op in _SIGNS and not node.kwargs:
            left, right = (self._sum_of(value, x, under) for x in node.args)
            return build.plus(left, right, _SIGNS[op])
        if op in (aten.masked_fill.Scalar, aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf):
            return self._sum_of_choice(value, under)
        if (scaled := self._scaled(value)) and not self._is_tempered(value):
            return build.times(self.sum(scaled[0], under), scaled[1])
        if op is aten.mul.Tensor and under is None:
            return self._sum_of_product(*(self._operand(value, x) for x in node.args))
        if op in (aten.exp.default, *_SOFTMAXES) and under is None:
            return self._probabilities(value)[1]
        shifted = self._shifted(value)
        if under is None:
            mean = self._at(shifted, False, self._statistic(MEAN, shifted.logits))
            return build.times(mean, self.classes)
        return build.plus(self._statistic(EXPECTED_LOG, shifted.logits, under), self._logsumexp(shifted))

    def spelled_out(self, node: Node) -> Node:
        """Each term of a divergence or an entropy, as plain arithmetic. Any other op stays as it is."""
        call, op = self._build.call, node.target
        if op is aten.kl_div.default:
            log_q, target = arguments_named(node, "self", "target")
            is_log = argument(node, "log_target")
            other = call(aten.exp.default if is_log else aten.log.default, target)
            p, log_p = (other, target) if is_log else (target, other)
            return call(aten.mul.Tensor, p, call(aten.sub.Tensor, log_p, log_q))
        if op in (aten.xlogy.Tensor, aten.special_xlogy.default, aten.special_entr.default):
            p, q = first_operand(node), node.args[-1]
            terms = call(aten.mul.Tensor, p, call(aten.log.default, q))
            return call(aten.neg.default, terms) if op is aten.special_entr.default else terms
        return node

    def _is_tempered(self, value: Value) -> bool:
        """Whether it is a head's logits at some temperature, which a softmax is likely to read too."""
        try:
            shifted = self._shifted(value)
        except Irreducible:
            return False
        return shifted == _Shifted(shifted.logits) and shifted.logits.scale * (shifted.logits.cap or 1) > 0

    def _sum_of(self, user: Value, x: Any, under: Logits | None) -> Any:
        if not _is_per_token(x):
            return self.sum(self._operand(user, x), under)
        return self._build.times(self._per_token(user, x), 1 if under else self.classes)

    def _sum_of_product(self, left: Value, right: Value) -> Any:
        for weights, terms in ((left, right), (right, left)):
            if labels := self._one_hot(weights):
                return self.gather(terms, labels)
        try:
            (under, factor), terms = self._probabilities(left), right
        except Irreducible:
            (under, factor), terms = self._probabilities(right), left
        return self._build.times(self.sum(terms, under), factor)

    def _sum_of_choice(self, value: Value, under: Logits | None) -> Any:
        node = value.node
        if node.target is aten.masked_fill.Scalar:
            otherwise, mask, chosen = arguments(node)
        else:
            mask, chosen, otherwise = arguments(node)
        if not _is_per_token(mask):
            return self.sum(self._operand(value, self._unguarded(mask, chosen, otherwise)), under)
        sums = (self._sum_of(value, x, under) for x in (chosen, otherwise))
        sides = [x if isinstance(x, Node) else self._build.filled((), x, self._build.wide) for x in sums]
        return self._build.call(aten.where.self, self._per_token(value, mask), *sides)

    def _unguarded(self, mask: Node, chosen: Any, otherwise: Any) -> Any:
        """The terms, for a choice that only keeps `0 * -inf` out of a sum. The sweep sees to that itself."""
        if mask.target in (aten.isinf.default, aten.isneginf.default):
            tested = self._shifted(Value(first_operand(mask)))
            if tested.logits.head.bias is None and not isinstance(tested.offset, Node):  # Only a bias bans a token.
                return otherwise
        elif mask.target in (aten.gt.Scalar, aten.ne.Scalar, aten.eq.Scalar) and mask.args[1] == 0:
            terms, filler = (otherwise, chosen) if mask.target is aten.eq.Scalar else (chosen, otherwise)
            self._logarithm(Value(first_operand(mask)))  # It is never negative.
            if number(filler) == 0 and _has_factor(terms, first_operand(mask)):
                return terms
        raise Irreducible

    def _one_hot(self, value: Value) -> Node | None:
        """The index of each token's one."""
        value = self._stripped(value)
        node = first_operand(value.node) if value.node.target is aten.to.dtype else value.node
        if node.target is not aten.one_hot.default:
            return None
        labels = first_operand(node)
        return self._build.moved(self._build.reshaped(labels, (*shape(labels), 1)), value.moves)

    def _probabilities(self, value: Value) -> tuple[Logits, Any]:
        """The logits of a softmax, and its factor."""
        if scaled := self._scaled(value := self._stripped(value)):
            logits, factor = self._probabilities(scaled[0])
            return logits, self._build.times(factor, scaled[1])
        shifted = self._logarithm(value)
        log = self._logsumexp(shifted)
        return shifted.logits, self._build.call(aten.exp.default, log) if isinstance(log, Node) else math.exp(log)

    def _logarithm(self, value: Value) -> _Shifted:
        """Of a softmax or an exponential."""
        node = (value := self._stripped(value)).node
        if node.target is aten.exp.default:
            return self._shifted(self._operand(value, first_operand(node)))
        if node.target in _SOFTMAXES:
            return self._normalised(value)
        raise Irreducible

    def _monotone(self, value: Value) -> tuple[_Shifted, bool]:
        """Logits, and whether the value is their exponential."""
        is_exp = self._stripped(value).node.target in (aten.exp.default, *_SOFTMAXES)
        return self._logarithm(value) if is_exp else self._shifted(value), is_exp

    def _shifted(self, value: Value) -> _Shifted:
        node = (value := self._stripped(value)).node
        op = node.target
        if node in self._heads:
            is_detached = value.is_detached and node in self._flow.differentiable
            hidden, weight, bias = arguments(node)
            head = Head(hidden, self._first_classes(weight), bias and self._first_classes(bias), is_detached)
            return _Shifted(Logits(head, value.moves))
        if op in _LOG_SOFTMAXES:
            return self._normalised(value)
        if op is aten.log.default:
            return self._logarithm(self._operand(value, first_operand(node)))
        if op is aten.tanh.default:
            inner = self._shifted(self._operand(value, first_operand(node)))
            if inner == _Shifted(inner.logits) and inner.logits.cap is None:
                return _Shifted(replace(inner.logits, cap=1.0))
        elif op in _SIGNS and not node.kwargs:
            return self._shifted_sum(value)
        elif op is aten.masked_fill.Scalar and argument(node, "value") == -math.inf:
            x, mask, _ = arguments(node)
            if self._is_per_class(mask):
                zeros = self._build.filled(shape(mask), 0, self._build.wide)
                return self._biased(value, x, self._build.call(op, zeros, mask, -math.inf))
        elif (scaled := self._scaled(value)) and isinstance(factor := scaled[1], int | float) and factor:
            inner = self._unnormalised(self._shifted(scaled[0]))
            return _Shifted(inner.logits.times(factor), self._build.times(inner.offset, factor))
        raise Irreducible

    def _first_classes(self, x: Node) -> Node:
        """The rows of a weight or a bias whose logits are read."""
        if shape(x)[0] == self.classes:
            return x
        sizes = (self.classes, *shape(x)[1:])
        return self._build.keeping_dtype(aten.slice.Tensor, x, 0, 0, self.classes, 1, sizes=sizes)

    def _shifted_sum(self, value: Value) -> _Shifted:
        (x, y), sign = arguments(value.node), _SIGNS[value.node.target]
        if sign == 1 and (_is_per_token(x) or self._is_per_class(x)):
            x, y = y, x
        if _is_per_token(y):
            inner = self._shifted(self._operand(value, x))
            return replace(inner, offset=self._build.plus(inner.offset, self._per_token(value, y), sign))
        if not self._is_per_class(y):
            raise Irreducible
        return self._biased(value, x, y, sign)

    def _biased(self, user: Value, x: Node, vector: Node, sign: int = 1) -> _Shifted:
        """`x + sign * vector`, with the vector in the head's own bias."""
        inner, build = self._unnormalised(self._shifted(self._operand(user, x))), self._build
        head = inner.logits.head
        loses_gradient = head.is_detached and not user.is_detached and vector in self._flow.differentiable
        if inner.logits.cap is not None or loses_gradient:
            raise Irreducible
        if user.is_detached and vector in self._flow.differentiable:
            vector = build.keeping_dtype(aten.detach.default, vector)
        extra = build.times(build.reshaped(vector, (self.classes,)), sign / inner.logits.scale)
        bias = build.cast(extra, info(head.weight).dtype)
        bias = build.keeping_dtype(aten.add.Tensor, bias, head.bias) if head.bias else bias
        return replace(inner, logits=replace(inner.logits, head=replace(head, bias=bias)))

    def _normalised(self, value: Value) -> _Shifted:
        sizes = shape(value.node)
        if argument(value.node, "dim") not in (-1, len(sizes) - 1) or sizes[-1] != self.classes:
            raise Irreducible
        inner = self._shifted(self._operand(value, first_operand(value.node)))
        return _Shifted(inner.logits, is_normalised=True)

    def _unnormalised(self, shifted: _Shifted) -> _Shifted:
        if not shifted.is_normalised:
            return shifted
        logsumexp = self._statistic(LOGSUMEXP, shifted.logits)
        return _Shifted(shifted.logits, self._build.plus(shifted.offset, logsumexp, -1))

    def _logsumexp(self, shifted: _Shifted) -> Any:
        own = 0 if shifted.is_normalised else self._statistic(LOGSUMEXP, shifted.logits)
        return self._build.plus(own, shifted.offset)

    def _at(self, shifted: _Shifted, is_exp: bool, logit: Node) -> Any:
        """The value that goes with one of its logits."""
        if shifted.is_normalised:
            logit = self._build.plus(logit, self._statistic(LOGSUMEXP, shifted.logits), -1)
        log = self._build.plus(logit, shifted.offset)
        return self._build.call(aten.exp.default, log) if is_exp else log

    def _statistic(self, kind: str, *logits: Logits, index: Node | None = None) -> Node:
        wanted = Wanted(kind, logits, index)
        if wanted not in self.markers:
            sizes = (*logits[0].tokens, shape(index)[-1] if index else 1)
            dtype = torch.int64 if kind == ARGMAX else None
            self.markers[wanted] = self._build.call(statistic, len(self.markers), sizes=sizes, dtype=dtype)
        return self.markers[wanted]

    def _scaled(self, value: Value) -> tuple[Value, Any] | None:
        """For a product of a value and a number for each token: those two."""
        op, args = value.node.target, arguments(value.node)
        if op is aten.neg.default:
            return self._operand(value, args[0]), -1
        if op is aten.mul.Tensor and _is_per_token(args[0]):
            args = args[::-1]
        if op not in (aten.mul.Tensor, aten.div.Tensor) or not _is_per_token(args[1]):
            return None
        x, factor = self._operand(value, args[0]), self._per_token(value, args[1])
        if op is aten.mul.Tensor:
            return x, factor
        if isinstance(factor, Node):
            return x, self._build.call(aten.reciprocal.default, self._build.cast(factor, self._build.wide))
        if factor == 0:
            raise Irreducible
        return x, 1 / factor

    def _stripped(self, value: Value) -> Value:
        """From before the ops that change no token's numbers."""
        node = value.node
        x = node.args[0] if node.args else None
        if takes_first_classes(node):  # The head will make no others.
            return self._stripped(replace(value, node=first_operand(node)))
        if not isinstance(x, Node) or node.kwargs or shape(x)[-1:] != shape(node)[-1:]:
            return value
        if moves_tokens(node, x) or (node.target is aten.unsqueeze.default and argument(node, "dim") < len(shape(x))):
            return self._stripped(replace(value, node=x, moves=(Move.of(node), *value.moves)))
        if node.target is aten.detach.default:
            return self._stripped(replace(value, node=x, is_detached=True))
        is_cast = node.target is aten.to.dtype and is_float(x) and is_float(node)
        return self._stripped(replace(value, node=x)) if is_cast or _only_bounds_infinity(node) else value

    def _operand(self, user: Value, x: Any) -> Value:
        if not isinstance(x, Node) or shape(x) != shape(user.node):
            raise Irreducible
        return replace(user, node=x)

    def _per_token(self, user: Value, x: Any) -> Any:
        """An operand that is the same for all of the vocabulary, as the reduction meets it."""
        if not isinstance(x, Node):
            return x
        if (constant := number(x)) is not None:
            return constant
        build, x = self._build, _unexpanded(x)
        if user.is_detached and is_float(x):
            x = build.keeping_dtype(aten.detach.default, x)
        x = build.cast(x, build.wide) if is_float(x) else x
        if not user.moves:
            return x
        if set(shape(x)) <= {1}:
            return build.reshaped(x, ())
        return build.moved(build.expanded(x, (*shape(user.node)[:-1], 1)), user.moves)

    def _is_per_class(self, x: Any) -> bool:
        is_vector = isinstance(x, Node) and shape(x)[-1:] == (self.classes,) and set(shape(x)[:-1]) <= {1}
        return is_vector and x not in self._flow.from_batch


def takes_first_classes(node: Node) -> bool:
    """Whether it cuts off the end of the vocabulary, as where a head is padded."""
    if node.target is not aten.slice.Tensor:
        return False
    dim, start, step = arguments_named(node, "dim", "start", "step")
    return (dim, start, step) == (len(shape(node)) - 1, 0, 1) and isinstance(shape(node)[-1], int)


def _has_factor(x: Any, factor: Node) -> bool:
    is_product = isinstance(x, Node) and x.target in (aten.mul.Tensor, aten.neg.default)
    return x is factor or (is_product and any(_has_factor(item, factor) for item in x.args))


def _unexpanded(x: Node) -> Node:
    """From before it was repeated over the vocabulary, if it was. A mask may have been made a float since."""
    source = first_operand(x) if x.target is aten.to.dtype and info(first_operand(x)).dtype is torch.bool else x
    is_repeated = source.target is aten.expand.default and shape(first_operand(source))[-1:] in ((), (1,))
    return first_operand(source) if is_repeated else x


def _is_per_token(x: Any) -> bool:
    return not isinstance(x, Node) or shape(_unexpanded(x))[-1:] in ((), (1,))


def _only_bounds_infinity(node: Node) -> bool:
    """As `Categorical.entropy` does, so that a probability of zero gives a term of zero."""
    if node.target is not aten.clamp.default:
        return False
    least, most = arguments_named(node, "min", "max")
    return most is None and isinstance(least, float) and least <= _LEAST

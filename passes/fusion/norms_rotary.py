"""Finds the norms and rotary embeddings that a model spells out, and makes each one op.

Layers that `torch.compile` takes are left as they are, since it fuses them with their neighbours too.
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from dscc.compiler.ir.dataflow import analyse, remove_dead
from dscc.compiler.ir.graph import Mode, Trace, arguments, aten, info, number, rebuild, shape
from dscc.passes.cleanup.simplify import uncast
from dscc.runtime.ops.norms_rotary import rms_norm, rotate

_MUL, _ADD, _CAST = aten.mul.Tensor, aten.add.Tensor, aten.to.dtype


def fuse_norms(trace: Trace) -> None:
    """`x * rsqrt(mean(x ** 2) + eps)`, with the casts around it and the weight after it."""
    for node in _candidates(trace, aten.rms_norm.default):
        x, sizes, weight, eps = arguments(node)
        if len(sizes) == 1 and eps is not None and info(weight or x).dtype is info(x).dtype:
            rebuild(node, rms_norm, x, weight, eps)
    for node in _candidates(trace, _MUL, aten.div.Tensor):
        if not (found := _normalised(node)):
            continue
        (x, eps), last, weight = found, node, None
        if (back := _only_user(node, _CAST)) and info(back).dtype is info(uncast(x)).dtype:
            x, last = uncast(x), back
        if info(x).dtype is not info(last).dtype:
            continue
        for normed, other in _factors(_only_user(last, _MUL), last):
            if normed is last and (shape(other), info(other).dtype) == (shape(x)[-1:], info(x).dtype):
                weight, last = other, next(iter(last.users))
        rebuild(last, rms_norm, x, weight, eps)
    remove_dead(trace.graph)


def fuse_rotations(trace: Trace) -> None:
    """`x * cos + cat([-back, front]) * sin`, with tables that learn nothing."""
    learning = analyse(trace).differentiable
    for node in _candidates(trace, _ADD):
        if found := next((match for match in _rotations(node) if learning.isdisjoint(match[1:])), None):
            rebuild(node, rotate, *found)
    remove_dead(trace.graph)


def _candidates(trace: Trace, *targets: Any) -> list[Node]:
    found = (node for node in trace.graph.nodes if node.target in targets and shape(node))
    return [node for node in found if not info(node).runs(Mode.COMPILED)]


def _operands(node: Any, target: Any, beside: Node) -> tuple[Any, ...]:
    """The arguments of `node`, if it is a plain call of `target` in the module call of `beside`."""
    if not isinstance(node, Node) or node.target is not target or node.kwargs:
        return ()
    return arguments(node) if info(node).scope == info(beside).scope else ()


def _only_user(node: Node, target: Any) -> Node | None:
    return next((user for user in node.users if len(node.users) == 1 and _operands(user, target, node)), None)


def _factors(node: Any, beside: Node) -> Iterator[tuple[Node, Node]]:
    """The two tensors of a product, in both orders."""
    if (pair := _operands(node, _MUL, beside)) and all(isinstance(x, Node) for x in pair):
        yield from ((pair[0], pair[1]), (pair[1], pair[0]))


def _normalised(node: Node) -> tuple[Node, float] | None:
    """The tensor that `node` is of unit mean square, and the epsilon."""
    quotient = _operands(node, aten.div.Tensor, node)
    candidates = [quotient] if quotient else _factors(node, node)
    for x, scale in candidates:
        power, root = (0.5, aten.sqrt.default) if quotient else (-0.5, aten.rsqrt.default)
        match _operands(scale, root, node) or _powered(scale, power, node):
            case (shifted,) if isinstance(x, Node) and (terms := _operands(shifted, _ADD, node)):
                mean, eps = _operands(terms[0], aten.mean.dim, node), number(terms[1])
                if mean[1:] in (([-1], True), ([len(shape(x)) - 1], True)) and eps is not None:
                    squared = _powered(mean[0], 2, node)
                    floats = (dtype := info(node).dtype) and dtype.is_floating_point
                    if floats and squared and uncast(squared[0]) is uncast(x):
                        return x, eps
    return None


def _powered(node: Any, power: float, beside: Node) -> tuple[Node] | tuple[()]:
    """What `node` is that power of."""
    if (pair := _operands(node, aten.pow.Tensor_Scalar, beside))[1:] == (power,):
        return (pair[0],)
    factors = _operands(node, aten.square.default, beside) or _operands(node, _MUL, beside)
    return (factors[0],) if power == 2 and len(set(factors)) == 1 else ()


def _rotations(node: Node) -> Iterator[tuple[Node, Node, Node]]:
    terms, sizes = _operands(node, _ADD, node), shape(node)
    if len(terms) != 2:
        return
    for straight, crossed in (terms, terms[::-1]):
        for x, cos in _factors(straight, node):
            for swapped, sin in _factors(crossed, node):
                alike = all((shape(y)[-1:], info(y).dtype) == (sizes[-1:], info(node).dtype) for y in (x, cos, sin))
                if alike and shape(x) == sizes and _swaps_halves(swapped, x, node):
                    yield x, cos, sin


def _swaps_halves(node: Node, x: Node, beside: Node) -> bool:
    """Whether it is `cat([-back, front])` for the halves of the last dim of `x`."""
    last, width = len(shape(x)) - 1, shape(x)[-1]
    match _operands(node, aten.cat.default, beside):
        case ([negated, front], dim) if dim == last and isinstance(width, int) and width % 2 == 0:
            back = next(iter(_operands(negated, aten.neg.default, beside)), None)
            halves = [_operands(half, aten.slice.Tensor, beside) for half in (front, back)]
            return halves == [(x, last, 0, width // 2, 1), (x, last, width // 2, width, 1)]
    return False

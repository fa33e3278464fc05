"""Recognises spelled-out attention by its dataflow: `softmax(q @ k.T, scaled and masked) @ v`."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.graph import Shape, arguments, aten, info, number, shape
from dscc.runtime.ops.attention.masked import HIDDEN

_WHERE = (aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf)
_FILL = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)


class Inexpressible(Exception):
    """Raised for attention that `scaled_dot_product_attention` cannot compute. The message says why."""


@dataclass(frozen=True)
class Scale:
    factor: float


@dataclass(frozen=True)
class Add:
    term: Node


@dataclass(frozen=True)
class Fill:
    condition: Node
    value: float
    where: bool
    """The value of `condition` at the scores that are replaced."""


@dataclass(frozen=True)
class Spelled:
    query: Node
    transposed_key: Node
    value: Node
    softmax: Node
    lead: Shape
    """The dims before the last two, in the most detailed way that the model lays them out."""
    steps: tuple[Scale | Add | Fill, ...]
    """What is done to the scores, in order."""
    dropout: float


def match(matmul: Node) -> Spelled | None:
    """The attention that ends in `matmul`, if there is one."""
    weights, value = arguments(matmul)
    chain, dropout = [], 0.0
    while _keeps_scores(weights) or (weights.target is aten.dropout.default and not dropout):
        if weights.target is aten.dropout.default:
            dropout = argument(weights, "p")
        chain.append(weights)
        weights = first_operand(weights)
    if weights.target is aten.slice.Tensor and first_operand(weights).target is aten.softmax.int:
        raise Inexpressible("the softmax has columns beside the keys, such as sinks")
    if weights.target is not aten.softmax.int or len(shape(weights)) < 3 or len(shape(value)) < 3:
        return None
    scores, dim, _ = arguments(weights)
    if dim not in (-1, len(shape(weights)) - 1) or not _reaches_matmul(scores):
        return None
    chain.append(weights)
    steps: list[Scale | Add | Fill] = []
    while scores.target is not aten.matmul.default:
        chain.append(scores)
        scores, step = _step(scores)
        steps += filter(None, [step])
    if any(len(node.users) > 1 for node in (*chain, scores)):
        raise Inexpressible("its scores or weights are used elsewhere too")
    query, key = arguments(scores)
    lead = max((shape(node)[:-2] for node in chain), key=len)
    return Spelled(query, key, value, weights, lead, tuple(reversed(steps)), dropout)


def _keeps_scores(node: Node) -> bool:
    if node.target is aten.reshape.default:
        return shape(node)[-2:] == shape(first_operand(node))[-2:]
    return node.target is aten.to.dtype


def _reaches_matmul(node: Any, depth: int = 12) -> bool:
    """Whether a matmul of two activations lies a few ops of equal shape behind `node`."""
    if not isinstance(node, Node) or not depth or node.target in (aten.linear.default, aten.softmax.int):
        return False
    alike = (x for x in node.all_input_nodes if shape(x)[-2:] == shape(node)[-2:])
    return node.target is aten.matmul.default or any(_reaches_matmul(x, depth - 1) for x in alike)


def _step(node: Node) -> tuple[Node, Scale | Add | Fill | None]:
    """The scores before `node`, and what it does to them."""
    if _keeps_scores(node):
        return first_operand(node), None
    scores = next((x for x in node.all_input_nodes if shape(x) == shape(node) and _reaches_matmul(x)), None)
    if scores is not None and not node.kwargs and (step := _applied_to(scores, node)):
        return scores, step
    name = getattr(node.target, "__name__", "an op").partition(".")[0]
    raise Inexpressible(f"its scores pass through {name} ({info(node).line})")


def _applied_to(scores: Node, node: Node) -> Scale | Add | Fill | None:
    if node.target in _FILL:
        mask, fill = arguments_named(node, "mask", "value")
        return Fill(mask, number(fill), where=True) if _hides(fill) else None
    if node.target in _WHERE:
        condition, if_true, if_false = arguments(node)
        fill = if_false if if_true is scores else if_true
        return Fill(condition, number(fill), where=if_false is scores) if _hides(fill) else None
    if node.target not in (aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor):
        return None
    left, right = arguments(node)
    other = right if left is scores else left
    if node.target is aten.add.Tensor:
        return Add(other) if isinstance(other, Node) and other is not scores else None
    factor = number(other if node.target is aten.mul.Tensor else right)
    if factor is None or not factor > 0:
        return None
    return Scale(factor if node.target is aten.mul.Tensor else 1 / factor)


def _hides(fill: Any) -> bool:
    return number(fill) is not None and number(fill) <= HIDDEN

"""Fuses the output projection with the cross-entropy of its logits."""

from collections.abc import Callable

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.dataflow import Dataflow, analyse, remove_dead
from dscc.compiler.ir.graph import Trace, arguments, aten, cast, info, insert, number, shape, substitute
from dscc.compiler.ir.ops.record import Loss
from dscc.compiler.ir.ops.records.losses import MEAN, SUM
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.cleanup.simplify import swaps
from dscc.runtime.ops.head import linear_cross_entropy


def fuse_head(trace: Trace, allowed: Callable[[Node], bool] = lambda linear: True) -> None:
    flow = analyse(trace)
    for loss in list(trace.graph.nodes):
        if op_info(loss).loss is Loss.CLASSES:
            _fuse(loss, flow, allowed)
    remove_dead(trace.graph)


def _fuse(loss: Node, flow: Dataflow, allowed: Callable[[Node], bool]) -> None:
    logits, target, class_weights, reduction, ignored, *smoothing = arguments(loss)
    if reduction == MEAN or info(target).dtype is not torch.int64 or class_weights in flow.differentiable:
        return
    path = _Path(normalised=loss.target is aten.nll_loss_nd.default)
    linear = path.follow(_classes_last(logits), flow)
    if linear is None or not flow.is_weight(argument(linear, "weight")) or not allowed(linear):
        return
    hidden, weight, bias = arguments(linear)
    for move in reversed(path.moves):
        sizes = (*shape(move)[:-1], shape(hidden)[-1])
        _, *rest = arguments(move)
        if move.target is aten.reshape.default:
            rest = [list(sizes)]
        hidden = insert(loss, move.target, hidden, *rest, like=hidden, shape=sizes)  # type: ignore[arg-type]
    if path.bias:
        extra = insert(
            loss, aten.reshape.default, path.bias, [shape(weight)[0]], like=path.bias, shape=shape(weight)[:1]
        )
        extra = cast(loss, extra, info(weight).dtype)
        bias = insert(loss, aten.add.Tensor, bias, extra, like=extra) if bias else extra
    options = {"ignore_index": ignored, "smoothing": sum(smoothing, 0.0), "scale": path.scale, "cap": path.cap}
    options |= {"per_token": reduction != SUM}
    args = hidden, weight, bias, target, class_weights
    dtype = info(loss).dtype or torch.float32
    wide = torch.promote_types(dtype, torch.float32)
    fused = insert(loss, linear_cross_entropy, *args, kwargs=options, dtype=wide)
    substitute(loss, fused if reduction == SUM else cast(loss, fused, dtype))


def _classes_last(logits: Node) -> Node | None:
    """The loss wants the classes on dim 1; a projection gives them last."""
    if len(shape(logits)) == 2:
        return logits
    swapped = len(shape(logits)) == 3 and swaps(logits, 1, 2)
    return first_operand(logits) if swapped and len(logits.users) == 1 else None


class _Path:
    """The ops between a projection and the loss, gathered from the loss backwards."""

    def __init__(self, *, normalised: bool) -> None:
        self._wants_log_softmax = normalised
        self.moves: list[Node] = []
        """Ops that only choose or rearrange tokens, and so can run before the projection."""
        self.scale = 1.0
        self.cap: float | None = None
        self.bias: Node | None = None

    def follow(self, node: Node | None, flow: Dataflow) -> Node | None:
        """The projection, if nothing else needs the logits."""
        while node is not None and len(node.users) == 1 and node.op == "call_function":
            if node.target is aten.linear.default:
                return None if self._wants_log_softmax else node
            node = first_operand(node) if self._absorb(node, flow) else None
        return None

    def _absorb(self, node: Node, flow: Dataflow) -> bool:
        x = node.args[0] if node.args else None
        if not isinstance(x, Node) or node.kwargs or shape(x)[-1:] != shape(node)[-1:]:
            return False
        if moves_tokens(node, x):
            self.moves.append(node)
        elif node.target is aten.to.dtype:
            pass
        elif self._wants_log_softmax:
            self._wants_log_softmax = False
            return node.target is aten.log_softmax.int and argument(node, "dim") in (-1, len(shape(x)) - 1)
        elif self.bias:
            return False
        elif node.target in (aten.mul.Tensor, aten.div.Tensor) and (factor := number(argument(node, "other"))):
            self.scale *= factor if node.target is aten.mul.Tensor else 1 / factor
        elif node.target is aten.tanh.default and self.cap is None:
            self.cap, self.scale = self.scale, 1.0
        elif node.target is aten.add.Tensor:
            bias = argument(node, "other")
            if not isinstance(bias, Node) or bias in flow.from_batch:
                return False
            self.bias = bias
            return shape(bias)[-1:] == shape(x)[-1:] and set(shape(bias)[:-1]) <= {1} and shape(x) == shape(node)
        else:
            return False
        return True


def moves_tokens(node: Node, x: Node) -> bool:
    """Whether it only chooses or rearranges the tokens of `x`, given that it keeps the size of the last dim."""
    last = len(shape(x)) - 1
    if node.target in (aten.slice.Tensor, aten.select.int):
        return bool(argument(node, "dim") < last)
    if node.target is aten.transpose.int:
        return last not in arguments_named(node, "dim0", "dim1")
    if node.target is aten.index.Tensor:
        indices = argument(node, "indices")
        spans = (len(shape(index)) if index and info(index).dtype is torch.bool else 1 for index in indices)
        return sum(spans) <= last
    return node.target is aten.reshape.default

"""Makes a program count its experts' loads, and the routers' own terms of the loss."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import first_operand
from dscc.compiler.ir.dataflow import analyse, hoist
from dscc.compiler.ir.graph import Ambient, Trace, annotate, aten, info, insert, shape
from dscc.compiler.ir.ops.record import Loss
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.experts.layers import Layer, Looped, Sealed, Stacked
from dscc.runtime.ops.experts.dispatch import group_sizes, row_counts
from dscc.runtime.ops.head import linear_cross_entropy
from dscc.runtime.rank.block import Block


def add_reports(trace: Trace, layers: Sequence[Layer]) -> list[Node | None]:
    """Returns each layer's rows for each expert; None where the layer counts for itself, or cannot be counted."""
    if not layers:
        return []
    for term in list(_router_terms(trace, layers[-1])):
        insert(term.next, Block.count_term, Ambient.MODULE, term, shape=(), dtype=None, scope=(), line=None)
    return [None if isinstance(layer, Sealed) else _count_load(layer) for layer in layers]


def _count_load(layer: Stacked | Looped) -> Node | None:
    experts = [node for body in layer.bodies for node in body.nodes]
    target: Any
    args: tuple[Any, ...]
    if isinstance(layer, Stacked):
        target, args, needed, routes = group_sizes, (layer.ends, layer.body.rows), [layer.ends], None
    else:
        needed = [body.inputs[0] for body in layer.bodies if body.inputs and shape(body.inputs[0])[:1] == (body.rows,)]
        target, args, routes = row_counts, tuple(needed), layer.routes
        if len(needed) < layer.count:
            return None
    first = min(experts)
    if not all(hoist(node, first, experts) for node in needed):
        return None
    place: dict[str, Any] = {"scope": layer.scope, "line": info(needed[0]).line}
    counts = annotate(insert(first, target, *args, shape=(layer.count,), dtype=torch.int64), label="counts", **place)
    annotate(insert(first, Block.count_load, Ambient.MODULE, counts, routes, shape=(), dtype=None), **place)
    return counts


def _scores_predictions(node: Node) -> bool:
    return op_info(node).loss is Loss.CLASSES or node.target in (linear_cross_entropy, aten.mse_loss.default)


def _router_terms(trace: Trace, last: Layer) -> Iterator[Node]:
    """The terms of the loss that learn, are ready before the last experts have answered, and score no prediction."""
    flow, late = analyse(trace), set(last.results)
    for node in trace.graph.nodes:
        if _scores_predictions(node) or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    pending = [trace.loss]
    while pending:
        node = pending.pop()
        if node.target in (aten.sub.Tensor, aten.to.dtype):  # What is taken off a term is only there to hide its value.
            pending.append(first_operand(node))
        elif node.target is aten.add.Tensor and node in late:
            pending += node.all_input_nodes
        elif node not in late and node in flow.differentiable and node in flow.from_batch:
            yield node

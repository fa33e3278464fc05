"""The values that are a router's own: its scores, its choices, and what is made of those without the activations."""

from collections.abc import Callable, Iterator

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, producer
from dscc.compiler.ir.dataflow import Dataflow
from dscc.compiler.ir.graph import Trace, aten, info, shape
from dscc.compiler.ir.ops.queries import is_opaque
from dscc.compiler.ir.ops.table import op_info

_MATMULS = (aten.linear.default, aten.matmul.default, aten.einsum.default)


def router_values(trace: Trace, flow: Dataflow, is_side_term: Callable[[Node], bool] = lambda node: False) -> set[Node]:
    """`is_side_term` tells a balancing term that comes out of a module's own code."""
    is_activation = flow.is_activation

    def is_layer(node: Node) -> bool:
        """Whether it multiplies activations by weights, or may do so."""
        op = producer(node)
        return (op.target in _MATMULS or is_opaque(op)) and any(map(flow.is_weight, op.all_input_nodes))

    def is_gate(node: Node) -> bool:
        """A softmax over a layer's outputs, as a router that weighs all experts has."""
        if node.target is not aten.softmax.int or argument(node, "dim") not in (-1, len(shape(node)) - 1):
            return False
        while not is_layer(node) and len(activations := [*filter(is_activation, node.all_input_nodes)]) == 1:
            node = activations[0]
        return is_layer(node)

    def scores(choice: Node) -> Iterator[Node]:
        seen, pending = {choice}, [choice]
        while pending:
            if is_layer(node := pending.pop()):
                yield node
            else:
                pending += (fresh := [x for x in node.all_input_nodes if is_activation(x) and x not in seen])
                seen.update(fresh)

    nodes = [*filter(is_activation, trace.graph.nodes)]
    # What the last layer scores are predictions, so a choice among those routes nothing.
    head = next(filter(is_layer, reversed(nodes)), None)
    found = {x for node in nodes if _is_choice(node) or is_gate(node) for x in scores(node) if x is not head}
    for node in nodes:
        activations = [*filter(is_activation, node.all_input_nodes)]
        if is_side_term(node) or (activations and found.issuperset(activations) and not is_layer(node)):
            found.add(node)
    return found


def _is_choice(node: Node) -> bool:
    return info(node).dtype is torch.int64 and op_info(producer(node)).chooses

"""What each value of a graph depends on."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch.fx import Graph, Node

from dscc.compiler.ir.graph import Trace, aten, info
from dscc.compiler.ir.ops.queries import has_effect, is_random, written
from dscc.compiler.ir.ops.table import op_info


@dataclass(frozen=True)
class Dataflow:
    from_batch: frozenset[Node]
    from_weights: frozenset[Node]
    differentiable: frozenset[Node]
    """A gradient flows from these to a trainable parameter."""
    volatile: frozenset[Node]
    """Computing one of these again gives another value: it depends on the RNG or on a buffer that changes."""

    def is_fixed(self, node: Node) -> bool:
        """Whether any rank can compute it from the batch alone."""
        return node not in self.from_weights and node not in self.volatile

    def is_activation(self, node: Node) -> bool:
        return node in self.from_weights and node in self.from_batch

    def is_weight(self, node: Node) -> bool:
        """Whether it is a parameter, or made of parameters without the batch."""
        return node in self.from_weights and node not in self.from_batch


def analyse(trace: Trace) -> Dataflow:
    changing = {buffer for node in trace.graph.nodes for buffer in written(node)}
    batch, weights, differentiable, volatile = set[Node](), set[Node](), set[Node](), set[Node]()
    for node in trace.graph.nodes:
        inputs, op = node.all_input_nodes, op_info(node)
        stored = trace.stored[node.target] if node.op == "get_attr" else None
        if node.op == "placeholder" or op.reads_batch or not batch.isdisjoint(inputs):
            batch.add(node)
        if (stored and stored.parameter) or not weights.isdisjoint(inputs):
            weights.add(node)
        if (stored and stored.trainable) or (not differentiable.isdisjoint(inputs) and _passes_gradient(node)):
            differentiable.add(node)
        runs_once = node in changing or op.opaque or op.report or is_random(node)
        if runs_once or not volatile.isdisjoint(inputs):
            volatile.add(node)
    return Dataflow(frozenset(batch), frozenset(weights), frozenset(differentiable), frozenset(volatile))


def _passes_gradient(node: Node) -> bool:
    dtype = info(node).dtype
    return node.target is not aten.detach.default and (dtype is None or dtype.is_floating_point or dtype.is_complex)


def remove_dead(graph: Graph) -> None:
    """Erase what neither the result, a buffer nor a report depends on."""
    for node in reversed(graph.nodes):
        if not node.users and node.op in ("call_function", "get_attr") and not has_effect(node):
            graph.erase_node(node)


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and all that they are computed from."""
    found, pending = set[Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def hoist(node: Node, before: Node, barred: Collection[Node] = ()) -> bool:
    """Move `node` and what it needs ahead of `before`. False if that would move one of `barred`."""
    if node < before:
        return True
    if node in barred or not all(hoist(x, before, barred) for x in node.all_input_nodes):
        return False
    before.prepend(node)
    return True

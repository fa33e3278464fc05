"""Computes once what a model computes several times."""

from collections.abc import Hashable

from torch.fx import Node

from dscc.compiler.ir.dataflow import analyse
from dscc.compiler.ir.graph import Trace, annotate, common_scope, form, info, substitute
from dscc.compiler.ir.ops.queries import has_effect, is_opaque, is_random, is_view, written


def share_fixed_values(trace: Trace) -> None:
    """A mask or a table that every block makes alike is made once, in the innermost call that they share."""
    flow, seen = analyse(trace), dict[Hashable, Node]()
    for node in trace.graph.nodes:
        if node.op == "call_function" and flow.is_fixed(node):
            first = seen.setdefault(form(node, id), node)
            if first is not node:
                annotate(first, scope=common_scope((first, node)))
                substitute(node, first)


def share_repeated_values(trace: Trace) -> None:
    """Common subexpression elimination, within one call of a module.

    Further apart, the value would live longer, and might have to cross a cut.
    """
    changing, seen = {buffer for node in trace.graph.nodes for buffer in written(node)}, dict[Hashable, Node]()
    for node in trace.graph.nodes:
        if changing.intersection(node.all_input_nodes) and is_view(node):
            changing.add(node)
        elif node.op == "call_function" and changing.isdisjoint(node.all_input_nodes) and _is_pure(node):
            first = seen.setdefault((info(node).scope, form(node, id)), node)
            if first is not node:
                substitute(node, first)


def _is_pure(node: Node) -> bool:
    """A view costs nothing, so it stays where it is. The model's own code may write to what it is given."""
    if getattr(node.target, "namespace", None) != "aten" or is_view(node) or info(node).dtype is None:
        return False
    return not (is_random(node) or has_effect(node) or any(map(is_opaque, node.users)))

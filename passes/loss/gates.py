"""Finds the parameters that the original may leave without a gradient, and the gates that decide it at run time."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch.fx import Node
from torch.utils._pytree import tree_leaves

from dscc.compiler.ir.arguments import argument, arguments_named
from dscc.compiler.ir.dataflow import analyse
from dscc.compiler.ir.graph import Ambient, Trace, arguments, info, insert, is_data_dependent, shape, symbols
from dscc.runtime.ops.outputs import LOSS, hand_out, hand_out_as
from dscc.runtime.rank.block import Block
from dscc.runtime.rank.usage import input_gate, result_gate, rows_gate

Gate = str | Node
"""A name, or the node that reports a write's rows. Later passes may move that into a module of their own."""


@dataclass(frozen=True)
class Gating:
    behind: dict[Gate, frozenset[Gate]]
    """For a parameter or a gate, the nearest gates on its ways to the results."""

    def named(self) -> dict[str, tuple[str, ...]]:
        """`behind` by names, which are final only once all passes have run."""
        return {_name(key): tuple(sorted(map(_name, gates))) for key, gates in self.behind.items()}


def add_gates(trace: Trace, sealed: Collection[str]) -> Gating:
    """Adds the gates that tell which parameters backward has reached. It must run before experts are spread.

    The modules at `sealed` use all of their tensors on every batch.
    """
    differentiable = analyse(trace).differentiable
    handed_out = trace.graph.find_nodes(op="call_function", target=hand_out)
    results = [(trace.loss, LOSS), *map(arguments, handed_out)]
    nearest: dict[Node, frozenset[Gate]] = {}
    for node, key in (result for result in results if result[0] in differentiable):
        nearest[node] = nearest.get(node, frozenset()) | {result_gate(key)}
    always = frozenset().union(*nearest.values())
    leads_to: dict[Gate, frozenset[Gate]] = {gate: frozenset([gate]) for gate in always}
    behind: dict[Gate, frozenset[Gate]] = {}

    def least(gates: frozenset[Gate]) -> frozenset[Gate]:
        """A gate is of no account if all results that it leads to are reached without it."""
        return frozenset(gate for gate in gates if gate in always or not leads_to[gate] <= gates)

    reports = _report_rows(trace)
    for node in list(reversed(trace.graph.nodes)):
        if node not in nearest:
            continue
        gates = nearest[node] = least(nearest[node])
        for x, gate in _edges(node, sealed, reports.get(node)):
            if x not in differentiable:
                continue
            if gate is not None:
                behind[gate] = behind.get(gate, frozenset()) | gates
                leads_to[gate] = frozenset().union(*(leads_to[other] for other in behind[gate] - {gate}))
            nearest[x] = nearest.get(x, frozenset()) | (gates if gate is None else {gate})
    # In code for calls or for evaluation, a parameter that training reaches may have no way to any result.
    may_skip = not trace.training or bool(trace.graph.find_nodes(op="call_function", target=hand_out_as))
    found = {str(node.target): gates for node, gates in nearest.items() if node.op == "get_attr"}
    trained = (name for name, x in trace.stored.items() if x.trainable and (may_skip or name in found))
    needed: dict[Gate, frozenset[Gate]] = {name: found.get(name, frozenset()) for name in trained}
    needed = {name: gates for name, gates in needed.items() if not always <= gates}
    pending = list(frozenset().union(*needed.values()))
    while pending:
        if (gate := pending.pop()) not in needed and gate not in always and not always <= behind[gate]:
            needed[gate] = behind[gate]
            pending += behind[gate]
    in_use = frozenset().union(*needed.values())
    for report in (report for report in reports.values() if report not in in_use):
        trace.graph.erase_node(report)
    return Gating(needed)


def _report_rows(trace: Trace) -> dict[Node, Node]:
    """For each write that the original may skip, a new node that reports its rows."""
    numbers, reports = Counter[str](), {}
    for node in [node for node in trace.graph.nodes if node.op == "call_function" and info(node).skippable]:
        (target, *others), path = node.all_input_nodes, info(node).path
        sizes = symbols([*map(shape, others)]) - symbols(shape(target))
        rows = math.prod(filter(is_data_dependent, sorted(sizes, key=str)))
        reports[node] = insert(node, Block.count_rows, Ambient.MODULE, numbers[path], rows, shape=(), dtype=None)
        numbers[path] += 1
    return reports


def _edges(node: Node, sealed: Collection[str], report: Node | None) -> Iterator[tuple[Node, Gate | None]]:
    """Each operand, with the gate that its gradient passes, if any."""
    path = info(node).path
    if node.target is Block.call_original and path not in sealed:
        leaves = enumerate(tree_leaves(arguments_named(node, "lent", "args", "kwargs")))
        yield from ((x, input_gate(path, place)) for place, x in leaves if isinstance(x, Node))
    else:  # A write passes on the gradient of the tensor that it writes to, with or without rows.
        yield from ((x, report if place else None) for place, x in enumerate(node.all_input_nodes))


def _name(gate: Gate) -> str:
    return gate if isinstance(gate, str) else rows_gate(info(gate).path, argument(gate, "number"))

"""Cuts the graph into stages. Only activations cross a cut: every stage sees the batch, and makes its own masks."""

import operator
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch.fx import Graph, Node

from dscc.compiler.ir.dataflow import Dataflow, analyse
from dscc.compiler.ir.graph import Ambient, Call, Info, Trace, annotate, aten, info, shape, symbols
from dscc.compiler.ir.ops.queries import written
from dscc.passes.analysis.cost import Cost
from dscc.runtime.ops.boundary import pack, unpack
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.spec.errors import DsccError

_GATHERS = (TensorGroup.all_gather, TensorGroup.join)
"""Each stage that needs a whole sequence gathers it itself, so that only slices cross a cut."""


def split_stages(trace: Trace, cuts: Sequence[Call]) -> list[Graph]:
    """One graph for each stage. A stage hears only from the one before it, and the last returns the loss."""
    pipeline = _Pipeline(trace)
    for call in cuts:
        if not any(call in info(node).scope for node in pipeline.steps):
            raise DsccError(f"cannot cut after {call.path}: it does not always run", "cut after another module")
    ends = [pipeline.end_after(call, limit) for call, limit in pairwise([*cuts, None]) if call]
    stages = [pipeline.stage(start, stop) for start, stop in pairwise([0, *ends, len(pipeline.steps)])]
    _require_one_holder(pipeline.steps, ends)
    return stages


class _Pipeline:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._flow, self._cost = trace, analyse(trace), Cost(trace)
        calls = (n for n in trace.graph.nodes if n.op == "call_function" and n.target not in _GATHERS)
        self.steps = [n for n in calls if not self._flow.is_fixed(n)]
        position = {node: index for index, node in enumerate(self.steps)}
        self._last_use = {n: max((position.get(u, len(position)) for u in _readers(n)), default=0) for n in self.steps}
        self._last_gradient = _last_gradients(trace, self._flow, position)
        self._ends = {call: index + 1 for index, node in enumerate(self.steps) for call in info(node).scope}

    def end_after(self, call: Call, following: Call | None) -> int:
        """Where the least crosses, between the end of `call` and the next use of a weight."""
        first = last = self._ends[call]
        limit = self._ends[following] - 1 if following else len(self.steps) - 1
        while last < limit and not self._uses_stored(self.steps[last]):
            last += 1
        options = [end for end in range(first, last + 1) if all(map(self._can_cross, self._crossing(end)))]
        if not options or first > limit:
            raise DsccError(
                f"cannot cut after {call.path}: "
                + ("nothing is left to do" if first > limit else "a value whose size depends on the data would cross"),
                "cut after another module",
            )
        return min(options, key=lambda end: sum(map(self._cost.bytes, self._crossing(end))))

    def stage(self, start: int, stop: int) -> Graph:
        graph, own = Graph(), set(self.steps[start:stop])
        sent, constant = self._message(stop) if stop < len(self.steps) else ([self._trace.loss], 0)
        copies = {node: graph.node_copy(node) for node in self._trace.graph.find_nodes(op="placeholder")}
        copies |= self._receive(graph, *self._message(start))
        needed, pending = set[Node](), [*own, *sent]
        while pending:
            if (node := pending.pop()) not in needed and node not in copies:
                needed.add(node)
                pending += node.all_input_nodes
        for node in self._trace.graph.nodes:
            if node in needed:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        result = copies[sent[0]]
        if not _travels_bare(sent, constant):
            packed = graph.call_function(pack, tuple(copies[node] for node in sent), {"constant": constant})
            result = annotate(packed, Info())
        annotate(graph.output(result), Info())
        return graph

    def _receive(self, graph: Graph, values: list[Node], constant: int) -> dict[Node, Node]:
        if not values:
            return {}
        if _travels_bare(values, constant):
            items = [graph.call_function(aten.alias.default, (Ambient.RECEIVED,))]  # type: ignore[arg-type]
        else:
            forms: Any = Ambient.RECEIVED, [list(shape(x)) for x in values], [info(x).dtype for x in values]
            parts = annotate(graph.call_function(unpack, forms, {"constant": constant}), Info())
            items = [graph.call_function(operator.getitem, (parts, index)) for index in range(len(values))]
        records = (Info(shape(value), info(value).dtype, label=info(value).label) for value in values)
        return dict(zip(values, map(annotate, items, records), strict=True))

    def _message(self, end: int) -> tuple[list[Node], int]:
        """What crosses, and how many values at the end of that get no gradient back."""
        values = self._crossing(end)
        constant = [node for node in values if self._last_gradient.get(node, -1) < end]
        return [*(node for node in values if node not in constant), *constant], len(constant)

    def _crossing(self, end: int) -> list[Node]:
        return [node for node in self.steps[:end] if self._last_use[node] >= end]

    def _can_cross(self, node: Node) -> bool:
        dtype = info(node).dtype
        return dtype is not None and not dtype.is_complex and symbols(shape(node)) <= self._trace.hints.keys()

    def _uses_stored(self, node: Node) -> bool:
        return any(x.op == "get_attr" and not self._flow.is_fixed(x) for x in node.all_input_nodes)


def _readers(node: Node) -> list[Node]:
    return [reader for user in node.users for reader in (user.users if user.target in _GATHERS else [user])]


def _last_gradients(trace: Trace, flow: Dataflow, position: dict[Node, int]) -> dict[Node, int]:
    """For each value on a gradient's way from the loss to a parameter, the last step that gives it one."""
    last = {trace.loss: len(position)} if trace.loss in flow.differentiable else {}
    for node in reversed(position):
        if node in flow.differentiable and (givers := [position[x] for x in _readers(node) if x in last]):
            last.setdefault(node, max(givers))
    return last


def _travels_bare(values: list[Node], constant: int) -> bool:
    return len(values) == 1 and not constant


def _require_one_holder(steps: list[Node], ends: list[int]) -> None:
    stage = {node: bisect_right(ends, index) for index, node in enumerate(steps)}
    for buffer in (buffer for node in steps for buffer in written(node)):
        if len({stage[user] for user in buffer.users}) > 1:
            raise DsccError(f"the buffer {buffer.target} changes, and two stages use it", "move the cut, or use pp1")

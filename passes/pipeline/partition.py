"""Decides where each stage ends and what crosses there. The compiler's stages and the planner's both come from it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

from torch.fx import Node

from dscc.compiler.ir.dataflow import Dataflow
from dscc.compiler.ir.graph import Call, Shape, Trace, info, shape, symbols
from dscc.compiler.ir.ops.queries import written
from dscc.passes.analysis.cost import Cost
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.spec.errors import DsccError

_GATHERS = (TensorGroup.all_gather, TensorGroup.join)
"""Each stage that needs all of a sequence gathers it itself, so that only slices cross a cut."""


@dataclass(frozen=True)
class Span:
    """The part of a graph that is one stage's. Nodes are named by their positions in the graph."""

    start: int
    stop: int
    sent: tuple[int, ...]
    """The values that cross to the next stage."""


def is_staged(node: Node, flow: Dataflow) -> bool:
    """Whether the op runs on one stage alone. Each stage computes any other op for itself, if it needs it."""
    return node.op == "call_function" and node.target not in _GATHERS and not flow.is_fixed(node)


def readers(node: Node) -> list[Node]:
    """The users of a value, and in the place of a gather its users."""
    return [reader for user in node.users for reader in (user.users if user.target in _GATHERS else [user])]


class Partitioner:
    """Partitions one graph at any cuts. It holds no node, so the graph can be dropped.

    An *end* is a number of staged ops: those before it belong to the earlier stages.
    """

    def __init__(self, trace: Trace, flow: Dataflow) -> None:
        nodes = [node for node in trace.graph.nodes if node.op != "output"]
        self._length = len(nodes)
        self._positions = [position for position, node in enumerate(nodes) if is_staged(node, flow)]
        ops = [nodes[position] for position in self._positions]
        numbers = {node: number for number, node in enumerate(ops)}

        self._last_use = [max((numbers.get(x, len(ops)) for x in readers(node)), default=0) for node in ops]
        self._call_ends = {call: number + 1 for number, node in enumerate(ops) for call in info(node).scope}
        self._uses_weight = [_uses_weight(node, flow) for node in ops]
        self._buffer_users = {
            str(buffer.target): [numbers[user] for user in buffer.users] for node in ops for buffer in written(node)
        }

        @cache
        def has_known_size(sizes: Shape) -> bool:
            return symbols(sizes) <= trace.known_sizes

        def can_cross(node: Node) -> bool:
            dtype = info(node).dtype
            return dtype is not None and not dtype.is_complex and has_known_size(tuple(shape(node)))

        cost = Cost(trace)
        self._crossing_bytes = self._sums_under_way([cost.bytes(node) if can_cross(node) else 0 for node in ops])
        self._obstacles = self._sums_under_way([not can_cross(node) for node in ops])

    def partition(self, cuts: Sequence[Call]) -> list[Span]:
        """One span for each stage. `cuts` are the calls that end all but the last, in order."""
        for call in cuts:
            if call not in self._call_ends:
                raise DsccError(f"cannot cut after {call.path}: it does not always run", "cut after another module")
        ends = [self._end_after(call, following) for call, following in pairwise([*cuts, None]) if call]
        self._require_one_holder(ends)

        spans, start = [], 0
        for end in ends:
            stop = self._positions[end - 1] + 1
            spans.append(Span(start, stop, self._crossing(end)))
            start = stop
        return [*spans, Span(start, self._length, sent=())]

    def _sums_under_way(self, amounts: Sequence[int]) -> list[int]:
        """For each end, the sum of the `amounts` of the values that would cross there."""
        changes = [0] * (len(amounts) + 2)
        for number, (amount, last_use) in enumerate(zip(amounts, self._last_use, strict=True)):
            if last_use > number:
                changes[number + 1] += amount
                changes[last_use + 1] -= amount
        return list(accumulate(changes))

    def _crossing(self, end: int) -> tuple[int, ...]:
        return tuple(self._positions[number] for number in range(end) if self._last_use[number] >= end)

    def _end_after(self, call: Call, following: Call | None) -> int:
        """Where the least crosses, between the end of `call` and the next use of a weight."""
        first = last = self._call_ends[call]
        limit = (self._call_ends[following] if following else len(self._positions)) - 1
        if first > limit:
            raise DsccError(f"cannot cut after {call.path}: nothing is left to do", "cut after another module")
        while last < limit and not self._uses_weight[last]:
            last += 1
        options = [end for end in range(first, last + 1) if not self._obstacles[end]]
        if not options:
            raise DsccError(
                f"cannot cut after {call.path}: a value whose size depends on the data would cross",
                "cut after another module",
            )
        return min(options, key=self._crossing_bytes.__getitem__)

    def _require_one_holder(self, ends: list[int]) -> None:
        for buffer, users in self._buffer_users.items():
            stages = {bisect_right(ends, user) for user in users}
            if len(stages) > 1:
                raise DsccError(f"the buffer {buffer} changes, and two stages use it", "move the cut, or use pp1")


def _uses_weight(node: Node, flow: Dataflow) -> bool:
    """Whether it reads a parameter, or a buffer that changes."""
    return any(x.op == "get_attr" and not flow.is_fixed(x) for x in node.all_input_nodes)

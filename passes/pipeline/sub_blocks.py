"""Finds the places inside a layer where a pipeline can be cut: where only the residual stream is under way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch.fx import Node

from dscc.compiler.ir.dataflow import Dataflow
from dscc.compiler.ir.graph import Call, Trace, aten, info, shape, symbols
from dscc.passes.analysis.cost import Cost


def sub_block_ends(trace: Trace, layers: Sequence[Call], flow: Dataflow, cost: Cost) -> list[Call]:
    """The calls to cut after. Each reads a weight, so every graph of the model has it, in evaluation mode too."""
    finder = _Finder(trace, flow, cost)
    return [call for layer in layers for call in finder.ends_in(layer)]


class _Finder:
    def __init__(self, trace: Trace, flow: Dataflow, cost: Cost) -> None:
        self._trace, self._flow, self._cost = trace, flow, cost
        self._steps = [node for node in trace.graph.nodes if node.op == "call_function" and not flow.is_fixed(node)]
        position = {node: index for index, node in enumerate(self._steps)}
        self._last_use = {x: max((position.get(user, len(position)) for user in x.users), default=0) for x in position}
        self._spans = defaultdict[Call, list[int]](list)
        for index, node in enumerate(self._steps):
            for call in info(node).scope:
                self._spans[call].append(index)
        self._in_one_piece = {i for call, span in self._spans.items() if call.mode for i in range(span[0], span[-1])}

    def ends_in(self, layer: Call) -> Iterator[Call]:
        """Of the places between two matmuls, the last: a norm after the addition stays with its sub-block."""
        span = range(self._spans[layer][0], self._spans[layer][-1] + 1)
        alone, shared = self._alone(span), self._sharing(span)
        streams, added, found = set[Node](), False, None
        for index in span:
            node = self._steps[index]
            streams.update(alone.get(index - 1, ()))
            if self._cost.flops(node):
                if found:
                    yield found
                added, found = False, None
            # No tensor-parallel region reaches across an addition to the stream.
            added |= node.target is aten.add.Tensor and not streams.isdisjoint(node.all_input_nodes) and _joins(node)
            if added and index in alone and index not in shared and index not in self._in_one_piece:
                found = self._call_ending(layer, index) or found

    def _alone(self, span: range) -> dict[int, set[Node]]:
        """The steps after which a single value is under way, beside those that outlive the layer, and that value."""
        inputs = {x for index in span for x in self._steps[index].all_input_nodes if x in self._last_use}
        live, found = inputs.difference(self._steps[span.start : span.stop]), {}
        for index in (span.start - 1, *span):
            born = [self._steps[index]] if index in span else []
            live = {x for x in (*live, *born) if index < self._last_use[x] < span.stop}
            if len(live) == 1 and all(info(x).dtype and symbols(shape(x)) <= self._trace.known_sizes for x in live):
                found[index] = live
        return found

    def _sharing(self, span: range) -> set[int]:
        """The steps after which a cut would leave both halves with the same parameter, or the same changing buffer."""
        readers = defaultdict[Node, list[int]](list)
        for index in span:
            for stored in self._stored(index):
                readers[stored].append(index)
        return {index for indices in readers.values() for index in range(indices[0], indices[-1])}

    def _call_ending(self, layer: Call, index: int) -> Call | None:
        """The outermost call that is over after that step, around the last use of a weight."""
        last = next((i for i in range(index, self._spans[layer][0] - 1, -1) if self._stored(i)), None)
        scope = () if last is None else info(self._steps[last]).scope
        call = next((call for call in scope if self._spans[call][-1] <= index), None)
        return call if call and not call.invented else None

    def _stored(self, index: int) -> list[Node]:
        return [x for x in self._steps[index].all_input_nodes if x.op == "get_attr" and not self._flow.is_fixed(x)]


def _joins(node: Node) -> bool:
    """Whether it adds two computed values of its own shape, and not a bias or a mask."""
    terms = node.all_input_nodes
    return len(terms) == 2 and all(x.op == "call_function" and shape(x) == shape(node) for x in terms)

"""Reads from the graph the longest row that a model takes: the last at which its lookups stay within their tables."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.dataflow import analyse, ancestors
from dscc.compiler.ir.graph import Size, Trace, aten, info, shape, symbols
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.analysis.places.sample import Sample, Unknown
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.token_format import TokenFormat

_GRAPHS = 3
"""A model that has a larger table in each of so many graphs makes its tables to fit."""
_FEW_INDICES, _MOST_INDICES = 2**18, 2**24
"""A lookup is followed until it takes the first many, or the second while a row is within twice its table."""


@dataclass(frozen=True)
class _Lookup:
    node: Node
    dim: int
    size: int
    """Of the table, in that dim."""
    index: Node | None
    """None for a slice."""


def with_limit(format: TokenFormat, trace: Trace, trace_for: Callable[[Mapping[str, Tensor]], Trace]) -> TokenFormat:
    """The format, with the graph's limit where that is below the stated one.

    A graph speaks only for the lengths that its guards admit. Beyond them the model may refuse a row, or take another
    branch, which `trace_for(batch)` shows.
    """
    graph = _Graph(format, trace)
    for _ in range(_GRAPHS):
        limit = graph.longest()
        if limit is None or (format.max_length and limit >= format.max_length):
            break
        if limit < graph.length or graph.admits(limit + 1):
            return replace(format, max_length=limit)
        try:
            batch = graph.batch(limit + 1, 0)
            graph = _Graph(format, trace_for({key: x.contiguous() for key, x in batch.items()}))
        except DsccError:
            return replace(format, max_length=limit)
    return format


class _Graph:
    def __init__(self, format: TokenFormat, trace: Trace) -> None:
        self._format, self._trace, self._flow = format, trace, analyse(trace)
        self._inputs = {str(node.target): node for node in trace.graph.find_nodes(op="placeholder")}
        self._size: Size = shape(self._inputs[format.ids])[1]
        self._is_free = self._size in trace.hints
        self.length: int = Sample(trace, {}, flow=self._flow).constant(self._size)

    def admits(self, length: int) -> bool:
        tests = (guard.subs(self._sizes(length)) for guard in self._trace.guards)
        return self._is_free and all(test for test in tests if not test.free_symbols)

    def longest(self) -> int | None:
        """For a graph of one length, it is a guess."""
        if not self._is_free:
            return min((self.length + room for room in self._rooms()), default=None)
        limit = self._format.max_length
        for lookup in self._lookups():
            with suppress(Unknown):
                limit = self._longest_for(lookup, limit)
        return limit

    def batch(self, length: int, token: int) -> dict[str, Tensor]:
        """Rows of one token, with nothing hidden."""
        format, sizes, batch = self._format, self._sample(length, {}), {}
        for key, node in self._inputs.items():
            value = torch.tensor(token if key in (format.ids, format.labels) else key not in format.zeros)
            if key in format.positions:
                value = format.positions[key] + torch.arange(length)
            places = 2 if key in format.triangles else 1
            batch[key] = value.to(info(node).dtype).expand(*sizes.shape(node)[:-places], *(length,) * places)
        return batch

    def _sizes(self, length: int) -> dict[Size, int]:
        """Each input has a symbol of its own for its length, unless the model needs them to be equal."""
        lengths = {shape(node)[-1] for node in self._inputs.values()}
        return {size: length if size in lengths else hint for size, hint in self._trace.hints.items()}

    def _sample(self, length: int, batch: Mapping[str, Tensor]) -> Sample:
        return Sample(self._trace, batch, self._sizes(length), self._flow)

    def _samples(self, length: int) -> Iterator[Sample]:
        """Positions may follow from the tokens. Of three tokens, at most one is taken to be padding or a separator."""
        vocab = self._format.vocab
        return (self._sample(length, self.batch(length, vocab * part // 4)) for part in (1, 2, 3))

    def _lookups(self) -> Iterator[_Lookup]:
        """Those into a dim of a fixed size, by indices that follow from the batch alone."""
        seen = set()
        for node in self._trace.graph.nodes:
            lookups = op_info(node).lookups
            if not lookups:
                continue
            for dim, index in lookups(node):
                size = shape(first_operand(node))[dim]
                follows = self._flow.is_fixed(index) if index else self._size in symbols(shape(node)[dim])
                kind = size, index or arguments_named(node, "dim", "start", "end", "step")
                if isinstance(size, int) and follows and kind not in seen:
                    seen.add(kind)
                    yield _Lookup(node, dim, size, index)

    def _longest_for(self, lookup: _Lookup, limit: int | None) -> int | None:
        horizon = self._horizon(lookup, limit)
        if not self._overruns(lookup, horizon):
            return limit
        lengths = range(2, horizon)
        first = bisect_left(lengths, True, key=lambda length: self._overruns(lookup, length))
        return lengths[first - 1] if first else limit  # At no length: the made-up batch does not suit the model.

    def _horizon(self, lookup: _Lookup, limit: int | None) -> int:
        """The longest row for which the lookup is worked out."""
        shapes = {shape(node) for node in ancestors([lookup.index] if lookup.index else [])}
        growing = [sizes for sizes in shapes if self._size in symbols(sizes)]
        length = self.length
        while not limit or length < limit:
            sample = self._sample(2 * length, {})
            count = max([2 * length, *(prod(sample.constant(sizes)) for sizes in growing)])
            if count > (_MOST_INDICES if length <= 2 * lookup.size else _FEW_INDICES):
                return length
            length *= 2
        return limit

    def _overruns(self, lookup: _Lookup, length: int) -> bool:
        if lookup.index is None:
            sample = self._sample(length, {})
            start = sample.constant(argument(lookup.node, "start")) or 0
            return bool(max(start, 0) + sample.shape(lookup.node)[lookup.dim] > lookup.size)
        lowest = -lookup.size if lookup.node.target is aten.index.Tensor else 0
        votes = []
        for sample in self._samples(length):
            index = sample.value(lookup.index)
            votes.append(bool(index.numel() and (index.min() < lowest or index.max() >= lookup.size)))
            if lookup.index not in self._flow.from_batch or votes == [votes[0]] * 2:
                return votes[0]
        return sum(votes) > 1

    def _rooms(self) -> Iterator[int]:
        """For each table that is read at another row for each place: how many rows come after those."""
        sample = next(self._samples(self.length))
        for node in self._trace.graph.find_nodes(op="call_function", target=aten.add.Tensor):
            shared = (x for x in node.all_input_nodes if x not in self._flow.from_batch)
            if any(x.op == "get_attr" and shape(x)[-2:-1] == (self.length,) for x in shared):
                yield 0
        for lookup in self._lookups():
            with suppress(Unknown):
                if lookup.index and len(rows := sample.value(lookup.index).unique()) >= max(self.length - 1, 2):
                    yield lookup.size - 1 - int(rows.max())

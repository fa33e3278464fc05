"""Divides attention on a list among the ranks: by heads as far as they go, and then by queries, with equal work."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dscc.runtime.comm.group import Group
from dscc.runtime.ops.context.exchange import Channels, Entries, Exchange, Index, Shares, as_index
from dscc.runtime.ops.tokens.segments import Pairs, Segment, Segments
from dscc.runtime.tensors.counts import on_device

MASKED_QUERIES = 512
"""The most queries for which a mask is made at once."""


def head_ways(heads: int, key_heads: int, ranks: int) -> int:
    """Among how many ranks the heads divide, so that each has whole groups of them or an equal part of one."""
    group = heads // key_heads
    divisors = (ways for ways in range(ranks, 0, -1) if ranks % ways == 0 and heads % ways == 0)
    return next(ways for ways in divisors if heads // ways % group == 0 or group % (heads // ways) == 0)


def head_channels(heads: int, ways: int, ranks: int) -> Channels:
    """Where there are fewer of them than `ways`, neighbouring ranks get the same."""
    return Channels(heads, tuple(rank % ways * heads // ways for rank in range(ranks)), max(heads // ways, 1))


class Piece(NamedTuple):
    """Some neighbouring queries of a segment, with the keys that they may read. Both are runs of its places."""

    segment: Segment
    queries: slice
    keys: slice

    @property
    def sizes(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start


class Call(NamedTuple):
    """One call of sdpa."""

    queries: int
    keys: Index
    pairs: Pairs | None
    """None if it needs no mask."""


@dataclass(frozen=True, eq=False)
class SharedSegments:
    """What stands for a mask under cp."""

    whole: Segments
    shares: Shares
    group: Group
    device: torch.device
    _workloads: dict[int, "Workload"] = field(default_factory=dict)

    def workload(self, ways: int) -> "Workload":
        """This rank's, where the heads are divided in so many `ways`."""
        if ways not in self._workloads:
            self._workloads[ways] = Workload(self, ways)
        return self._workloads[ways]


class Workload:
    """The queries that one rank attends for, and how they and their keys reach it."""

    def __init__(self, mask: SharedSegments, ways: int) -> None:
        self.whole, self._device, group = mask.whole, mask.device, mask.group
        runs, parts = self._equal_work(group.size // ways), [rank // ways for rank in range(group.size)]
        pieces = {part: [*self._pieces(runs.computed(part))] for part in set(parts)}
        keys = {part: np.unique(self._key_entries(own)) for part, own in pieces.items()}
        queries = [np.r_[runs.computed(part)] for part in parts]
        self.queries = Exchange.of(mask.shares, queries, group, self._device)
        self.keys = Exchange.of(mask.shares, [keys[part] for part in parts], group, self._device)
        own = parts[group.rank]
        self._own_pieces, self._own_keys = pieces[own], keys[own]
        self.is_stand_in = not runs.owned(own)
        self.has_all_queries = ways == group.size

    @cached_property
    def has_large_mask(self) -> bool:
        return any(len(x.places) > MASKED_QUERIES and self.whole.needs_mask(x) for x in self.whole.each)

    @cached_property
    def suits_flash(self) -> bool:
        """The flash kernel takes a piece's queries for its last keys, which matters under a band."""
        whole = self.whole

        def is_aligned(piece: Piece) -> bool:
            has_band = whole.is_causal or whole.is_windowed(piece.segment.places)
            return piece.queries.stop == piece.keys.stop or not has_band

        return all(piece.segment.is_regular and is_aligned(piece) for piece in self._own_pieces)

    @cached_property
    def all_keys(self) -> Index:
        """Each piece's keys among those that this rank has fetched, one piece after another."""
        return as_index(self._fetched(self._own_pieces), self._device)

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        """As `Segments.bounds`."""
        queries, keys = zip(*(piece.sizes for piece in self._own_pieces), strict=True)
        starts = [on_device([*accumulate(counts, initial=0)], self._device, torch.int32) for counts in (queries, keys)]
        return starts[0], starts[1], max(queries), max(keys)

    @cached_property
    def calls(self) -> list[Call]:
        return [call for piece in self._own_pieces for call in self._calls(piece)]

    def _calls(self, piece: Piece) -> Iterator[Call]:
        segment, whole, (queries, keys) = piece.segment, self.whole, piece.sizes
        fetched = as_index(self._fetched([piece]), self._device)
        is_plain = segment.is_regular and not whole.is_windowed(segment.places)
        if is_plain and (queries == keys or not whole.is_causal):
            yield Call(queries, fetched, None)
            return
        pairs = whole.pairs([segment._replace(queries=len(segment.places))])
        for start in range(piece.queries.start, piece.queries.stop, MASKED_QUERIES):
            tile = self._piece(segment, start, min(start + MASKED_QUERIES, piece.queries.stop))
            own = _within(fetched, tile.keys.start - piece.keys.start, tile.keys.stop - piece.keys.start)
            yield Call(tile.sizes[0], own, pairs.part(tile.queries, tile.keys))

    def _equal_work(self, parts: int) -> Shares:
        """Runs of the list whose queries read equally many keys. Under a causal mask the first run is the longest."""
        bands = (self._band(x, x.places[-x.queries :]) for x in self.whole.each)
        work = np.concatenate([stops - starts for starts, stops in bands]).cumsum()
        return Shares((0, *np.searchsorted(work, work[-1] * np.arange(1, parts + 1) // parts, side="right").tolist()))

    def _pieces(self, entries: slice) -> Iterator[Piece]:
        first = 0
        for segment in self.whole.each:
            start, stop = max(entries.start - first, 0), min(entries.stop - first, segment.queries)
            if start < stop:
                shared = len(segment.places) - segment.queries
                yield self._piece(segment, shared + start, shared + stop)
            first += segment.queries

    def _piece(self, segment: Segment, start: int, stop: int) -> Piece:
        starts, stops = self._band(segment, segment.places[[start, stop - 1]])
        return Piece(segment, slice(start, stop), slice(int(starts[0]), int(stops[1])))

    def _band(self, segment: Segment, queries: Entries) -> tuple[Entries, Entries]:
        """For the queries at these places, where the segment's keys that they may read start and stop."""
        reach, length = self.whole.reach, self.whole.live.shape[1]
        behind, ahead = (length if x is None or reach.positions is not None else x for x in (reach.behind, reach.ahead))
        places = segment.places
        return np.searchsorted(places, queries - behind), np.searchsorted(places, queries + ahead, side="right")

    def _key_entries(self, pieces: list[Piece]) -> Entries:
        return np.concatenate([self.whole.entries[x.segment.row, x.segment.places[x.keys]] for x in pieces])

    def _fetched(self, pieces: list[Piece]) -> Entries:
        return np.searchsorted(self._own_keys, self._key_entries(pieces))


def _within(index: Index, start: int, stop: int) -> Index:
    return slice(index.start + start, index.start + stop) if isinstance(index, slice) else index[start:stop]

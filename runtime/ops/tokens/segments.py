"""How attention divides a list of tokens: into runs of queries, each with the keys of its row or its document."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dscc.runtime.ops.tokens.prefixes import Row
from dscc.runtime.ops.tokens.reach import Reach
from dscc.runtime.tensors.counts import on_device, queued_copy


class Segment(NamedTuple):
    row: int
    places: NDArray[np.int64]
    """Of the keys."""
    queries: int
    """So many of the last keys are the queries. Those before them are a prefix that another row has computed."""
    is_regular: bool
    """Whether a query's reach follows from the numbers of queries and keys alone."""


class Run(NamedTuple):
    """Neighbouring segments that one call of a kernel can take as a batch."""

    segments: int
    queries: int
    keys: int
    mask: Tensor | None


class Pairs(NamedTuple):
    """What a mask is made of. Each tensor has a row for each segment."""

    query_places: Tensor
    key_places: Tensor
    shown_keys: Tensor
    query_documents: Tensor
    key_documents: Tensor

    def mask(self, behind: int | None, ahead: int | None) -> Tensor:
        """`[segments, 1, queries, keys]`"""
        queries, keys = self.query_places[:, :, None], self.key_places[:, None]
        mask = self.shown_keys[:, None] & (self.query_documents[:, :, None] == self.key_documents[:, None])
        if ahead is not None:
            mask = mask & (keys <= queries + ahead)
        if behind is not None:
            mask = mask & (keys >= queries - behind)
        return mask[:, None]

    def part(self, queries: slice, keys: slice) -> "Pairs":
        runs = queries, keys, keys, queries, keys
        return Pairs(*(x[:, run] for x, run in zip(self, runs, strict=True)))


@dataclass(frozen=True)
class PaddedSegments:
    """`Segments` as tensors, so that one graph of `torch.compile` serves all batches of a kind."""

    behind: int | None
    ahead: int | None
    is_causal: bool
    is_regular: bool
    is_one_batch: bool
    key_entries: Tensor | None
    starts: tuple[Tensor, Tensor]
    queries: Tensor
    keys: Tensor
    """These two have each segment's entries, with the last repeated up to the longest."""
    results: Tensor
    """Where in `queries` each entry is."""
    pairs: Pairs | None
    """None if `is_causal` is mask enough, or nothing is."""

    @property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        return self.starts[0], self.starts[1], self.queries.size(1), self.keys.size(1)


@dataclass(frozen=True, eq=False)
class Segments:
    """Each part is worked out when the first layer asks for it, and is kept for the others."""

    reach: Reach
    live: NDArray[np.bool_]
    entries: NDArray[np.int64]
    order: Sequence[Row]
    device: torch.device | None = None

    @property
    def behind(self) -> int | None:
        return self.reach.behind

    @property
    def ahead(self) -> int | None:
        return self.reach.ahead

    @property
    def is_causal(self) -> bool:
        return self.reach.ahead == 0

    @property
    def is_regular(self) -> bool:
        return all(segment.is_regular for segment in self.each)

    @cached_property
    def is_one_batch(self) -> bool:
        """Whether all segments are equally long and need no mask, as in a batch without padding."""
        return len({len(x.places) for x in self.each}) == 1 and not any(map(self.needs_mask, self.each))

    @cached_property
    def key_entries(self) -> Tensor | None:
        """The entries of all segments' keys. None if they are the list itself."""
        if all(segment.queries == len(segment.places) for segment in self.each):
            return None
        return self._sent(np.concatenate([self.entries[segment.row, segment.places] for segment in self.each]))

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        """As a variable-length kernel takes them: where the segments' queries and keys start, and the most of each."""
        queries, keys = [x.queries for x in self.each], [len(x.places) for x in self.each]
        device = self.device or torch.device("cpu")
        starts = [on_device([*accumulate(counts, initial=0)], device, torch.int32) for counts in (queries, keys)]
        return starts[0], starts[1], max(queries), max(keys)

    @cached_property
    def runs(self) -> list[Run]:
        runs = []
        for (queries, keys, needs_mask), group in groupby(self.each, self._kind):
            segments = list(group)
            mask = self.pairs(segments).mask(self.behind, self.ahead) if needs_mask else None
            runs.append(Run(len(segments), queries, keys, mask))
        return runs

    @cached_property
    def padded(self) -> PaddedSegments:
        segments = self.each
        queries, keys = self._padded_places(segments)
        rows, counts = np.array([[x.row] for x in segments]), np.array([[x.queries] for x in segments])
        needs_mask = any(map(self.needs_mask, segments)) or not (self.is_causal or self.is_one_batch)
        return PaddedSegments(
            *(self.behind, self.ahead, self.is_causal, self.is_regular, self.is_one_batch),
            key_entries=self.key_entries,
            starts=self.bounds[:2],
            queries=self._sent(self.entries[rows, queries]),
            keys=self._sent(self.entries[rows, keys]),
            results=self._sent(np.flatnonzero(np.arange(queries.shape[1]) < counts)),
            pairs=self.pairs(segments) if needs_mask else None,
        )

    @cached_property
    def each(self) -> list[Segment]:
        return [segment for row in self.order for segment in self._segments_of(row) if segment.queries]

    def _segments_of(self, row: Row) -> Iterator[Segment]:
        places, reach = np.flatnonzero(self.live[row.number]), self.reach
        are_all_keys = reach.keys is None or bool(reach.keys[row.number].numpy()[places].all())
        parts, is_regular = [places], are_all_keys and reach.positions is None
        if reach.documents:
            of_queries, of_keys = (x[row.number].double().numpy()[places] for x in reach.documents)
            starts = np.flatnonzero(np.diff(of_keys)) + 1
            if np.array_equal(of_queries, of_keys) and len(np.unique(of_keys)) == len(starts) + 1:
                parts = np.split(places, starts)
            else:
                is_regular = False
        for part in filter(len, parts):
            has_gaps = part[-1] - part[0] >= len(part)
            queries = int((part >= row.shared).sum())
            yield Segment(row.number, part, queries, is_regular and not (has_gaps and self.is_windowed(part)))

    def is_windowed(self, places: NDArray[np.int64]) -> bool:
        """Whether some of them are further apart than a window reaches."""
        windows = (self.reach.behind, self.reach.ahead or None)
        return any(window is not None and window < places[-1] - places[0] for window in windows)

    def _kind(self, segment: Segment) -> tuple[int, int, bool]:
        return segment.queries, len(segment.places), self.needs_mask(segment)

    def needs_mask(self, segment: Segment) -> bool:
        """torch's `is_causal` aligns the queries with the first keys, so it does not suit a shared prefix."""
        return not segment.is_regular or self.is_windowed(segment.places) or segment.queries < len(segment.places)

    def pairs(self, segments: Sequence[Segment]) -> Pairs:
        reach, rows = self.reach, np.array([[segment.row] for segment in segments])
        queries, keys = self._padded_places(segments)
        shown = torch.from_numpy(np.arange(keys.shape[1]) < np.array([[len(x.places)] for x in segments]))
        if reach.keys is not None:
            shown &= reach.keys[rows, keys]
        rows_of_places = torch.arange(self.live.shape[1]).expand(self.live.shape)
        positions = rows_of_places if reach.positions is None else reach.positions
        of_queries, of_keys = reach.documents or (torch.zeros_like(rows_of_places),) * 2
        tensors = positions[rows, queries], positions[rows, keys], shown, of_queries[rows, queries], of_keys[rows, keys]
        return Pairs(*map(self._sent, tensors))

    @staticmethod
    def _padded_places(segments: Sequence[Segment]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Of their queries, and of their keys."""

        def padded(parts: list[NDArray[np.int64]]) -> NDArray[np.int64]:
            longest = max(map(len, parts))
            return np.stack([np.pad(part, (0, longest - len(part)), mode="edge") for part in parts])

        return padded([x.places[-x.queries :] for x in segments]), padded([x.places for x in segments])

    def _sent(self, values: NDArray[np.int64] | Tensor) -> Tensor:
        return queued_copy(torch.as_tensor(values), self.device or torch.device("cpu"))

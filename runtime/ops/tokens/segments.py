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


class _Segment(NamedTuple):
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


@dataclass(frozen=True, eq=False)
class Segments:
    """Each part is worked out when the first layer asks for it, and is kept for the others."""

    reach: Reach
    live: NDArray[np.bool_]
    entries: NDArray[np.int64]
    order: Sequence[Row]
    device: torch.device | None = None

    @property
    def is_regular(self) -> bool:
        return all(segment.is_regular for segment in self._segments)

    @cached_property
    def is_one_batch(self) -> bool:
        """Whether all segments are equally long and need no mask, as in a batch without padding."""
        return len({len(x.places) for x in self._segments}) == 1 and not any(map(self._needs_mask, self._segments))

    @cached_property
    def key_entries(self) -> Tensor | None:
        """The entries of all segments' keys. None if they are the list itself."""
        if all(segment.queries == len(segment.places) for segment in self._segments):
            return None
        return self._sent(np.concatenate([self.entries[segment.row, segment.places] for segment in self._segments]))

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        """As a variable-length kernel takes them: where the segments' queries and keys start, and the most of each."""
        queries, keys = [x.queries for x in self._segments], [len(x.places) for x in self._segments]
        device = self.device or torch.device("cpu")
        starts = [on_device([*accumulate(counts, initial=0)], device, torch.int32) for counts in (queries, keys)]
        return starts[0], starts[1], max(queries), max(keys)

    @cached_property
    def runs(self) -> list[Run]:
        runs = []
        for (queries, keys), alike in groupby(self._segments, lambda x: (x.queries, len(x.places))):
            for needs_mask, segments in groupby(alike, self._needs_mask):
                if needs_mask:
                    runs += [Run(1, queries, keys, self._mask(segment)) for segment in segments]
                else:
                    runs.append(Run(len(list(segments)), queries, keys, None))
        return runs

    @cached_property
    def _segments(self) -> list[_Segment]:
        return [segment for row in self.order for segment in self._segments_of(row) if segment.queries]

    def _segments_of(self, row: Row) -> Iterator[_Segment]:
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
            yield _Segment(row.number, part, queries, is_regular and not (has_gaps and self._is_windowed(part)))

    def _is_windowed(self, places: NDArray[np.int64]) -> bool:
        """Whether some of them are further apart than a window reaches."""
        windows = (self.reach.behind, self.reach.ahead or None)
        return any(window is not None and window < places[-1] - places[0] for window in windows)

    def _needs_mask(self, segment: _Segment) -> bool:
        """torch's `is_causal` aligns the queries with the first keys, so it does not suit a shared prefix."""
        return not segment.is_regular or self._is_windowed(segment.places) or segment.queries < len(segment.places)

    def _mask(self, segment: _Segment) -> Tensor:
        reach, first = self.reach, len(segment.places) - segment.queries

        def of_segment(x: Tensor) -> Tensor:
            return self._sent(x[segment.row, segment.places])

        places = self._sent(segment.places) if reach.positions is None else of_segment(reach.positions)
        queries = places[first:, None]
        mask = torch.ones(segment.queries, len(places), dtype=torch.bool, device=self.device)
        if reach.ahead is not None:
            mask &= places <= queries + reach.ahead
        if reach.behind is not None:
            mask &= places >= queries - reach.behind
        if not segment.is_regular and reach.keys is not None:
            mask &= of_segment(reach.keys)
        if not segment.is_regular and reach.documents:
            mask &= of_segment(reach.documents[0])[first:, None] == of_segment(reach.documents[1])
        return mask

    def _sent(self, values: NDArray[np.int64] | Tensor) -> Tensor:
        return queued_copy(torch.as_tensor(values), self.device or torch.device("cpu"))

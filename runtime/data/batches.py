"""Batches for training and verifying. The order of the rows depends on the seed alone, never on the plan."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dscc.runtime.data.mixture import Joined
from dscc.runtime.data.order import Order, Shuffled
from dscc.runtime.data.packing import Packed
from dscc.runtime.data.rows import Concatenated, Padded, Rows, Synthetic, trained_whole
from dscc.runtime.data.shuffle import shuffled
from dscc.runtime.data.skipping import Skips
from dscc.runtime.spec.errors import DsccError


class Amount(NamedTuple):
    examples: int
    tokens: int
    """Without padding."""


@dataclass(frozen=True)
class Batches:
    """An endless run of rows, which can be entered at any place."""

    rows: Rows | Packed
    seed: int
    held_out: int = 0
    """How many rows are kept out of it. Which they are does not depend on the seed."""
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    """Values that have no rows, and go into every batch."""
    own_order: Order | None = None
    """In the place of a shuffle of all rows."""
    skips: Skips = field(default_factory=Skips)
    """They keep their places, and are passed over."""

    @property
    def order(self) -> Order:
        return self.own_order or Shuffled(self.rows.count)

    @property
    def epoch_rows(self) -> int | None:
        """None for synthetic tokens, which never end, and for a stream whose end has not been seen."""
        return None if isinstance(self.rows, Synthetic) else self.order.epoch_rows(self.held_out)

    def checksums(self, position: int) -> list[int]:
        """Of what the rows before a position have taken from streams, which are tokenised as far as that."""
        return self.order.checksum(position, self.held_out)

    def take(self, position: int, count: int) -> dict[str, Tensor]:
        """`count` rows, from the place `position` on."""
        return self._taken(self._holding(self._indices(position, count)), position, count)

    def amount(self, position: int, count: int) -> Amount | None:
        """What those rows hold, if they are examples of their own lengths."""
        rows = self.rows
        if not isinstance(rows, Padded | Packed):
            return None
        indices = list(self._indices(position, count))
        if isinstance(rows, Packed):
            indices, rows = rows.members(indices), rows.padded
        return Amount(len(indices), sum(map(rows.size, indices)))

    def batch(self, step: int, rows: int) -> dict[str, Tensor]:
        """The global batch of a step, counted from 0."""
        return self.take(step * rows, rows)

    def share(self, position: int, total: int, *, dp_rank: int, dp_size: int, rows: int) -> Iterator[dict[str, Tensor]]:
        """The `micro_batches` of `take(position, total)`, without reading the tokens of other ranks."""
        start, size = self.skips.number(position) + dp_rank * total // dp_size, total // dp_size
        source = self._holding(self._indices(position, total))
        for kept in range(start, start + size, rows):
            yield self._taken(source, self.skips.position(kept), rows)

    def held_out_share(self, *, dp_rank: int, dp_size: int, rows: int) -> Iterator[dict[str, Tensor]]:
        """This data-parallel rank's micro-batches of the rows that are held out. The very last may be short."""
        return self.share_of(self.held_out_indices(), dp_rank=dp_rank, dp_size=dp_size, rows=rows)

    def share_of(self, indices: list[int], *, dp_rank: int, dp_size: int, rows: int) -> Iterator[dict[str, Tensor]]:
        """The same of any rows."""
        source = self._holding(indices)
        for start in range(dp_rank * rows, len(indices), dp_size * rows):
            own = indices[start : start + rows]
            yield self._stacked(source, own, range(start, start + len(own)))

    def held_out_indices(self) -> list[int]:
        return self.order.held(self.held_out)

    def _holding(self, indices: Iterable[int]) -> Rows | Packed:
        """Padding goes by all the rows of a step, never by a micro-batch's, since a loss may depend on it.

        Packed rows are the exception, as no plan has a say in the size of their micro-batches.
        """
        return self.rows.holding(indices) if isinstance(self.rows, Padded) else self.rows

    def _taken(self, source: Rows | Packed, position: int, count: int) -> dict[str, Tensor]:
        visits = (shuffled(place % 2**32, 2**32, self.seed) for place in self.skips.following(position, count))
        return self._stacked(source, self._indices(position, count), visits)

    def _indices(self, position: int, count: int) -> Iterator[int]:
        order, seed = self.order, (self.seed,)
        return (order.trained(place, self.held_out, seed) for place in self.skips.following(position, count))

    def _stacked(self, source: Rows | Packed, indices: Iterable[int], visits: Iterable[int]) -> dict[str, Tensor]:
        if isinstance(source, Concatenated | Joined):  # At once, as a tensor for each row takes longer than its read.
            indices = list(indices)
            tokens = np.empty((len(indices), source.width), np.int64)
            for row, index in zip(tokens, indices, strict=True):
                source.fill(row, index)
            return trained_whole(torch.from_numpy(tokens), source.format)
        first, *others = source.unpacked(indices) if isinstance(source, Packed) else map(source.row, indices, visits)
        return {key: torch.stack([first[key], *(row[key] for row in others)]) for key in first} | dict(self.constants)


def micro_batches(batch: Mapping[str, Any], *, dp_rank: int, dp_size: int, rows: int) -> Iterator[dict[str, Any]]:
    """This data-parallel rank's contiguous share of a global batch, in micro-batches of `rows`."""
    total = _count_rows(batch)
    if rows < 1 or not total or total % (dp_size * rows):
        raise DsccError(f"a batch of {total} rows does not divide into micro-batches of {rows} at dp{dp_size}")
    share = total // dp_size
    starts = range(dp_rank * share, (dp_rank + 1) * share, rows)
    return (_select(batch, slice(start, start + rows), total) for start in starts)


def _count_rows(batch: Mapping[str, Any]) -> int:
    """The length of the first tensor that has one."""
    return next((len(value) for value in batch.values() if isinstance(value, Tensor) and value.ndim), 0)


def _select(batch: Mapping[str, Any], index: slice, rows: int) -> dict[str, Any]:
    """Index the values that have a row for each of `rows`; the others, such as a flag or a scalar, stay whole."""
    return {
        key: value[index] if isinstance(value, Tensor) and value.shape[:1] == (rows,) else value
        for key, value in batch.items()
    }

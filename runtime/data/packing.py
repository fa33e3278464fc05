"""Packed rows, which say only which examples run together. The model gets each example as a row of its own."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dscc.runtime.data.encoding.cache import cached
from dscc.runtime.data.encoding.token_files import PLACE, read_array
from dscc.runtime.data.encoding.tokens import Ids
from dscc.runtime.data.rows import Padded

GRID = 2
"""A row's examples, padded to the longest of them, take at most so many times its length."""


@dataclass(frozen=True)
class Packed:
    """Rows of `length` tokens, each filled with whole examples."""

    padded: Padded
    length: int
    folder: Path
    """Has the examples' indices, row by row, and where each row starts among those."""
    count: int
    identity: str

    @classmethod
    def of(cls, padded: Padded, length: int) -> "Packed":
        key = ["packed", padded.identity, padded.examples.spans.parent.name, padded.format.overlap, length, GRID]
        folder, facts = cached(key, partial(_write, padded, length))
        return cls(padded, length, folder, **facts)

    @classmethod
    def joined(cls, padded: Padded, parts: Sequence["Packed"]) -> "Packed":
        """The rows of the parts in turn. `padded` has their examples in turn."""
        folder, count = cached(["joined", [part.folder.name for part in parts]], partial(_write_joined, parts))
        return cls(padded, max(part.length for part in parts), folder, count, padded.identity)

    def members(self, indices: Iterable[int]) -> list[int]:
        """The examples in these rows."""
        members = []
        for index in indices:
            start, end = read_array(self.folder / "starts", PLACE, index, 2)
            members += read_array(self.folder / "members", PLACE, start, end - start).tolist()
        return members

    def table(self) -> tuple[Ids, Ids]:
        """The examples of all rows, and where each row starts among them. The last start is their end."""
        members = read_array(self.folder / "members", PLACE, 0, self.padded.count)
        return members, read_array(self.folder / "starts", PLACE, 0, self.count + 1)

    def member_counts(self) -> tuple[int, int]:
        """The fewest and the most examples in a row."""
        if self.padded.is_stream:
            return 1, self.length
        counts = np.diff(self.table()[1])
        return int(counts.min()), int(counts.max())

    def unpacked(self, indices: Iterable[int]) -> Iterator[dict[str, Tensor]]:
        """A row for each example in these rows, padded to the longest of them."""
        members = self.members(indices)
        padded = self.padded.holding(members)
        return (padded.row(member, 0) for member in members)


def pack(sizes: Ids, length: int) -> tuple[Ids, Ids]:
    """First-fit decreasing: the indices of `sizes` row by row, and where each row starts, with the end of the last.

    It works on the counts of each size, and makes all rows of the same sizes at once.
    """
    # Data often comes sorted, so equals are shuffled. This generator's stream is the same in every release of NumPy.
    shuffled = np.random.RandomState(0).permutation(len(sizes))
    by_size = shuffled[np.argsort(sizes[shuffled], kind="stable")]
    distinct, counts = np.unique(sizes, return_counts=True)
    left = dict(zip(distinct.tolist(), counts.tolist(), strict=True))
    ends = dict(zip(distinct.tolist(), counts.cumsum().tolist(), strict=True))
    available = list(left)

    members, row_counts = [], [np.zeros(1, np.int64)]
    while available:
        row = _fullest_row(available, left, length)
        repeats = min(left[size] // count for size, count in row.items())
        columns = []
        for size, count in row.items():
            start = ends[size] - left[size]
            columns.append(by_size[start : start + repeats * count].reshape(repeats, count))
            left[size] -= repeats * count
            if not left[size]:
                del available[bisect_right(available, size) - 1]
        members.append(np.hstack(columns).ravel())
        row_counts.append(np.full(repeats, sum(row.values())))
    return np.concatenate(members), np.concatenate(row_counts).cumsum()


def _fullest_row(available: list[int], left: dict[int, int], length: int) -> dict[int, int]:
    """How many examples of each size a row gets, if it always takes the longest that fits."""
    row, room, place = {}, length, len(available)
    slots = GRID * length // available[-1]
    while slots and (place := bisect_right(available, room, hi=place)):
        place -= 1
        size = available[place]
        row[size] = min(left[size], room // size, slots)
        room -= row[size] * size
        slots -= row[size]
    return row


def _write(padded: Padded, length: int, folder: Path) -> dict[str, Any]:
    sizes = padded.sizes()
    members, starts = pack(sizes, length)
    digest = hashlib.sha256(f"{padded.identity} {length}".encode())
    digest.update(sizes.astype(PLACE).tobytes())  # The tokens do not tell where documents end.
    for name, values in (("members", members), ("starts", starts)):
        content = values.astype(PLACE).tobytes()
        (folder / name).write_bytes(content)
        digest.update(content)
    return {"count": len(starts) - 1, "identity": digest.hexdigest()}


def _write_joined(parts: Sequence[Packed], folder: Path) -> int:
    members, starts, first = [], [np.zeros(1, PLACE)], 0
    for part in parts:
        own_members, own_starts = part.table()
        members.append(own_members + first)
        starts.append(own_starts[1:] + first)
        first += part.padded.count
    for name, blocks in (("members", members), ("starts", starts)):
        np.concatenate(blocks).astype(PLACE).tofile(folder / name)
    return sum(part.count for part in parts)

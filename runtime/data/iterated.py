"""The items of a data set that can only be iterated, and may never end, by their index."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dscc.runtime.data.store.stream import UNKNOWN

_READERS = 2
"""One for training and one for the rows that are held out, so that neither has to start again for the other."""
_NONE = object()


class _Reader:
    """One pass, with random generators of its own, so that its items do not depend on what runs between them."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._states = random.Random(0).getstate(), np.random.RandomState(0).get_state(), _torch_state(0)
        with self._own_generators():
            self._items = iter(items)
        self.index, self.item = -1, _NONE

    def reaches(self, index: int) -> bool:
        with self._own_generators():
            while self.index < index and (item := next(self._items, _NONE)) is not _NONE:
                self.index, self.item = self.index + 1, item
        return self.index == index

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        self._swap_generators()
        try:
            yield
        finally:
            self._swap_generators()

    def _swap_generators(self) -> None:
        python, numpy, torchs = self._states
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torchs)


def _torch_state(seed: int) -> torch.Tensor:
    return torch.Generator().manual_seed(seed).get_state()


class Iterated:
    """Picklable. Each process reads on to the items that it needs, and from the start for one that it has passed."""

    def __init__(self, open: Callable[[], Iterable[Any]]) -> None:
        self._open, self._readers = open, list[_Reader]()
        self.total: int | None = None
        """None until its end has been met."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": []}

    def __len__(self) -> int:
        return UNKNOWN

    def __getitem__(self, index: int) -> Any:
        reader = self._reader_at(index)
        if reader.index != index:
            raise IndexError(index)
        return reader.item

    def count_up_to(self, most: int) -> int:
        if self.total is None and most:
            self._reader_at(most - 1)
        return most if self.total is None else min(most, self.total)

    def _reader_at(self, index: int) -> _Reader:
        behind = [reader for reader in self._readers if reader.index <= index]
        reader = max(behind, key=lambda reader: reader.index, default=None)
        if reader is None:
            reader = _Reader(self._open())
            self._readers = [*self._readers[: _READERS - 1], reader]
        if reader.index < index and not reader.reaches(index):
            self.total = reader.index + 1
            self._readers.remove(reader)
        return reader


@dataclass(frozen=True)
class InTurn:
    """An order: that of the items, in every epoch. The first are those that are held out."""

    items: Iterated

    def trained(self, place: int, held_out: int, seed: Sequence[int]) -> int:
        return held_out + place % (self.items.count_up_to(held_out + place + 1) - held_out)

    def held(self, held_out: int) -> list[int]:
        return list(range(held_out))

    def epoch_rows(self, held_out: int) -> int | None:
        return None if self.items.total is None else self.items.total - held_out

    def rows_up_to(self, most: int) -> int:
        return self.items.count_up_to(most)

    def checksum(self, place: int, held_out: int) -> list[int]:
        return []

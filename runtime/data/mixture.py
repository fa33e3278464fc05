"""Several sources as one set of rows, in an order that gives each its share of the tokens."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

import numpy as np
from torch import Tensor

from dscc.runtime.data.encoding.examples import Examples
from dscc.runtime.data.encoding.tokens import Ids
from dscc.runtime.data.order import Order
from dscc.runtime.data.packing import Packed
from dscc.runtime.data.rows import Concatenated, Padded
from dscc.runtime.data.shares import FINEST, Turns, whole_shares
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.token_format import TokenFormat


@dataclass(frozen=True)
class Ingredient:
    """A source of a mixture."""

    name: str
    rows: Concatenated | Padded | Packed
    order: Order
    weight: Fraction


@dataclass(frozen=True)
class Mixture:
    """An order. Each source goes through its own epochs, and gives its share of the rows that are held out."""

    names: tuple[str, ...]
    orders: tuple[Order, ...]
    firsts: tuple[int, ...]
    """The index of each source's first row."""
    turns: Turns

    def trained(self, place: int, held_out: int, seed: Sequence[int]) -> int:
        return self._index(*self.turns.at(place), held_out, seed)

    def held(self, held_out: int) -> list[int]:
        return [self.firsts[n] + index for n, order, own in self._sources(held_out) for index in order.held(own)]

    def epoch_rows(self, held_out: int) -> int | None:
        counts = [order.epoch_rows(own) for _, order, own in self._sources(held_out)]
        return None if None in counts else sum(filter(None, counts))

    def rows_up_to(self, most: int) -> int:
        counts = [order.rows_up_to(own) for _, order, own in self._sources(most)]

        def repeats(rows: int) -> bool:
            return any(own > counts[source] for source, _, own in self._sources(rows))

        return bisect_left(range(most + 1), True, key=repeats) - 1

    def checksum(self, place: int, held_out: int) -> list[int]:
        sources = self._sources(held_out)
        return [x for source, order, own in sources for x in order.checksum(self.turns.before(place, source), own)]

    def used_up_by(self, held_out: int) -> str | None:
        """A source that would have no row left to train on."""
        sources = self._sources(held_out)
        return next((self.names[source] for source, order, own in sources if order.rows_up_to(own + 1) <= own), None)

    def epochs(self, place: int, held_out: int) -> dict[str, float | None]:
        """How many passes the rows before a place have made over each source."""
        counts = {source: order.epoch_rows(own) for source, order, own in self._sources(held_out)}
        return {self.names[n]: count and self.turns.before(place, n) / count for n, count in counts.items()}

    def described(self, held_out: int) -> Iterator[str]:
        """A line for each source."""
        for source, order, own in self._sources(held_out):
            share, count = len(self.turns.places[source]) / len(self.turns.sources), order.epoch_rows(own)
            yield f"{self.names[source]} gives {share:.1%} of the rows" + (f", and has {count:,}" if count else "")

    def upcoming(self, source: int, place: int, count: int, held_out: int, seed: Sequence[int]) -> list[int]:
        """The indices of the next rows of one source."""
        first = self.turns.before(place, source)
        return [self._index(source, own, held_out, seed) for own in range(first, first + count)]

    def _index(self, source: int, place: int, held_out: int, seed: Sequence[int]) -> int:
        own = self.turns.before(held_out, source) if held_out else 0
        return self.firsts[source] + self.orders[source].trained(place, own, (*seed, source))

    def _sources(self, rows: int) -> Iterator[tuple[int, Order, int]]:
        """The number of each source, its order, and its part of so many rows."""
        return ((source, order, self.turns.before(rows, source)) for source, order in enumerate(self.orders))


@dataclass(frozen=True)
class Joined:
    """The rows of several streams of documents, none of which has tokens of two."""

    parts: tuple[Concatenated, ...]
    firsts: tuple[int, ...]
    identity: str

    @property
    def count(self) -> int:
        return self.firsts[-1] + self.parts[-1].count

    @property
    def format(self) -> TokenFormat:
        return self.parts[0].format

    @property
    def width(self) -> int:
        return self.parts[0].width

    def row(self, index: int, visit: int) -> dict[str, Tensor]:
        source = bisect_right(self.firsts, index) - 1
        return self.parts[source].row(index - self.firsts[source], visit)

    def fill(self, tokens: Ids, index: int) -> None:
        source = bisect_right(self.firsts, index) - 1
        self.parts[source].fill(tokens, index - self.firsts[source])


def mixed(ingredients: Sequence[Ingredient]) -> tuple[Joined | Padded | Packed, Mixture]:
    parts = [ingredient.rows for ingredient in ingredients]
    counts = whole_shares([x.weight / tokens_in_a_row(x.rows) for x in ingredients])
    if 0 in counts:
        raise DsccError(
            f"--mix gives {ingredients[counts.index(0)].name} less than one row in {FINEST:,}",
            "give it a larger weight, or leave it out",
        )
    firsts = (0, *accumulate(part.count for part in parts[:-1]))
    order = Mixture(tuple(x.name for x in ingredients), tuple(x.order for x in ingredients), firsts, Turns.of(counts))
    identity = hashlib.sha256(repr([counts, [part.identity for part in parts]]).encode()).hexdigest()
    streams = tuple(part for part in parts if isinstance(part, Concatenated))
    if len(streams) == len(parts):
        return Joined(streams, firsts, identity), order
    padded = [_padded(part) for part in parts]
    rows = Padded(Examples.joined([part.examples for part in padded]), identity, padded[0].format)
    packed = [part for part in parts if isinstance(part, Packed)]
    return Packed.joined(rows, packed) if packed else rows, order


def tokens_in_a_row(rows: Concatenated | Padded | Packed) -> Fraction:
    """On average, without padding."""
    if isinstance(rows, Concatenated):
        return Fraction(rows.width - rows.format.overlap)
    return Fraction(int(np.sum(_padded(rows).sizes())), rows.count)


def _padded(rows: Concatenated | Padded | Packed) -> Padded:
    if isinstance(rows, Concatenated):
        examples = Examples.windows(rows.documents, rows.count, rows.width, rows.format.overlap)
        return Padded(examples, rows.identity, rows.format)
    return rows.padded if isinstance(rows, Packed) else rows

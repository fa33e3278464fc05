"""Which row stands at each place of a run, and which rows are held out. Any place can be asked for, with no table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dscc.runtime.data.shuffle import shuffled


class Order(Protocol):
    """Picklable. `held_out` is how many rows are kept out of training. Which they are does not depend on the seed."""

    def trained(self, place: int, held_out: int, seed: Sequence[int]) -> int:
        """The index of the row at a place."""

    def held(self, held_out: int) -> list[int]:
        """The indices of those rows."""

    def epoch_rows(self, held_out: int) -> int | None:
        """None if that is not known."""

    def rows_up_to(self, most: int) -> int:
        """The largest number of rows, up to `most`, that can be taken without any coming twice."""

    def checksum(self, place: int, held_out: int) -> list[int]:
        """Of each stream, as far as the places before `place` have drawn on it. Its identity is only of its start."""


@dataclass(frozen=True)
class Shuffled:
    """Each epoch has every row once, in an order of its own."""

    count: int

    def trained(self, place: int, held_out: int, seed: Sequence[int]) -> int:
        size = self.count - held_out
        epoch, place = divmod(place, size)
        place = held_out + shuffled(place, size, *seed, epoch)
        return shuffled(place, self.count) if held_out else place

    def held(self, held_out: int) -> list[int]:
        # Data often comes sorted, so its first rows would be no fair sample.
        return [shuffled(place, self.count) for place in range(held_out)]

    def epoch_rows(self, held_out: int) -> int:
        return self.count - held_out

    def rows_up_to(self, most: int) -> int:
        return min(most, self.count)

    def checksum(self, place: int, held_out: int) -> list[int]:
        return []

"""The order of a stream's rows, whose number is not known until it has been read once."""

from collections.abc import Sequence
from dataclasses import dataclass

from dscc.runtime.data.order import Shuffled
from dscc.runtime.data.shuffle import shuffled
from dscc.runtime.data.store.stream import Stream
from dscc.runtime.spec.errors import DsccError

_FIRST_TOKENS, _FIRST_ROWS, _DOUBLINGS, _HELD_OUT_OF = 2**18, 2**12, 8, 10
"""These numbers are part of each stored run's order."""


@dataclass(frozen=True)
class Windowed:
    """The first epoch is shuffled within windows, which double in size up to a limit. Later ones are shuffled whole.

    The rows that are held out are a sample of the stream's start.
    """

    stream: Stream
    name: str
    length: int
    """The tokens in a row, at most."""
    step: int = 1
    overlap: int = 0
    """A row takes `step` of the stream's amount, and the last `overlap` more."""

    def trained(self, place: int, held_out: int, seed: Sequence[int]) -> int:
        start, end = self._window(place)
        count = self._rows(held_out + end) - held_out
        self.stream.expect(self._amount(held_out + self._window(end)[1]))
        if place < count:
            place = start + shuffled(place - start, count - start, *seed, 0, start)
        elif count > 0:
            place = Shuffled(count).trained(place, 0, seed)
        else:
            raise DsccError(f"{self.name} has too few tokens for one row", "give a smaller --seq-len")
        return self._index(held_out + place, held_out)

    def held(self, held_out: int) -> list[int]:
        return [self._index(place, held_out) for place in range(held_out)]

    def epoch_rows(self, held_out: int) -> int | None:
        total = self.stream.total
        return None if total is None else self._rows_in(total) - held_out

    def rows_up_to(self, most: int) -> int:
        return self._rows(most, here=True)

    def checksum(self, place: int, held_out: int) -> list[int]:
        rows = max(held_out + self._window(max(0, place - 1))[1], _HELD_OUT_OF * held_out)
        return [self.stream.checksum(self.stream.reached(self._amount(rows), here=True))]

    def _window(self, place: int) -> tuple[int, int]:
        """Where the one that has a place starts, and where it ends."""
        first = max(1, min(_FIRST_ROWS, _FIRST_TOKENS // self.length))
        size = first << min(_DOUBLINGS, max(0, (place // first).bit_length() - 1))
        start = place // size * size
        return start, start + size

    def _index(self, place: int, held_out: int) -> int:
        sampled = self._rows(_HELD_OUT_OF * held_out)
        return shuffled(place, sampled) if place < sampled else place

    def _rows(self, wanted: int, *, here: bool = False) -> int:
        """Waits for so many, and returns how many of them there are."""
        return self._rows_in(self.stream.reached(self._amount(wanted), here=here))

    def _amount(self, rows: int) -> int:
        return rows * self.step + self.overlap

    def _rows_in(self, amount: int) -> int:
        return max(0, amount - self.overlap) // self.step

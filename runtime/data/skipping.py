"""The spans that `--skip-rows` leaves out of a run's order of rows. Nothing here imports torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from dscc.runtime.spec.errors import DsccError

_SPAN = re.compile(r"\s*([0-9]{1,18})\s*:\s*([0-9]{1,18})\s*")


@dataclass(frozen=True)
class Skips:
    """A row's *position* counts all rows of the order, through the epochs. Its *number* counts those that are kept."""

    spans: tuple[range, ...] = ()
    """Of positions, in rising order. No two touch."""

    @classmethod
    def parse(cls, texts: Iterable[str]) -> Self:
        """Each text is `A:B`, or several of those with commas between them."""
        return cls.of(_parse_span(part) for text in texts for part in text.split(","))

    @classmethod
    def of(cls, spans: Iterable[range]) -> Self:
        merged: list[range] = []
        for span in sorted(filter(None, spans), key=lambda span: span.start):
            if merged and span.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
            else:
                merged.append(span)
        return cls(tuple(merged))

    def spelled(self) -> tuple[str, ...]:
        return tuple(map(show_span, self.spans))

    def number(self, position: int) -> int:
        """How many rows are kept before `position`."""
        return position - sum(len(range(span.start, min(span.stop, position))) for span in self.spans)

    def position(self, number: int) -> int:
        """Where the kept row `number` stands."""
        position = number
        for span in self.spans:
            if span.start <= position:
                position += len(span)
        return position

    def following(self, start: int, count: int) -> Iterable[int]:
        """The positions of the next `count` kept rows, from position `start` on."""
        first = self.number(start)
        numbers = range(first, first + count)
        return map(self.position, numbers) if self.spans else numbers

    def covering(self, start: int, count: int) -> range:
        """From the first of those positions to the last."""
        first = self.number(start)
        return range(self.position(first), self.position(first + count - 1) + 1)


def show_span(span: range) -> str:
    return f"{span.start}:{span.stop}"


def _parse_span(text: str) -> range:
    match = _SPAN.fullmatch(text)
    span = range(int(match[1]), int(match[2])) if match else None
    if not span:
        raise DsccError(
            f"--skip-rows is {text!r:.60}, which is no span of rows",
            "write A:B for the rows from A up to, but without, B; the first row is 0",
        )
    return span

"""The order in which the sources of a mixture take turns, so that each stretch of it is near their shares."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dscc.runtime.data.encoding.tokens import Ids

FINEST = 100_000
"""Shares are exact if whole numbers with no larger sum give them. Others are rounded to so many parts."""
_SEARCHED_PERIOD, _SEARCHED_TURNS = 1000, 20_000
"""These numbers are part of each stored run's order."""


@dataclass(frozen=True, eq=False)
class Turns:
    """One period of an order that repeats."""

    sources: Ids
    places: tuple[Ids, ...]
    """Those of each source."""

    @classmethod
    def of(cls, counts: Sequence[int]) -> "Turns":
        """Source i has `counts[i]` turns in a period.

        From the start, each source is always less than a turn from its share, so in any stretch less than two. Within
        one in any stretch is not always possible. It is for two sources, and for more such an order is searched for.
        """
        sources = np.array(_within_one(counts) or list(_by_deadline(counts)))
        return cls(sources, tuple(np.flatnonzero(sources == source) for source in range(len(counts))))

    def at(self, place: int) -> tuple[int, int]:
        """Whose turn it is, and how many that source has had."""
        source = int(self.sources[place % len(self.sources)])
        return source, self.before(place, source)

    def before(self, place: int, source: int) -> int:
        """The turns that a source has had."""
        periods, rest = divmod(place, len(self.sources))
        return periods * len(self.places[source]) + int(self.places[source].searchsorted(rest))


def whole_shares(weights: Sequence[Fraction]) -> list[int]:
    """The smallest whole numbers in the ratio of the weights. One that is too fine comes to 0."""
    shares = [weight / sum(weights) for weight in weights]
    parts = min(FINEST, math.lcm(*(share.denominator for share in shares)))
    counts = [round(share * parts) for share in shares]
    return [count // math.gcd(*counts) for count in counts]


def _by_deadline(counts: Sequence[int]) -> Iterator[int]:
    """Tijdeman's rule: of the sources that are behind by a margin, the one that would first be too far behind."""
    own, period, margins = np.array(counts), sum(counts), max(2, 2 * len(counts) - 2)
    behind = np.zeros_like(own)  # In turns times the period.
    for _ in range(period):
        behind += own
        deadlines = ((margins - 1) * period - margins * behind) / own
        source = int(np.where(margins * behind >= period, deadlines, np.inf).argmin())
        behind[source] -= period
        yield source


def _within_one(counts: Sequence[int]) -> list[int] | None:
    """A search, depth first, that tries the source that is most behind first."""
    own, period = np.array(counts), sum(counts)
    if len(counts) < 3 or period > _SEARCHED_PERIOD:
        return None
    zeros = np.zeros_like(own)
    # The order so far; how far each source is behind, in turns times the period; the least and the most it has been.
    pending = [(list[int](), zeros, zeros, zeros)]
    for _ in range(_SEARCHED_TURNS):
        if not pending:
            break
        order, behind, least, most = pending.pop()
        if (most - least > period).any():
            continue
        if len(order) == period and not behind.any():
            return order
        due = behind + own
        for source in np.argsort(-due, kind="stable")[:3][::-1].tolist() if len(order) < period else ():
            if due[source] > 0:
                after = due - period * (np.arange(len(own)) == source)
                pending.append(([*order, source], after, np.minimum(least, after), np.maximum(most, after)))
    return None

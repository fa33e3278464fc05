"""The order in which the sources of a mixture take turns, so that each stretch of it is near their shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dscc.runtime.data.encoding.tokens import Ids

FINEST = 100_000
"""Shares are exact if whole numbers with no larger sum give them. Others are rounded to so many parts."""
_TRIES, _WORK = 2**11, 2**22
"""The most orders that are compared, and the most turns times sources in all. Each stored run's order rests on them."""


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
        one in any stretch is possible for two sources. For more it may not be, and the nearest is searched for.
        """
        sources = _evenest(np.array(counts, np.int64))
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


def _evenest(counts: Ids) -> Ids:
    """Of some orders by deadline, the one whose worst stretch is the best. The first is Tijdeman's."""
    period, size = int(counts.sum()), len(counts)
    tries = 1 if size < 3 else max(1, min(_TRIES, _WORK // (period * size)))
    generator = np.random.RandomState(0)  # Its stream is the same in every release of NumPy.
    head_starts = generator.randint(-period // 2, period // 2 + 1, (tries, size), np.int64)
    head_starts -= head_starts.sum(1, keepdims=True) // size
    leeways = generator.randint(period // 2, 3 * period // 4 + 1, (tries, 1), np.int64)
    head_starts[0], leeways[0] = 0, period - math.ceil(period / max(2, 2 * size - 2))
    orders = _by_deadline(counts, head_starts, leeways)
    worst, is_sound = np.zeros(tries, np.int64), np.ones(tries, bool)
    for source, count in enumerate(counts):
        ahead = ((orders == source) * period - count).cumsum(0)
        worst = np.maximum(worst, np.ptp(ahead, axis=0))
        is_sound &= (ahead[-1] == 0) & (abs(ahead).max(0) < period)
    return orders[:, np.flatnonzero(is_sound)[worst[is_sound].argmin()]].copy()


def _by_deadline(counts: Ids, head_starts: Ids, leeways: Ids) -> Ids:
    """An order in each column, for each row of `head_starts` and `leeways`, which are in turns times the period.

    Of the sources that it would not put ahead by more than the leeway, a turn goes to the first to fall so far behind.
    """
    period, tries = int(counts.sum()), np.arange(len(leeways))
    orders = np.empty((period, len(tries)), np.int64)
    slack, most = leeways - head_starts, 2 * leeways - period
    for place in range(period):
        slack -= counts
        orders[place] = sources = np.where(slack <= most, slack / counts, np.inf).argmin(1)
        slack[tries, sources] += period
    return orders

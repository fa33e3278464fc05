"""What the lengths of a data set's examples make of a micro-batch: on average, and at the most."""

import math
from dataclasses import dataclass

import numpy as np

from dscc.runtime.data.encoding.tokens import IGNORED, Ids
from dscc.runtime.data.packing import Packed
from dscc.runtime.data.rows import Padded
from dscc.runtime.ops.tokens.live import WORTHWHILE

_SAMPLED = 1024
"""The examples whose labels are counted."""


@dataclass(frozen=True)
class Extent:
    """The sizes of a micro-batch, as the model gets it."""

    rows: int
    length: int
    tokens: int
    labelled: int
    span: int
    """The tokens in a token's row."""


class Lengths:
    """The lengths in each row of the data, which is one example or a packed row of them."""

    def __init__(self, rows: Padded | Packed, batch: int) -> None:
        """`batch` is the number of rows in a step."""
        padded = rows.padded if isinstance(rows, Packed) else rows
        members, starts = rows.table() if isinstance(rows, Packed) else (slice(None), np.arange(rows.count + 1))
        sizes = padded.sizes()[members]
        self._counts = np.diff(starts)
        self._tokens = np.add.reduceat(sizes, starts[:-1])
        self._longest = np.maximum.reduceat(sizes, starts[:-1])
        self._most_labels = np.add.reduceat(padded.examples.most_labels()[members], starts[:-1])
        self._span = round(np.average(sizes, weights=sizes))
        self._labelled_share = _labelled_share(padded)
        self._batch, self._is_packed = batch, isinstance(rows, Packed)

    @property
    def mean_tokens(self) -> float:
        """In a row."""
        return float(self._tokens.mean())

    def mean(self, rows: int) -> Extent:
        """Of a micro-batch of so many rows. Packed rows are padded by the micro-batch, and others by the step."""
        examples = round(rows * self._counts.mean())
        places = rows * self._mean_places(rows if self._is_packed else self._batch)
        tokens = round(rows * self.mean_tokens)
        labelled = max(1, round(tokens * self._labelled_share))
        return Extent(examples, round(places / examples), tokens, labelled, self._span)

    def largest(self, rows: int) -> Extent:
        """No micro-batch of so many rows has more places, tokens or labels, or a longer example."""
        length = int(self._longest.max())
        other_examples = self._sum_of_largest(self._counts, rows - 1)
        places = int(((self._counts + other_examples) * self._longest).max())
        # A list that would be nearly full is not shortened.
        tokens = min(places, int(self._sum_of_largest(self._tokens, rows) / (1 - WORTHWHILE)))
        labelled = min(tokens, int(self._sum_of_largest(self._most_labels, rows) / (1 - WORTHWHILE)))
        return Extent(math.ceil(places / length), length, tokens, labelled, length)

    def _mean_places(self, together: int) -> float:
        """The places that a row takes on average, if so many random rows are padded to their longest example."""
        lengths = np.arange(self._longest.max() + 1)
        others_fit = (np.bincount(self._longest).cumsum() / len(self._longest)) ** (together - 1)
        by_longest_other = lengths * np.diff(others_fit, prepend=0)
        padded_to = lengths * others_fit + by_longest_other.sum() - by_longest_other.cumsum()
        return float((self._counts * padded_to[self._longest]).mean())

    def _sum_of_largest(self, values: Ids, count: int) -> int:
        """A row comes once in each epoch that a step touches."""
        epochs = math.ceil((self._batch - 1) / len(values)) + 1
        largest = np.sort(values)[::-1][: math.ceil(count / epochs)]
        return int(largest.repeat(epochs)[:count].sum())


def _labelled_share(padded: Padded) -> float:
    """The share of the tokens that have a label, in examples from all parts of the data."""
    indices = range(0, padded.count, math.ceil(padded.count / _SAMPLED))
    first = 1 if padded.format.causal else 0  # Nothing predicts a causal model's first token.
    labels = sum(int((padded.examples.example(index)[1][first:] != IGNORED).sum()) for index in indices)
    return labels / sum(map(padded.size, indices))

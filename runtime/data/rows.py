"""The kinds of rows that a run trains on. Each can be read in any order, and on any rank."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dscc.runtime.data.encoding.classes import Classes
from dscc.runtime.data.encoding.documents import Documents
from dscc.runtime.data.encoding.examples import Examples
from dscc.runtime.data.encoding.tokens import IGNORED, Ids
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.token_format import TokenFormat
from dscc.runtime.tensors.dtypes import dtype_of

LOSS_MASK = "loss_mask"


class Rows(Protocol):
    """Picklable."""

    @property
    def count(self) -> int: ...

    @property
    def identity(self) -> str:
        """Equal for equal data, on any machine."""

    def row(self, index: int, visit: int) -> dict[str, Tensor]:
        """One row of a batch. `visit` seeds whatever the user's own code draws for it."""


def row_width(format: TokenFormat, length: int) -> int:
    """The tokens that a row takes: one more than its length where the data supplies the targets."""
    shortest = 1 if format.shift else 2
    if length < shortest:
        raise DsccError(f"a sequence length of {length} leaves no token to predict", f"use {shortest} or more")
    if format.max_length is not None and length > format.max_length:
        raise DsccError(
            f"a sequence length of {length} is above the model's limit of {format.max_length}",
            f"use --seq-len {format.max_length} or less",
        )
    return length + format.overlap


@dataclass(frozen=True)
class Synthetic:
    """Uniform random tokens, tokens that count up from a random one, or a random token repeated."""

    identity: str
    format: TokenFormat
    width: int
    count: int = 2**48

    def row(self, index: int, visit: int) -> dict[str, Tensor]:
        tokens = np.random.default_rng(index).integers(self.format.vocab, size=self.width)
        if self.identity != "random":
            stride = 1 if self.identity == "arange" else 0
            tokens = (tokens[0] + np.arange(self.width) * stride) % self.format.vocab
        return trained_whole(torch.from_numpy(tokens), self.format)


@dataclass(frozen=True)
class Concatenated:
    """Documents as one stream of tokens, which is cut into rows.

    Where the data supplies the targets, a row's last is the next row's first input, so no token is skipped.
    """

    documents: Documents
    format: TokenFormat
    width: int

    @property
    def count(self) -> int:
        return (self.documents.tokens - self.format.overlap) // (self.width - self.format.overlap)

    @property
    def identity(self) -> str:
        return self.documents.digest

    def row(self, index: int, visit: int) -> dict[str, Tensor]:
        tokens = np.empty(self.width, np.int64)
        self.fill(tokens, index)
        return trained_whole(torch.from_numpy(tokens), self.format)

    def fill(self, tokens: Ids, index: int) -> None:
        """Overwrite `tokens` with those of a row."""
        self.documents.fill(tokens, index * (self.width - self.format.overlap))


@dataclass(frozen=True)
class Padded:
    """An example in each row, padded on the right."""

    examples: Examples
    identity: str
    format: TokenFormat
    lengths: tuple[int, ...] | None = None
    """Those that rows may be padded to, in rising order. None for any."""
    is_stream: bool = False
    """Whether the examples are still to come, so that their sizes cannot be listed."""

    @property
    def count(self) -> int:
        return self.examples.count

    @property
    def length(self) -> int:
        return self.examples.width - self.format.overlap

    def size(self, index: int) -> int:
        """The places that an example takes in its row."""
        return self.examples.size(index) - self.format.overlap

    def sizes(self) -> Ids:
        return self.examples.sizes() - self.format.overlap

    def possible_sizes(self) -> list[int]:
        if self.is_stream:
            return list(range(min(2, self.length), self.length + 1))
        return list(np.unique(self.sizes()).tolist())

    def of_length(self, length: int) -> "Padded":
        """These rows, padded or cut to `length`."""
        width = min(self.examples.width, length + self.format.overlap)
        return replace(self, examples=replace(self.examples, width=width), lengths=(length,))

    def holding(self, indices: Iterable[int]) -> "Padded":
        """These rows, at the first length that holds each of these examples."""
        needed = max(map(self.size, indices))
        return self.of_length(self.lengths[bisect_left(self.lengths, needed)] if self.lengths else needed)

    @property
    def _width(self) -> int:
        """The tokens that `row` pads to."""
        return self.lengths[-1] + self.format.overlap if self.lengths else self.examples.width

    def row(self, index: int, visit: int) -> dict[str, Tensor]:
        format, width = self.format, self._width
        ids, labels = map(torch.from_numpy, self.examples.example(index))
        present = torch.arange(width) < len(ids)
        ids = torch.nn.functional.pad(ids, (0, width - len(ids)))
        labels = torch.nn.functional.pad(labels, (0, width - len(labels)), value=IGNORED)
        if format.shift:
            ids, present, labels = ids[:-1], present[:-1], labels[1:]
        wanted = labels != IGNORED
        row = {format.ids: ids} | {key: (wanted if key == LOSS_MASK else present).long() for key in format.ones}
        if format.labels:
            # A loss that takes a mask may know no label to ignore.
            row[format.labels] = labels.masked_fill(~wanted, 0 if LOSS_MASK in format.ones else format.ignored)
        return _completed(row, format)


@dataclass(frozen=True, kw_only=True)
class Classified(Padded):
    """A text in each row, padded on the right, with one label."""

    classes: Classes

    def row(self, index: int, visit: int) -> dict[str, Tensor]:
        format, width = self.format, self._width
        ids, label = self.examples.example(index)
        present = torch.arange(width) < len(ids)
        padded = torch.nn.functional.pad(torch.from_numpy(ids), (0, width - len(ids)), value=self.classes.padding)
        row = {format.ids: padded, str(format.labels): torch.from_numpy(self.classes.label(label))}
        return _completed(row | dict.fromkeys(format.ones, present), format)


def trained_whole(tokens: Tensor, format: TokenFormat) -> dict[str, Tensor]:
    """A row, or a batch of rows, in which every token is trained."""
    ids, labels = (tokens[..., :-1], tokens[..., 1:]) if format.shift else (tokens, tokens)
    row = {format.ids: ids.contiguous()}
    if format.labels:
        row[format.labels] = labels.clone(memory_format=torch.contiguous_format)
    return _completed(row | {key: torch.ones_like(row[format.ids]) for key in format.ones}, format)


def _completed(row: dict[str, Tensor], format: TokenFormat) -> dict[str, Tensor]:
    """A row, or a batch of rows, with the keys that follow from its length, and in the example's dtypes."""
    *rows, length = row[format.ids].shape
    places = torch.arange(length)
    alike = {key: places + first for key, first in format.positions.items()}
    alike |= {key: torch.zeros_like(places) for key in format.zeros}
    for key, (past, future, dims) in format.triangles.items():
        values = torch.tensor([past, future], dtype=torch.float64)
        alike[key] = values[(places > places[:, None]).long()].view(*(1,) * (dims - 3), length, length)
    row |= {key: x.expand(*rows, *x.shape) for key, x in alike.items()}
    return {key: x.to(dtype_of(format.dtypes.get(key, "int64"))).contiguous() for key, x in row.items()}

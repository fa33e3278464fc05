"""Examples, which are spans of ids and of labels. Their table is on disk, so memory does not grow with their number."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dscc.runtime.data.encoding.cache import cached
from dscc.runtime.data.encoding.documents import Documents
from dscc.runtime.data.encoding.token_files import AT_ONCE, PLACE, read_array, read_blocks
from dscc.runtime.data.encoding.tokens import Ids

SPAN = np.dtype([(name, "<i8") for name in ("ids", "id_count", "labels", "label_count", "first")])
"""Where an example's ids and labels start, how many there are, and the place of the first label that counts."""
Spans = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Examples:
    ids: Documents
    labels: Documents
    spans: Path
    count: int
    cut: int
    """How many of them lose their end."""
    width: int
    """The tokens in the longest."""

    @classmethod
    def pieces(cls, documents: Documents, width: int, overlap: int) -> tuple["Examples", int]:
        """The documents as examples, and how many of them are too short to have a token to predict.

        A document of more than `width` tokens is split into pieces, which share `overlap` tokens with the next.
        """
        digest, short = hashlib.sha256(), 0
        for starts, ends in documents.bounds():
            digest.update(ends.astype(PLACE).data)
            short += int((ends - starts < 2).sum())
        spans = pieces_of(documents.bounds(), width, overlap)
        return cls._written(["pieces", digest.hexdigest(), overlap], documents, documents, spans, width), short

    @classmethod
    def windows(cls, documents: Documents, count: int, width: int, overlap: int) -> "Examples":
        """The first `count` rows that the stream is cut into, whatever documents they cross."""
        spans = pieces_of([(np.array([0]), np.array([count * (width - overlap) + overlap]))], width, overlap)
        return cls._written(["windows", count, overlap], documents, documents, spans, width)

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        def spans() -> Iterator[Spans]:
            ids = labels = 0
            for part in parts:
                for block in part._all_spans():
                    block["ids"] += ids
                    block["labels"] += labels
                    for count in ("id_count", "label_count"):
                        block[count] = block[count].clip(max=part.width)
                    yield block
                ids, labels = ids + part.ids.tokens, labels + part.labels.tokens

        key = ["joined", [[part.spans.parent.name, part.ids.tokens, part.labels.tokens] for part in parts]]
        ids, labels = Documents.joined([x.ids for x in parts]), Documents.joined([x.labels for x in parts])
        return cls._written(key, ids, labels, spans(), max(part.width for part in parts))

    @classmethod
    def _written(cls, key: object, ids: Documents, labels: Documents, spans: Iterable[Spans], width: int) -> "Examples":
        folder, facts = cached([key, width], partial(_write, spans, width))
        return cls(ids, labels, folder / "spans", **facts)

    def fitting(self, width: int | None) -> "Examples":
        """Those that have a label within `width` tokens, or anywhere."""
        width = width or sys.maxsize
        spans = (labelled_within(block, width) for block in self._all_spans())
        return self._written(self.ids.digest, self.ids, self.labels, spans, width)

    def size(self, index: int) -> int:
        """The tokens in one, after any cut."""
        (span,) = read_array(self.spans, SPAN, index, 1)
        return min(int(max(span["id_count"], span["label_count"])), self.width)

    def sizes(self) -> Ids:
        """The tokens in each, after any cut."""
        return np.concatenate([sizes_of(spans) for spans in self._all_spans()]).clip(max=self.width)

    def most_labels(self) -> Ids:
        """The places of each, from its first label on."""
        return np.concatenate([x["label_count"].clip(max=self.width) - x["first"] for x in self._all_spans()])

    def example(self, index: int) -> tuple[Ids, Ids]:
        ids, id_count, labels, label_count, _ = read_array(self.spans, SPAN, index, 1)[0].tolist()
        return self.ids.stream(ids, min(id_count, self.width)), self.labels.stream(labels, min(label_count, self.width))

    def _all_spans(self) -> Iterator[Spans]:
        return read_blocks(self.spans, SPAN, self.count)


def labelled_within(spans: Spans, width: int) -> Spans:
    return spans[(spans["first"] >= 0) & (spans["first"] < width)]


def sizes_of(spans: Spans) -> Ids:
    sizes: Ids = np.maximum(spans["id_count"], spans["label_count"])
    return sizes


def pieces_of(bounds: Iterable[tuple[Ids, Ids]], width: int, overlap: int) -> Iterator[Spans]:
    """A piece has two tokens at least."""
    step = width - overlap
    for starts, ends in bounds:
        counts = (ends - starts - 2).clip(min=-1) // step + 1
        through = counts.cumsum()
        for first in range(0, through[-1], AT_ONCE):
            pieces = np.arange(first, min(first + AT_ONCE, through[-1]))
            owners = np.searchsorted(through, pieces, side="right")
            spans = np.ones(len(pieces), SPAN)
            spans["ids"] = spans["labels"] = starts[owners] + (pieces - through[owners] + counts[owners]) * step
            spans["id_count"] = spans["label_count"] = (ends[owners] - spans["ids"]).clip(max=width)
            yield spans


def _write(blocks: Iterable[Spans], width: int, folder: Path) -> dict[str, int]:
    count = cut = longest = 0
    with (folder / "spans").open("wb") as file:
        for spans in blocks:
            sizes = sizes_of(spans)
            count, cut = count + len(spans), cut + int((sizes > width).sum())
            longest = max(longest, int(sizes.max(initial=0)))
            file.write(spans.tobytes())
    return {"count": count, "cut": cut, "width": min(width, longest)}

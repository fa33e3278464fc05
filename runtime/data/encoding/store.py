"""A data set's tokens on disk, which are read by place, so that memory does not grow with their number."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dscc.runtime.data.encoding.cache import cached
from dscc.runtime.data.encoding.encode import Encoder, Tally
from dscc.runtime.data.encoding.tokens import IGNORED, Ids
from dscc.runtime.data.reading.records import Source
from dscc.runtime.spec.errors import DsccError

_TOKEN, PLACE = np.dtype("<i4"), np.dtype("<i8")
# Where an example's ids and labels start, how many there are, and the place of the first label that counts.
_SPAN = np.dtype([(name, "<i8") for name in ("ids", "id_count", "labels", "label_count", "first")])
_SPANS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Corpus:
    folder: Path
    digest: str
    """Of the tokens, so the same for the same data anywhere."""
    tokens: int
    examples: int
    """0 for documents, which are one stream of tokens."""
    notes: tuple[str, ...]
    """On the rows and columns that are not trained as they stand."""
    plain: bool
    """Whether each row was a text or ids as they stand."""
    templated: bool
    """Whether any row went through a chat template."""

    @classmethod
    def of(cls, source: Source, encoder: Encoder) -> "Corpus":
        folder, facts = cached([source.stamp, encoder.stamp()], partial(_write, source, encoder))
        notes = tuple(note.replace("{}", source.name, 1) for note in facts["notes"])
        return cls(folder, **facts | {"notes": notes})

    def documents(self) -> Iterator[tuple[int, int]]:
        """Where each starts in the stream, and its number of tokens."""
        start, file = 0, self.folder / "ends"
        for first in range(0, file.stat().st_size // PLACE.itemsize, _SPANS_AT_ONCE):
            for end in read_array(file, PLACE, first, _SPANS_AT_ONCE).tolist():
                yield start, end - start
                start = end

    def stream(self, start: int, count: int) -> Ids:
        return read_array(self.folder / "ids", _TOKEN, start, count).astype(np.int64)

    def fitting(self, width: int | None) -> "Examples":
        """The examples that have a label within `width` tokens, or anywhere."""
        width = width or sys.maxsize
        folder, facts = cached([self.digest, width], partial(self._select, width))
        return Examples(self.folder / "ids", self.folder / "labels", folder / "spans", **facts)

    def pieces(self, width: int, overlap: int) -> tuple["Examples", int]:
        """The documents as examples, and how many of them are too short to have a token to predict.

        A document of more than `width` tokens is split into pieces, which share `overlap` tokens with the next.
        """
        folder, facts = cached([self.digest, self._ends_digest(), width, overlap], partial(self._split, width, overlap))
        ids = self.folder / "ids"
        return Examples(ids, ids, folder / "spans", facts["count"], 0, facts["width"]), facts["short"]

    def _ends_digest(self) -> str:
        """The digest of the tokens does not tell where the documents end."""
        with (self.folder / "ends").open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _split(self, width: int, overlap: int, folder: Path) -> dict[str, int]:
        count = short = longest = 0
        with (folder / "spans").open("wb") as file:
            for first, tokens in self.documents():
                end = first + tokens
                short += tokens < 2
                for start in range(first, end - 1, width - overlap):
                    size = min(width, end - start)
                    file.write(np.array((start, size, start, size, 1), _SPAN).tobytes())
                    count, longest = count + 1, max(longest, size)
        return {"count": count, "short": short, "width": longest}

    def _select(self, width: int, folder: Path) -> dict[str, int]:
        count = cut = longest = 0
        with (folder / "spans").open("wb") as file:
            for start in range(0, self.examples, _SPANS_AT_ONCE):
                spans = read_array(self.folder / "spans", _SPAN, start, _SPANS_AT_ONCE)
                spans = spans[(spans["first"] >= 0) & (spans["first"] < width)]
                lengths = np.maximum(spans["id_count"], spans["label_count"])
                count, cut = count + len(spans), cut + int((lengths > width).sum())
                longest = max(longest, int(lengths.max(initial=0)))
                file.write(spans.tobytes())
        return {"count": count, "cut": cut, "width": min(width, longest)}


@dataclass(frozen=True)
class Examples:
    ids: Path
    labels: Path
    spans: Path
    count: int
    cut: int
    """How many of them lose their end."""
    width: int
    """The tokens in the longest."""

    def size(self, index: int) -> int:
        """The tokens in one, after any cut."""
        (span,) = read_array(self.spans, _SPAN, index, 1)
        return min(int(max(span["id_count"], span["label_count"])), self.width)

    def sizes(self) -> Ids:
        """The tokens in each, after any cut."""
        sizes = [np.maximum(spans["id_count"], spans["label_count"]) for spans in self._all_spans()]
        return np.concatenate(sizes).clip(max=self.width)

    def most_labels(self) -> Ids:
        """The places of each, from its first label on."""
        return np.concatenate([x["label_count"].clip(max=self.width) - x["first"] for x in self._all_spans()])

    def _all_spans(self) -> Iterator[np.ndarray[Any, Any]]:
        for start in range(0, self.count, _SPANS_AT_ONCE):
            yield read_array(self.spans, _SPAN, start, _SPANS_AT_ONCE)

    def example(self, index: int) -> tuple[Ids, Ids]:
        (span,) = read_array(self.spans, _SPAN, index, 1)
        ids = read_array(self.ids, _TOKEN, span["ids"], min(span["id_count"], self.width))
        labels = read_array(self.labels, _TOKEN, span["labels"], min(span["label_count"], self.width))
        return ids.astype(np.int64), labels.astype(np.int64)


def read_array(file: Path, dtype: np.dtype[Any], start: int, count: int) -> np.ndarray[Any, Any]:
    # The pages of a memory map would count as the process's own, and a file that vanishes under one is a crash.
    return np.fromfile(file, dtype, int(count), offset=int(start) * dtype.itemsize)


def _write(source: Source, encoder: Encoder, folder: Path) -> dict[str, Any]:
    digests = {name: hashlib.sha256() for name in ("ids", "labels", "spans")}
    ids = labels = examples = 0
    first, tally = None, Tally()
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in digests}
        ends = stack.enter_context((folder / "ends").open("wb"))
        for tokens in encoder.encode(source, tally):
            first = first or tokens
            if (first.labels is None) != (tokens.labels is None):
                raise DsccError(
                    f"{tokens.where} is of another kind than {first.where}: only one of them says what to predict",
                    "give documents alone, or only rows that have messages, labels or masks",
                )
            parts: dict[str, Any] = {"ids": tokens.ids.astype(_TOKEN)}
            if tokens.labels is not None:
                # Nothing comes before a row's first token, so a causal model cannot predict it.
                wanted = np.flatnonzero(tokens.labels[encoder.causal :] != IGNORED) + encoder.causal
                span = (
                    ids,
                    len(tokens.ids),
                    labels,
                    len(tokens.labels),
                    wanted[0] if len(wanted) and len(tokens.ids) else -1,
                )
                parts |= {"labels": tokens.labels.astype(_TOKEN), "spans": np.array(span, _SPAN)}
                labels, examples = labels + len(tokens.labels), examples + 1
            ids += len(tokens.ids)
            if tokens.labels is None and not tokens.goes_on:
                ends.write(np.array(ids, PLACE).tobytes())
            for name, part in parts.items():
                files[name].write(content := part.tobytes())
                digests[name].update(content)
    if not ids:
        fates = (note.replace("{}", "it", 1) for note in tally.notes() if "left out" in note)
        raise DsccError(f"{source.name} is empty", *fates)
    digest = hashlib.sha256(b"".join(part.digest() for part in digests.values())).hexdigest()
    facts = {"digest": digest, "tokens": ids, "examples": examples, "notes": tally.notes()}
    return facts | {"plain": tally.plain, "templated": tally.templated}

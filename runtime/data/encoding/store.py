"""A data set's tokens in the cache."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dscc.runtime.data.encoding.cache import cached
from dscc.runtime.data.encoding.documents import Documents
from dscc.runtime.data.encoding.encode import Encoder, Tally
from dscc.runtime.data.encoding.examples import SPAN, Examples
from dscc.runtime.data.encoding.token_files import PLACE, TOKEN, TokenFile, read_blocks
from dscc.runtime.data.encoding.tokens import IGNORED, Ids
from dscc.runtime.data.reading.records import Source
from dscc.runtime.spec.errors import DsccError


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

    def documents(self) -> Documents:
        ends = partial(_entries, self.folder / "ends")
        return Documents((TokenFile(self.folder / "ids", TOKEN, self.tokens, ends=ends),), self.digest)

    def fitting(self, width: int | None) -> Examples:
        """The examples that have a label within `width` tokens, or anywhere."""
        file = self.folder / "labels"
        labels = Documents((TokenFile(file, TOKEN, file.stat().st_size // TOKEN.itemsize),), self.digest)
        return Examples(self.documents(), labels, self.folder / "spans", self.examples, 0, 0).fitting(width)


def _entries(file: Path) -> Iterator[Ids]:
    return read_blocks(file, PLACE, file.stat().st_size // PLACE.itemsize)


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
            parts: dict[str, Any] = {"ids": tokens.ids.astype(TOKEN)}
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
                parts |= {"labels": tokens.labels.astype(TOKEN), "spans": np.array(span, SPAN)}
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

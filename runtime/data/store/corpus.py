"""All of a source's tokens, in the cache."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dscc.runtime.data.encoding.cache import cached
from dscc.runtime.data.encoding.documents import Documents
from dscc.runtime.data.encoding.encode import Encoder
from dscc.runtime.data.encoding.examples import Examples
from dscc.runtime.data.encoding.token_files import PLACE, TOKEN, TokenFile, read_blocks
from dscc.runtime.data.encoding.tokens import Ids
from dscc.runtime.data.reading.records import Source
from dscc.runtime.data.store.spool import Spool
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.file_digest import sha256_of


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
        folder, facts = cached([source.stamp(), encoder.stamp()], partial(_write, source, encoder))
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
    progress = Spool(folder, source, encoder).fill()
    tally = progress.tally
    if not progress.counts["ids"]:
        fates = (note.replace("{}", "it", 1) for note in tally.notes() if "left out" in note)
        raise DsccError(f"{source.name} is empty", *fates)
    digests = (bytes.fromhex(sha256_of(folder / name)) for name in ("ids", "labels", "spans"))
    return {
        "digest": hashlib.sha256(b"".join(digests)).hexdigest(),
        "tokens": progress.counts["ids"],
        "examples": progress.counts["spans"],
        "notes": tally.notes(),
        "plain": tally.plain,
        "templated": tally.templated,
    }

"""A folder to which a source's tokens are added, a segment at a time. Whatever stops that, it can go on."""

import json
import os
import sys
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dscc.runtime.data.encoding.cache import PROGRESS
from dscc.runtime.data.encoding.encode import Encoder, Tally
from dscc.runtime.data.encoding.examples import SPAN
from dscc.runtime.data.encoding.token_files import PLACE, TOKEN
from dscc.runtime.data.reading.records import Source
from dscc.runtime.data.store.segments import Cursor
from dscc.runtime.data.store.streamed_rows import StreamedRows
from dscc.runtime.data.store.workers import Encoded, Tokenising
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.terminal import say

MARK = np.dtype([("amount", "<i8"), ("checksum", "<i8")])
"""The `Progress` after a segment."""
_FILES = {"ids": TOKEN, "labels": TOKEN, "spans": SPAN, "ends": PLACE, "members": PLACE, "starts": PLACE, "marks": MARK}
_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 2.0, 10.0

private = partial(os.open, mode=0o600)
"""An opener of files that only their owner can read."""


@dataclass(frozen=True)
class Progress:
    """What the files hold for certain."""

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_FILES, 0))
    """The entries in each."""
    checksum: int = 0
    kinds: dict[str, str] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    cursor: Cursor = field(default_factory=Cursor)
    is_complete: bool = False

    @property
    def amount(self) -> int:
        """The packed rows, or else the examples, or else the tokens of the documents."""
        if self.counts["starts"]:
            return self.counts["starts"] - 1
        return self.counts["spans" if "example" in self.kinds else "ids"]


@dataclass(frozen=True)
class Spool:
    """One process at a time may write. Any may read what its `progress` says is there."""

    folder: Path
    source: Source
    encoder: Encoder
    stream: StreamedRows | None = None
    """None if all of the source is tokenised first."""

    def progress(self) -> Progress:
        try:
            stored = json.loads((self.folder / PROGRESS).read_bytes())
        except (OSError, ValueError):
            return Progress()
        tally = Tally(**stored["tally"] | {"fates": Counter(stored["tally"]["fates"])})
        return Progress(**stored | {"tally": tally, "cursor": Cursor(**stored["cursor"])})

    def intact_progress(self) -> Progress:
        """All is lost if the machine has gone down before the files were on its disk."""
        progress = self.progress()
        for name, dtype in _FILES.items():
            file = self.folder / name
            if (file.stat().st_size if file.exists() else 0) < progress.counts[name] * dtype.itemsize:
                (self.folder / PROGRESS).unlink(missing_ok=True)
                return Progress()
        return progress

    def filling(self, *, parallel: bool) -> Iterator[Progress]:
        """Adds a segment for each that is asked for. The last is complete."""
        progress = self.intact_progress()
        for name, dtype in _FILES.items():
            with open(self.folder / name, "ab", opener=private) as file:
                file.truncate(progress.counts[name] * dtype.itemsize)  # A process that was killed may have left more.
        if not progress.is_complete:
            tokenising = Tokenising(self.source, self.encoder, is_stream=self.stream is not None)
            for encoded in tokenising.encoded(progress.cursor, parallel=parallel):
                progress = self._added(progress, encoded)
                del encoded  # Before the next is made.
                yield self._recorded(progress)
        yield self._recorded(replace(progress, is_complete=True))

    def fill(self, amount: int = sys.maxsize) -> Progress:
        """Up to an amount or to the end, on all cores, with a line now and then on how far it is."""
        before, started = self.progress().counts["ids"], time.monotonic()
        due = started + _SECONDS_TO_FIRST_LINE
        if before and self.stream is None:
            say(f"tokenising {self.source.name}: going on after {before:,} tokens", file=sys.stderr)
        for progress in self.filling(parallel=True):
            if progress.amount >= amount:
                break
            if (now := time.monotonic()) >= due:
                due = now + _SECONDS_BETWEEN_LINES
                say(self._line(progress, amount, (progress.counts["ids"] - before) / (now - started)), file=sys.stderr)
        return progress

    def _line(self, progress: Progress, amount: int, rate: float) -> str:
        line = f"tokenising {self.source.name}: {progress.counts['ids']:,} tokens, {rate:,.0f} a second"
        if amount < sys.maxsize:
            return f"{line}, {progress.amount / amount:.0%} of what the run needs first"
        return f"{line}, about {min(0.99, progress.cursor.size / self.source.size):.0%}" if self.source.size else line

    def _added(self, progress: Progress, encoded: Encoded) -> Progress:
        kinds = progress.kinds | {kind: x for kind, x in encoded.kinds.items() if kind not in progress.kinds}
        if len(kinds) > 1:
            first, other = kinds.values()
            raise DsccError(
                f"{other} is of another kind than {first}: only one of them says what to predict",
                "give documents alone, or only rows that have messages, labels or masks",
                "or give each kind with a --data of its own, and their shares with --mix",
            )
        counts, arrays, checksum = dict(progress.counts), dict(encoded.arrays), progress.checksum
        arrays["ends"] += counts["ids"]
        for name in ("ids", "labels"):
            arrays["spans"][name] += counts[name]
        if self.stream:
            arrays |= self.stream.tables(arrays, counts)
        for name, values in arrays.items():
            counts[name] += self._append(name, values)
            checksum = zlib.crc32(values.view(np.uint8).data, checksum)
        progress = Progress(counts, checksum, kinds, progress.tally + encoded.tally, encoded.after)
        counts["marks"] += self._append("marks", np.array([(progress.amount, checksum)], MARK))
        return progress

    def _append(self, name: str, values: np.ndarray[Any, Any]) -> int:
        """Returns how many it has added. Closing the file shows them to other hosts."""
        if len(values):
            with open(self.folder / name, "ab") as file:
                file.write(values.view(np.uint8).data)
        return len(values)

    def _recorded(self, progress: Progress) -> Progress:
        draft = self.folder / f"{PROGRESS}.draft"
        with open(draft, "w", encoding="utf-8", opener=private) as file:
            json.dump(vars(progress) | {"tally": vars(progress.tally), "cursor": asdict(progress.cursor)}, file)
        draft.replace(self.folder / PROGRESS)
        return progress

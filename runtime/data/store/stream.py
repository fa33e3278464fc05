"""A source that is tokenised while a run trains on it. All ranks that share a cache read one spool."""

import fcntl
import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from dscc.runtime.data.encoding.cache import PROGRESS, cached, entry, writing
from dscc.runtime.data.encoding.documents import Documents
from dscc.runtime.data.encoding.encode import Encoder
from dscc.runtime.data.encoding.examples import Examples, sizes_of
from dscc.runtime.data.encoding.token_files import TOKEN, TokenFile, read_blocks
from dscc.runtime.data.reading.records import Source, size_of
from dscc.runtime.data.store.producer import FAULT, POLL_SECONDS, WANTED, Producer, ask_for
from dscc.runtime.data.store.segments import Cursor
from dscc.runtime.data.store.spool import MARK, Progress, Spool, private
from dscc.runtime.data.store.streamed_rows import StreamedRows
from dscc.runtime.data.store.workers import Tokenising
from dscc.runtime.spec.errors import DsccError

UNKNOWN = 2**48
"""Stands for the rows of a stream, and `UNKNOWN * 2**14` for its tokens."""
LARGE_BYTES, _LARGE_UNMEASURED, _LARGE_ROWS = 2**25, 2**24, 2**15
"""A source is large above the first, or if reading it passes the second, or for an iterator the third too."""


def is_large(source: Source) -> bool:
    if source.size is not None:
        return source.size > LARGE_BYTES
    if source.is_code:
        return _goes_on(source)
    return bool(cached(["is large", source.stamp()], lambda _: _goes_on(source))[1])


def _goes_on(source: Source) -> bool:
    size = 0
    for count, record in enumerate(source.records(), 1):
        size += size_of(record)
        if size > _LARGE_UNMEASURED or (source.may_be_endless and count > _LARGE_ROWS):
            return True
    return False


@dataclass(frozen=True)
class Head:
    """What a stream's first segment tells of it."""

    digest: str
    longest_example: int | None
    """None for documents."""
    notes: tuple[str, ...]

    @classmethod
    def of(cls, source: Source, encoder: Encoder) -> "Head":
        first = next(Tokenising(source, encoder, is_stream=True).encoded(Cursor(), parallel=False))
        digest = hashlib.sha256(b"".join(values.tobytes() for values in first.arrays.values())).hexdigest()
        spans = first.arrays["spans"]
        longest = int(sizes_of(spans).max()) if len(spans) else None
        notes = (note.replace("{}", f"the start of {source.name}", 1) for note in first.tally.notes())
        return cls(digest, longest, tuple(notes))


class Stream:
    """Picklable. Amounts are those of a `Progress`."""

    def __init__(self, source: Source, encoder: Encoder, head: Head, rows: StreamedRows) -> None:
        stamp = [source.place, head.digest] if source.is_code else source.stamp()
        has_tables = bool(head.longest_example or rows.pack)  # Else rows of any length can be cut from it.
        folder = entry(["stream", stamp, encoder.stamp(), has_tables and asdict(rows)])
        self._spool, self._head, self._width = Spool(folder, source, encoder, rows), head, rows.width
        self._progress, self._asked = Progress(), 0
        self._producer: Producer | None = None
        with writing():
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                self._use = self._claimed()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_asked": 0, "_producer": None, "_use": None}

    def documents(self) -> Documents:
        """Only what `reached` has shown to be there may be read."""
        return self._tokens("ids")

    def examples(self) -> Examples:
        """The same. Documents that are packed give their pieces."""
        labels = self._tokens("labels" if self._head.longest_example else "ids")
        return Examples(self._tokens("ids"), labels, self.folder / "spans", UNKNOWN, 0, self._width)

    @property
    def folder(self) -> Path:
        return self._spool.folder

    @property
    def total(self) -> int | None:
        """None unless this process has seen the end."""
        return self._progress.amount if self._progress.is_complete else None

    def reached(self, amount: int, *, here: bool = False) -> int:
        """Waits for an amount, and returns it, or the total if that is less.

        With `here`, as before a launch, this process does the work unless another is doing it.
        """
        while self._lacks(amount):
            fault = self.folder / FAULT
            message = fault.read_text(encoding="utf-8") if fault.exists() else None
            status = self._producer and self._producer.process.poll()
            self._progress = self._spool.progress()  # Only now, as a producer may add more just before it stops.
            if not self._lacks(amount):
                break
            if message or status:
                raise DsccError(message or f"the process that tokenises {self._spool.source.name} ended with {status}")
            if not self._advance(amount, here=here):
                time.sleep(POLL_SECONDS)
        return min(amount, self._progress.amount)

    def expect(self, amount: int) -> None:
        """Have an amount tokenised in the background."""
        if amount > self._asked:
            self._asked, self._progress = amount, self._spool.progress()
            if self._lacks(amount) and not (self.folder / FAULT).exists():
                self._advance(amount, here=False)

    def checksum(self, amount: int) -> int:
        """Of the segments up to the one that gives an amount, which has been reached."""
        for marks in read_blocks(self.folder / "marks", MARK, self._progress.counts["marks"]):
            if len(enough := marks[marks["amount"] >= amount]):
                return int(enough["checksum"][0])
        return self._progress.checksum

    def _tokens(self, name: str) -> Documents:
        return Documents((TokenFile(self.folder / name, TOKEN, UNKNOWN * 2**14),), self._head.digest)

    def _lacks(self, amount: int) -> bool:
        return self._progress.amount < amount and not self._progress.is_complete

    def _advance(self, amount: int, *, here: bool) -> bool:
        """Whether the amount is there now. If not, some process is at work on it."""
        with writing(), self._writer() as lock:
            if lock and here:
                self._progress = self._spool.fill(amount)
                return True
            ask_for(self._spool, amount)
            if lock and not (self._producer and self._producer.process.poll()):
                self._producer = Producer(self._spool, lock)
        return False

    @contextmanager
    def _writer(self) -> Iterator[IO[bytes] | None]:
        """The lock on writing, unless it is held. It lasts until all who were given it have closed it."""
        with open(self.folder / "writer", "ab", opener=private) as file:
            yield file if _locks(file) else None

    def _claimed(self) -> IO[bytes]:
        """The lock that says that a run reads the spool. The first to take it clears what earlier runs have left."""
        folder = self._spool.folder
        file = open(folder / "readers", "a+b", opener=private)  # noqa: SIM115
        if _locks(file) and self._spool.source.is_code:  # Nothing tells whether it would give the same rows again.
            with open(folder / "writer", "ab", opener=private) as writer:
                fcntl.flock(writer, fcntl.LOCK_EX)
                for name in (PROGRESS, WANTED):
                    (folder / name).unlink(missing_ok=True)
        fcntl.flock(file, fcntl.LOCK_SH)
        (folder / FAULT).unlink(missing_ok=True)
        self._progress = self._spool.intact_progress()
        return file


def _locks(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

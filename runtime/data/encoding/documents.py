"""Documents as one stream of tokens, which may run through any number of files."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from dscc.runtime.data.encoding.token_files import TOKEN, TokenFile, open_token_file
from dscc.runtime.data.encoding.tokens import Ids

_SAMPLED = 2**23
"""The tokens of a source that are read before launch. These two numbers are part of each stored run's digest."""
_WINDOW = 2**12


@dataclass(frozen=True)
class Documents:
    files: tuple[TokenFile, ...]
    digest: str
    """The same for the same data anywhere."""

    @classmethod
    def in_place(cls, paths: Sequence[Path], bare_dtype: str | None, vocab: int) -> "Documents":
        """Token files. The digest is of their sizes and of a sample, which is checked, as all might take hours."""
        files = tuple(open_token_file(path, bare_dtype, vocab) for path in paths)
        digest = hashlib.sha256()
        for file in files:
            digest.update(b"%d " % file.tokens)
            for start, count in _sample(file.tokens, _SAMPLED // len(files)):
                digest.update(file.read(start, count).astype(TOKEN).data)
        return cls(files, digest.hexdigest())

    @classmethod
    def joined(cls, parts: Sequence["Documents"]) -> "Documents":
        digest = hashlib.sha256(" ".join(part.digest for part in parts).encode()).hexdigest()
        return cls(tuple(file for part in parts for file in part.files), digest)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(file.tokens for file in self.files)]

    @property
    def tokens(self) -> int:
        return self._starts[-1]

    def stream(self, start: int, count: int) -> Ids:
        tokens = np.empty(count, np.int64)
        self.fill(tokens, start)
        return tokens

    def fill(self, tokens: Ids, start: int) -> None:
        """Overwrite `tokens` with the stream from `start` on."""
        starts, done = self._starts, 0
        while done < len(tokens):
            number = bisect_right(starts, start + done) - 1
            count = min(len(tokens) - done, starts[number + 1] - start - done)
            tokens[done : done + count] = self.files[number].read(start + done - starts[number], count)
            done += count

    def bounds(self) -> Iterator[tuple[Ids, Ids]]:
        """Where the documents start in the stream and where they end, some at a time."""
        last = 0
        for file, first in zip(self.files, self._starts, strict=False):
            for ends in file.document_ends() if file.tokens else ():
                yield np.append(last, ends[:-1] + first), ends + first
                last = int(ends[-1]) + first


def _sample(tokens: int, most: int) -> list[tuple[int, int]]:
    """The starts and sizes of windows that cover a small file, and reach from end to end of a large one."""
    if tokens <= max(most, 3 * _WINDOW):
        return [(start, min(2**18, tokens - start)) for start in range(0, tokens, 2**18)]
    windows = min(64, max(3, most // _WINDOW))
    return [((tokens - _WINDOW) * number // (windows - 1), _WINDOW) for number in range(windows)]

"""Files of tokens, read where they lie: NumPy's, Megatron's pair, llm.c's, and the bare arrays of nanoGPT."""

import math
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from dscc.runtime.data.encoding.tokens import Ids
from dscc.runtime.data.reading.formats import NUMPY_MARK, index_beside
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.text_file import open_bytes

TOKEN, PLACE = np.dtype("<i4"), np.dtype("<i8")
"""In the cache."""
AT_ONCE = 2**16
"""How many entries of a table are read together."""

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MARK = b"MMIDIDX\0\0"
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER, _LLMC_HEADER_BYTES = struct.Struct("<3i"), 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_COPY_AGAIN = "it was cut short or is still being written; copy or write it again"


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype[Any]
    tokens: int
    offset: int = 0
    """The bytes before the first token."""
    ends: Callable[[], Iterator[Ids]] | None = None
    """Yields where its documents end, some at a time. None if it does not say."""
    vocab: int | None = None
    """That which each read is checked against. None if all tokens were checked as they were written."""
    is_bare: bool = False
    """Whether `dtype` is the user's word."""

    def read(self, start: int, count: int) -> np.ndarray[Any, Any]:
        tokens = read_array(self.path, self.dtype, start, count, after=self.offset)
        if len(tokens) < count:
            raise DsccError(f"{self.path} has no token at place {start + len(tokens):,} any more", "put the file back")
        if self.vocab and count and (tokens.max() >= self.vocab or (self.dtype.kind == "i" and tokens.min() < 0)):
            place = int(np.argmax((tokens < 0) | (tokens >= self.vocab)))
            raise DsccError(
                f"{self.path} has token {tokens[place]} at place {start + place:,}, "
                f"outside the model's vocabulary of {self.vocab}",
                "the tokenizer that made it does not fit this model",
                f"or it does not hold {self.dtype}, as --token-dtype says" if self.is_bare else None,
            )
        return tokens

    def document_ends(self) -> Iterator[Ids]:
        return self.ends() if self.ends else iter([np.array([self.tokens])])


def read_array(file: Path, dtype: np.dtype[Any], start: int, count: int, *, after: int = 0) -> np.ndarray[Any, Any]:
    """Up to `count` entries of an array that lies `after` some bytes of a file, which does not stay open."""
    # The pages of a memory map would count as the process's own, and a file that vanishes under one is a crash.
    values = np.empty(int(count), dtype)
    room, first, done = values.view(np.uint8).data, after + int(start) * dtype.itemsize, 0
    try:
        descriptor = os.open(file, os.O_RDONLY)
        try:
            while done < len(room) and (size := os.preadv(descriptor, [room[done:]], first + done)):
                done += size
        finally:
            os.close(descriptor)
    except OSError as error:
        raise DsccError(f"cannot read {file}: {error.strerror}") from None
    return values[: done // dtype.itemsize]


def read_blocks(file: Path, dtype: np.dtype[Any], count: int, *, after: int = 0) -> Iterator[np.ndarray[Any, Any]]:
    """All `count` entries of an array, some at a time."""
    for start in range(0, count, AT_ONCE):
        yield read_array(file, dtype, start, min(AT_ONCE, count - start), after=after)


def open_token_file(path: Path, bare_dtype: str | None, vocab: int) -> TokenFile:
    """Reads no more than its header. `bare_dtype` is for a file that has none."""
    with open_bytes(path, "token file") as file:
        start, size = file.peek(_LLMC_HEADER.size)[: _LLMC_HEADER.size], os.fstat(file.fileno()).st_size
        mark, version, count = _LLMC_HEADER.unpack(start.ljust(_LLMC_HEADER.size, b"\0"))
        if start.startswith(NUMPY_MARK):
            found = _numpy(path, file)
        elif index := index_beside(path):
            found = _megatron(path, index, size)
        elif (mark, version) in _LLMC_DTYPES:
            found = TokenFile(path, np.dtype(_LLMC_DTYPES[mark, version]), count, _LLMC_HEADER_BYTES)
        else:
            found = _bare(path, bare_dtype, size, vocab)
    if size != (stated := found.offset + found.tokens * found.dtype.itemsize):
        way_out = _COPY_AGAIN if size < stated else "it may hold several arrays; save each in a file of its own"
        raise DsccError(f"{path} has {size:,} bytes, and its header says {stated:,}", way_out)
    return replace(found, vocab=vocab)


def _numpy(path: Path, file: BinaryIO) -> TokenFile:
    """A vector is one stream of tokens. Each row of a matrix is a document."""
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
    except ValueError as error:
        raise DsccError(f"cannot read the header of {path}: {error}", _COPY_AGAIN) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise DsccError(
            f"{path} holds {dtype} in the shape {list(shape)}",
            "tokens are integers, in one dimension, or in two with a document in each row",
        )
    if by_columns and len(shape) == 2 and min(shape) > 1:
        raise DsccError(f"{path} is stored column by column", "save numpy.ascontiguousarray(tokens)")
    ends = partial(_row_ends, *shape) if len(shape) == 2 else None
    return TokenFile(path, dtype, math.prod(shape), file.tell(), ends)


def _row_ends(rows: int, length: int) -> Iterator[Ids]:
    for start in range(0, rows, AT_ONCE):
        yield (np.arange(start, min(start + AT_ONCE, rows)) + 1) * length


def _bare(path: Path, name: str | None, size: int, vocab: int) -> TokenFile:
    if name is None:
        raise DsccError(
            f"{path} has no header that says how wide its tokens are",
            "add --token-dtype uint16, as for nanoGPT's files, or --token-dtype uint32",
            f"if Megatron wrote it, put its {path.stem}.idx beside it",
        )
    dtype = np.dtype(name).newbyteorder("<")
    if size % dtype.itemsize:
        raise DsccError(
            f"{path} has {size:,} bytes, which is no whole number of {name} tokens",
            "it was cut short, or --token-dtype is wrong",
        )
    _require_no_wider(path, dtype, size, vocab)
    return TokenFile(path, dtype, size // dtype.itemsize, is_bare=True)


def _require_no_wider(path: Path, dtype: np.dtype[Any], size: int, vocab: int) -> None:
    """Read at half their width, tokens give valid ids, of which every second is the upper half of one."""
    start = read_array(path, dtype, 0, 4096)
    if len(start) < 16 or size % (2 * dtype.itemsize):
        return
    most_of_upper_half = (vocab - 1) >> 8 * dtype.itemsize
    lower, upper = start[::2], start[1::2]
    if upper.max() <= most_of_upper_half < lower.max() and lower.min() < lower.max():
        wider = f"uint{16 * dtype.itemsize}"
        raise DsccError(
            f"{path} seems to hold {wider}: read as {dtype}, it starts with {', '.join(map(str, start[:8]))}",
            "give --token-dtype uint32" if wider == "uint32" else None,
            "a file that numpy.save has written says what it holds",
        )


@dataclass(frozen=True)
class _MegatronIndex:
    """After its header come each sequence's length, then its offset in the `.bin`, then each document's first one."""

    path: Path
    sequences: int
    boundaries: int
    """One more than the documents."""
    token_bytes: int

    @property
    def size(self) -> int:
        return self._boundaries_at + 8 * self.boundaries

    @property
    def _offsets_at(self) -> int:
        return _MEGATRON_HEADER.size + 4 * self.sequences

    @property
    def _boundaries_at(self) -> int:
        return self._offsets_at + 8 * self.sequences

    def sequence_ends(self, first: int, count: int) -> Ids:
        """In bytes."""
        lengths = read_array(self.path, TOKEN, first, count, after=_MEGATRON_HEADER.size).astype(np.int64)
        offsets = read_array(self.path, PLACE, first, count, after=self._offsets_at)
        ends: Ids = offsets + lengths * self.token_bytes
        if (lengths < 0).any() or (ends[:-1] != offsets[1:]).any() or (first == 0 and offsets[:1].any()):
            raise self._damaged("its sequences do not follow one another")
        return ends

    def document_ends(self) -> Iterator[Ids]:
        """A document may have several sequences, such as its sentences."""
        done = 0
        for block in read_blocks(self.path, PLACE, self.boundaries, after=self._boundaries_at):
            if (np.diff(block, prepend=done) < 0).any() or block[-1] > self.sequences:
                raise self._damaged("its documents are out of order")
            if block[-1] > done:
                ends = self.sequence_ends(done, block[-1] - done)
                yield ends[np.unique(block[block > done]) - done - 1] // self.token_bytes
            done = int(block[-1])
        if done < self.sequences:
            yield self.sequence_ends(self.sequences - 1, 1) // self.token_bytes

    def _damaged(self, fault: str) -> DsccError:
        return DsccError(f"{self.path} is damaged: {fault}", "copy or write it again")


def _megatron(path: Path, index_path: Path, size: int) -> TokenFile:
    with open_bytes(index_path, "index") as file:
        header, index_size = file.read(_MEGATRON_HEADER.size), os.fstat(file.fileno()).st_size
    mark, version, code, sequences, boundaries = _MEGATRON_HEADER.unpack(header.ljust(_MEGATRON_HEADER.size, b"\0"))
    if (mark, version) != (_MEGATRON_MARK, 1):
        raise DsccError(
            f"{index_path} is no index in Megatron's mmap format, version 1",
            f"to read {path.name} as bare tokens, move the index away and add --token-dtype",
        )
    index = _MegatronIndex(index_path, sequences, boundaries, np.dtype(_MEGATRON_DTYPES.get(code, "u1")).itemsize)
    if index_size < index.size:
        raise DsccError(f"{index_path} has {index_size:,} bytes, and its header says {index.size:,}", _COPY_AGAIN)
    if code not in _MEGATRON_DTYPES:
        raise DsccError(f"{index_path} has the dtype code {code}, which is that of no integers")
    last = min(sequences, 16)
    stated = int(index.sequence_ends(sequences - last, last).max(initial=0))
    if stated != size:
        raise DsccError(
            f"{path} has {size:,} bytes, and {index_path.name} describes {stated:,}",
            "one of them was cut short, or they are not of one pair",
        )
    return TokenFile(path, np.dtype(_MEGATRON_DTYPES[code]), size // index.token_bytes, ends=index.document_ends)

"""Reads a text file, which may be compressed: UTF-8, or UTF-16 or UTF-32 with a byte order mark."""

import bz2
import gzip
import io
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from dscc.runtime.spec.errors import DsccError

_PIECE = 2**16
_ENCODINGS = {"utf-8": "UTF-8", "utf-8-sig": "UTF-8", "utf-16": "UTF-16", "utf-32": "UTF-32"}
"""The codecs that a file's first bytes leave no doubt about, with their names in errors."""


def _open_zstd(path: Path) -> BinaryIO:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(path.open("rb"), "zstd"))


UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


@contextmanager
def open_bytes(path: str | os.PathLike[str], kind: str) -> Iterator[io.BufferedReader]:
    """The file, unpacked if its suffix says so. Any fault in reading it is a refusal, which names it by `kind`."""
    name = _name(path, kind)
    file = Path(path).expanduser()
    unpack = UNPACKERS.get(file.suffix.lower())
    try:
        with unpack(file) if unpack else file.open("rb") as raw:
            yield raw
    except FileNotFoundError:
        raise DsccError(f"{name} does not exist") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DsccError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def read_text(path: str | os.PathLike[str], kind: str, *, max_bytes: int | None = None) -> str:
    """The text of a file, with no byte order mark and with `\\n` for line ends. `kind` names the file in errors."""
    lines = []
    size = 0
    for line in read_lines(path, kind):
        size += len(line.encode())
        if max_bytes is not None and size > max_bytes:
            raise DsccError(f"{_name(path, kind)} is larger than the limit of {max_bytes:,} bytes")
        lines.append(line)
    text = "".join(lines)
    if not text.strip():
        raise DsccError(f"{_name(path, kind)} is empty")
    return text


def read_pieces(path: str | os.PathLike[str], kind: str, *, size: int = _PIECE) -> Iterator[str]:
    """The same text in pieces of `size` characters. The last may be shorter."""
    pending = ""
    for line in read_lines(path, kind, size=size):
        pending += line
        if len(pending) >= size:
            yield pending[:size]
            pending = pending[size:]
    if pending:
        yield pending


def read_lines(path: str | os.PathLike[str], kind: str, *, size: int = _PIECE) -> Iterator[str]:
    """The same text line by line. A line of more than `size` characters comes in parts."""
    name = _name(path, kind)
    with open_bytes(path, kind) as raw:
        codec = json.detect_encoding(raw.peek(4))
        if codec not in _ENCODINGS:
            raise _not_text(name, "utf-8", f"it holds NUL bytes, as binary data and {codec.upper()} without a mark do")
        text = io.TextIOWrapper(raw, codec)
        number = 1
        try:
            while line := text.readline(size):
                if "\0" in line:
                    raise _not_text(name, codec, f"it holds NUL bytes on line {number}")
                yield line
                number += line.endswith("\n")
        except UnicodeDecodeError as error:
            number += _line_ends_before(error)
            raise _not_text(name, codec, f"byte {error.object[error.start]:#04x} on line {number}") from None


def _line_ends_before(error: UnicodeDecodeError) -> int:
    """How many lines end between the start of the block that could not be decoded and its bad byte."""
    valid = io.BytesIO(error.object[: error.start])
    return io.TextIOWrapper(valid, error.encoding).read().count("\n")


def _name(path: str | os.PathLike[str], kind: str) -> str:
    return f"the {kind} {os.fspath(path)}"


def _not_text(name: str, codec: str, fault: str) -> DsccError:
    way_out = "save it as UTF-8, or as UTF-16 with a byte order mark"
    return DsccError(f"{name} is not {_ENCODINGS[codec]} text: {fault}", way_out)

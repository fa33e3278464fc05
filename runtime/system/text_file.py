"""Read a text file as editors save it."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from dscc.runtime.spec.errors import DsccError

# UTF-32 comes first, as its little-endian mark begins with UTF-16's.
_MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_PIECE = 2**16
_UNDECODED = "dscc.undecoded"
_NO_TEXT = re.compile("[\0\udc00-\udcff]")


def _stand_in(error: UnicodeError) -> tuple[str, int]:
    """A bad byte becomes a lone surrogate, so that its line is known. surrogateescape skips bytes below 128."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error(_UNDECODED, _stand_in)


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
    name, file = f"the {kind} {os.fspath(path)}", Path(path).expanduser()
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
    name, pieces, size = f"the {kind} {os.fspath(path)}", list[str](), 0
    for piece in read_pieces(path, kind):
        size += len(piece.encode())
        if max_bytes is not None and size > max_bytes:
            raise DsccError(f"{name} is larger than the limit of {max_bytes:,} bytes")
        pieces.append(piece)
    if all(piece.isspace() for piece in pieces):
        raise DsccError(f"{name} is empty")
    return "".join(pieces)


def read_pieces(path: str | os.PathLike[str], kind: str, *, size: int = _PIECE, lines: bool = False) -> Iterator[str]:
    """The same text in pieces of up to `size` characters. With `lines`, a piece also ends where a line does."""
    name, line = f"the {kind} {os.fspath(path)}", 1
    with open_bytes(path, kind) as raw:
        start = raw.peek(4)
        encoding = next((encoding for encoding, marks in _MARKS.items() if start.startswith(marks)), "UTF-8")
        text = io.TextIOWrapper(raw, "utf-8-sig" if encoding == "UTF-8" else encoding, _UNDECODED)
        while piece := text.readline(size) if lines else text.read(size):
            if bad := _NO_TEXT.search(piece):
                raise _not_text(name, encoding, bad[0], line + piece.count("\n", 0, bad.start()))
            line += piece.count("\n")
            yield piece


def _not_text(name: str, encoding: str, character: str, line: int) -> DsccError:
    # UTF-16 without its mark, and much binary data, is valid UTF-8.
    fault = "it holds NUL bytes" if character == "\0" else f"byte {ord(character) & 0xFF:#04x} on line {line}"
    return DsccError(f"{name} is not {encoding} text: {fault}", "save it as UTF-8, or as UTF-16 with a byte order mark")

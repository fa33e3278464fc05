"""Text files: which encodings load, and what the refusal of the others says."""

import gzip
import tracemalloc

import pytest

from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.text_file import read_lines, read_pieces, read_text

pytestmark = pytest.mark.quick

TEXT = "café 中文 😀\nsecond line\n"
MARK = "\ufeff"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.txt"


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_with_a_byte_order_mark_loads(file, codec, line_end):
    file.write_bytes((MARK + TEXT).replace("\n", line_end).encode(codec))
    assert read_text(file, "file") == TEXT


@pytest.mark.parametrize("text", ["a", "é", "+/v8 begins like UTF-7", "Ã© looks like a wrong decoding", "ÿþ", TEXT])
def test_utf_8_is_never_taken_for_another_encoding(file, text):
    file.write_bytes(text.encode())
    assert read_text(file, "file") == text


@pytest.mark.parametrize("size", [1, 5, 10, 1000])
def test_pieces_have_the_size_that_is_asked_for(file, size):
    file.write_bytes(TEXT.encode())
    assert list(read_pieces(file, "file", size=size)) == [TEXT[at : at + size] for at in range(0, len(TEXT), size)]


def test_a_long_line_comes_in_parts(file):
    file.write_bytes(b"abcdef\ng")
    assert list(read_lines(file, "file", size=4)) == ["abcd", "ef\n", "g"]


REFUSED = {
    "latin-1": (b"a\r\nb\rcaf\xe9 b", "not UTF-8 text: byte 0xe9 on line 3"),
    "a late fault": (b"a line\n" * 50_000 + b"caf\xe9 b", "not UTF-8 text: byte 0xe9 on line 50001"),
    "after a mark": (MARK.encode() + b"a\n\xff", "not UTF-8 text: byte 0xff on line 2"),
    "a cut character": (b"a\n" + "中".encode()[:2], "not UTF-8 text: byte 0xe4 on line 2"),
    "cut UTF-16": ((MARK + "a\nb").encode("utf-16-be")[:-1], "not UTF-16 text: byte 0x00 on line 2"),
    "half a pair": ((MARK + "a\n" * 9000).encode("utf-16-le") + b"\x01\xd8a\0", "UTF-16 text: byte 0x01 on line 9001"),
    "bad UTF-32": ("a\n".encode("utf-32") + b"\xff" * 4, "not UTF-32 text: byte 0xff on line 2"),
    "no mark": ("café".encode("utf-16-be"), "NUL bytes, as binary data and UTF-16-BE without a mark do"),
    "a hole": (b"some text\n" + bytes(8), "not UTF-8 text: it holds NUL bytes on line 2"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_what_is_no_text_is_refused_with_the_cause(file, content, message):
    file.write_bytes(content)
    with pytest.raises(DsccError, match=f"{message}\n  save it as UTF-8"):
        read_text(file, "file")


def test_a_large_file_without_line_ends_streams(tmp_path):
    file, length = tmp_path / "a.txt.gz", 2**24
    file.write_bytes(gzip.compress(b"a" * length, compresslevel=1))
    tracemalloc.start()
    try:
        read = sum(map(len, read_pieces(file, "file")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert read == length
    assert peak < length / 8

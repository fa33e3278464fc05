"""The size of a row in a file. A row is parsed at once, so this bounds the memory that reading takes."""

from collections.abc import Iterator
from pathlib import Path

from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.text_file import read_lines

ROW_LIMIT = 2**24
"""In characters of a text file, or bytes of Parquet and Arrow."""
NO_LIMIT = 2**31 - 2
"""What the csv module can still be given, on every platform."""


def too_large(where: str, limit: int, unit: str = "characters") -> DsccError:
    return DsccError(
        f"{where} is larger than the limit of {limit:,} {unit} for one row",
        "divide it into several rows; a text may also be a .txt file, which can have any size",
    )


def lines_within(path: Path, limit: int) -> Iterator[str]:
    """The lines of a data file. One that is longer than `limit` is refused before the rest of it is read."""
    for number, line in enumerate(read_lines(path, "data file", size=limit + 1), 1):
        if len(line) > limit and not line.endswith("\n"):
            raise too_large(f"line {number} of {path}", limit)
        yield line

"""What kind of data a file holds. Its content counts before its name, and any of its suffixes before none."""

from enum import Enum
from itertools import islice
from pathlib import Path

from dscc.runtime.data.reading.json_or_text import is_json
from dscc.runtime.data.reading.spreadsheets import is_table
from dscc.runtime.data.reading.tables import ARROW_MARK, PARQUET_MARK
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.text_file import UNPACKERS, open_bytes, read_pieces


class Format(Enum):
    """The values are the names of the builders in `datasets`."""

    PROSE = "text"
    JSON = "json"
    SPREADSHEET = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"


_SUFFIXES = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), Format.PROSE),
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".jl", ".jsonlines", ".ldjson"), Format.JSON),
    **dict.fromkeys((".csv", ".tsv", ".psv", ".tab"), Format.SPREADSHEET),
    **dict.fromkeys((".parquet", ".pq", ".geoparquet", ".gpq"), Format.PARQUET),
    **dict.fromkeys((".arrow", ".feather"), Format.ARROW),
}
_NOT_READ = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "save its sheet as CSV"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z"), "unpack it, and give the folder"),
    **dict.fromkeys(
        (".yaml", ".yml", ".xml"),
        'save its rows as JSON Lines; to train on it as it is, make it the "text" of a row',
    ),
}


def _suffixes(path: Path) -> list[str]:
    """Those that name a format, from the last to the first."""
    suffixes = (suffix.lower() for suffix in reversed(path.suffixes))
    return [suffix for suffix in suffixes if suffix in _SUFFIXES or suffix in _NOT_READ]


def is_named_as_data(path: Path) -> bool:
    return bool(_suffixes(path))


def is_named_as_readable(path: Path) -> bool:
    """Whether its suffix, but for a packer's or a shard's number, is that of a format that is read, or it has none."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    suffixes = [suffix for suffix in suffixes if suffix not in UNPACKERS and not suffix[1:].isdigit()]
    return not suffixes or suffixes[-1] in _SUFFIXES


def stem_of(path: Path) -> str:
    """The file's name without the suffixes of formats and packers."""
    first, *rest = path.name.split(".")
    known = {*_SUFFIXES, *_NOT_READ, *UNPACKERS}
    return ".".join([first, *(part for part in rest if f".{part.lower()}" not in known)])


def start_of(path: Path) -> tuple[str, bool]:
    """The first piece of a text file that is not blank, with what is before it, and whether that is all of it."""
    pieces, start = read_pieces(path, "data file"), ""
    for piece in pieces:
        start += piece
        if not piece.isspace():
            break
    return start, not list(islice(pieces, 1))


def format_of(path: Path) -> Format | None:
    """The file's format, or None if it is empty or blank."""
    with open_bytes(path, "data file") as file:
        first_bytes = file.read(len(ARROW_MARK))
    if not first_bytes:
        return None
    suffix = next((suffix for suffix in _suffixes(path) if _SUFFIXES.get(suffix) is not Format.PROSE), "")
    named = _SUFFIXES.get(suffix)
    if first_bytes.startswith(PARQUET_MARK) and not first_bytes.isalnum():
        return Format.PARQUET
    if named in (Format.PARQUET, Format.ARROW):
        return named
    refusal = DsccError(f"{path} holds records, and dscc does not read {suffix} files", _NOT_READ.get(suffix))
    if suffix in _NOT_READ and suffix not in (".yaml", ".yml", ".xml"):
        raise refusal
    start, is_complete = start_of(path)
    if not start.strip():
        return None
    if named:
        return named
    if is_json(start):
        return Format.JSON
    if suffix in _NOT_READ:
        raise refusal
    return Format.SPREADSHEET if is_table(start, is_complete=is_complete) else Format.PROSE

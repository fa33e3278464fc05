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
    """But for the last, the values are the names of the builders in `datasets`."""

    PROSE = "text"
    JSON = "json"
    SPREADSHEET = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"
    TOKENS = "tokens"


NUMPY_MARK = b"\x93NUMPY"
_TOKEN_SUFFIXES = (".npy", ".bin", ".idx")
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


def is_named_as_tokens(path: Path) -> bool:
    return path.suffix.lower() in _TOKEN_SUFFIXES


def index_beside(tokens: Path) -> Path | None:
    """The `.idx` that makes a `.bin` one of Megatron's pair."""
    return _of_prefix(tokens.with_suffix(""), ".idx") if tokens.suffix.lower() == ".bin" else None


def tokens_of_prefix(prefix: Path) -> Path | None:
    """The `.bin` of the pair that Megatron would take `prefix` for."""
    return _of_prefix(prefix, ".bin") if _of_prefix(prefix, ".idx") else None


def tokens_in(path: Path) -> Path:
    """The file itself, or for an `.idx` its `.bin`."""
    if path.suffix.lower() != ".idx":
        return path
    if tokens := tokens_of_prefix(path.with_suffix("")):
        return tokens
    raise DsccError(f"{path} is an index, and its tokens, {path.stem}.bin, are not beside it")


def _of_prefix(prefix: Path, suffix: str) -> Path | None:
    files = (Path(f"{prefix}{each}") for each in (suffix, suffix.upper()))
    return next((file for file in files if file.is_file()), None)


def is_named_as_readable(path: Path) -> bool:
    """Whether its suffix, but for a packer's or a shard's number, is that of a format that is read, or it has none."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    suffixes = [suffix for suffix in suffixes if suffix not in UNPACKERS and not suffix[1:].isdigit()]
    return not suffixes or suffixes[-1] in _SUFFIXES


def stem_of(path: Path) -> str:
    """The file's name without the suffixes of formats and packers."""
    first, *rest = path.name.split(".")
    known = {*_SUFFIXES, *_NOT_READ, *_TOKEN_SUFFIXES, *UNPACKERS}
    return ".".join([first, *(part for part in rest if f".{part.lower()}" not in known)])


def start_of(path: Path) -> tuple[str, bool]:
    """The first piece of a text file that is not blank, with what is before it, and whether that is all of it."""
    pieces, start = read_pieces(path, "data file"), ""
    for piece in pieces:
        start += piece
        if not piece.isspace():
            break
    return start, not list(islice(pieces, 1))


def format_of(path: Path, *, may_be_text: bool = False) -> Format | None:
    """The file's format, or None if it is empty or blank.

    With `may_be_text`, a file that is named as tokens and holds text is text, as it was to an earlier release.
    """
    with open_bytes(path, "data file") as file:
        first_bytes = file.read(len(ARROW_MARK))
    if not first_bytes:
        return None
    inner = path.with_suffix("") if path.suffix.lower() in UNPACKERS else path
    if first_bytes == NUMPY_MARK or (is_named_as_tokens(inner) and not (may_be_text and _is_text(path))):
        if inner != path:
            raise DsccError(f"{path} is compressed, and token files are read where they lie", "unpack it")
        return Format.TOKENS
    if path.suffix.lower() == ".npz":
        raise DsccError(f"{path} is an archive of arrays", "save the tokens with numpy.save, as a .npy")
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


def _is_text(path: Path) -> bool:
    try:
        start, is_complete = start_of(path)
    except DsccError:
        return False
    return not is_complete or " " in start  # A few tokens may be valid UTF-8 by chance.

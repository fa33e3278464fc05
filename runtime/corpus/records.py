"""Finds a data set, and reads it a record at a time: files of text, JSON Lines and Parquet, folders and hub names."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dscc.runtime.corpus.hub_sets import builder_of, hub_name, pinned, reading
from dscc.runtime.corpus.looks import is_json, is_table
from dscc.runtime.errors import DsccError, nearest
from dscc.runtime.text_file import read_pieces

SYNTHETIC = ("random", "arange", "repeat")
_JSON = (".jsonl", ".ndjson", ".json", ".jl", ".jsonlines", ".ldjson")
_TABLES = (".parquet", ".arrow")
_SPREADSHEETS = (".csv", ".tsv", ".psv", ".tab", ".xlsx", ".xls", ".ods")
_OTHER_ROWS = (".yaml", ".yml", ".xml")
_KNOWN = (*_JSON, *_TABLES, *_SPREADSHEETS, *_OTHER_ROWS)
_AS_ROWS = 'save its rows as JSON Lines; to train on it as it is, make it the "text" of a row'
_SPELLING = re.compile(r"(?P<name>.*?)(:(?P<config>[\w.-]+))?(@(?P<split>\w+))?", re.DOTALL)
_LAST_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)


@dataclass(frozen=True)
class Row:
    where: str
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Passage:
    """A piece of a text file, which as a whole is one document."""

    where: str
    text: str
    first: bool
    last: bool


Record = Row | Passage


@dataclass(frozen=True)
class Source:
    name: str
    stamp: object
    """JSON data that changes when the records do."""
    records: Callable[[], Iterator[Record]]


def find(spelling: str) -> Source:
    """A file, or a folder or `NAME[@REVISION]` on the hub with an optional `:CONFIG` and `@SPLIT`."""
    whole = Path(spelling).expanduser()
    if whole.is_file():
        return Source(f"the data file {spelling}", _stamp([whole]), partial(_file, whole))
    parts = _SPELLING.fullmatch(spelling)
    assert parts
    name, config, split = (spelling, None, None) if whole.is_dir() else parts.group("name", "config", "split")
    path = Path(name).expanduser()
    if name and path.is_dir():
        files = (file for file in path.rglob("*") if file.is_file())
        records = partial(_data_set, str(path.resolve()), None, config, split)
        return Source(f"the data folder {spelling}", [config, split, _stamp(sorted(files))], records)
    if path.exists():
        raise DsccError(
            f"cannot read {spelling!r} as data", "give a plain file, or a folder with its :CONFIG or @SPLIT"
        )
    if _is_on_the_hub(spelling):
        found = pinned(spelling)
        records = partial(_data_set, found.name, found.commit, found.config, found.split)
        return Source(f"the data set {spelling}", str(found), records)
    neighbours = (neighbour.name for neighbour in path.parent.glob(f"*{path.suffix}"))
    raise DsccError(f"the data file {spelling} does not exist", nearest(path.name, neighbours))


def anchored(spelling: str) -> str:
    """A spelling that names the same data from any working folder, and on any day."""
    parts = _SPELLING.fullmatch(spelling)
    if parts and spelling not in SYNTHETIC and any(map(os.path.exists, (spelling, parts["name"]))):
        return os.path.abspath(spelling)
    return str(pinned(spelling)) if _is_on_the_hub(spelling) else spelling


def _is_on_the_hub(spelling: str) -> bool:
    path = Path(hub_name(spelling) or "")
    return not path.parent.exists() and _suffix(path) not in (".txt", ".md", *_KNOWN)


def rows_of(items: Iterable[Any], name: str) -> Iterator[Row]:
    for number, item in enumerate(items, 1):
        yield _row(item, f"row {number} of {name}", first=number == 1)


def _row(item: Any, where: str, *, first: bool) -> Row:
    if not isinstance(item, str | Mapping):
        raise DsccError(f"{where} is a {type(item).__name__}", 'a row is a text, or has names, as in {"text": "..."}')
    if first and isinstance(item, str):
        require_prose(item, where)
    return Row(where, {"text": item} if isinstance(item, str) else item)


def require_prose(text: str, where: str) -> None:
    """For a text that the data does not call one."""
    if is_json(text):
        raise DsccError(
            f"{where} is JSON that has not been parsed",
            'give the row that it spells; to train on it as it is, make it the "text" of a row',
        )


def _stamp(files: Iterable[Path]) -> list[Any]:
    states = ((file.resolve(), file.stat()) for file in files)
    return [[str(file), state.st_size, state.st_mtime_ns, state.st_ctime_ns] for file, state in states]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file(path: Path) -> Iterator[Record]:
    """What the file holds counts before its name, and any of its suffixes before none."""
    if _suffix(path) in _TABLES:
        return _table(path)
    suffix = next((suffix for suffix in map(str.lower, reversed(path.suffixes)) if suffix in _KNOWN), None)
    spreadsheet = DsccError(f"{path} is a spreadsheet, and its cells may mean anything", _AS_ROWS)
    if suffix in _SPREADSHEETS:
        raise spreadsheet
    start, *more = islice(read_pieces(path, "data file"), 2)
    if suffix in _JSON or is_json(start):
        return _json(path)
    if suffix in _OTHER_ROWS:
        raise DsccError(f"{path} holds records, and dscc does not read {suffix} files", _AS_ROWS)
    if is_table(start, whole=not more):
        raise spreadsheet
    return _passages(path)


def _passages(path: Path) -> Iterator[Passage]:
    """Pieces end before a space, where tokenizers split anyway, so that the tokens are those of the whole text."""
    where, held, first = f"the data file {path}", "", True
    for piece in read_pieces(path, "data file"):
        if held:
            word_end = _LAST_WORD_END.match(held)
            cut = word_end.end() if word_end else len(held)
            yield Passage(where, held[:cut], first, last=False)
            held, first = held[cut:], False
        held += piece
    yield Passage(where, held, first, last=True)


def _json(path: Path) -> Iterator[Row]:
    """Read here, as `datasets` names no line for a fault, and needs all rows to have the same columns."""
    lines = (
        (number, line) for number, line in enumerate(read_pieces(path, "data file", lines=True), 1) if line.strip()
    )
    first = next(lines)
    if first[1].lstrip().startswith("["):
        yield from rows_of(_parsed("".join(read_pieces(path, "data file")), path, 1), str(path))
        return
    for number, line in chain([first], lines):
        yield _row(_parsed(line.rstrip(), path, number), f"line {number} of {path}", first=number == first[0])


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise DsccError(
            f"line {line} of {path} is not JSON: {getattr(error, 'msg', error)}",
            "write one object on each line, or one list of objects",
            'to train on the file as it is, make it the "text" of a row',
        ) from None


def _table(path: Path) -> Iterator[Row]:
    with reading(f"the data file {path}") as datasets:
        if _suffix(path) == ".parquet":
            rows = datasets.IterableDataset.from_parquet(glob.escape(str(path)))
        else:
            rows = datasets.Dataset.from_file(str(path))
        yield from rows_of(rows, str(path))


def _data_set(name: str, commit: str | None, config: str | None, split: str | None) -> Iterator[Record]:
    """Of a folder, or of a hub name at a commit."""
    with reading(f"the data set {name}") as datasets:
        if any(os.path.isfile(os.path.join(name, file)) for file in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            splits = saved if isinstance(saved, Mapping) else {"train": saved}
            yield from rows_of(_split(splits, split, name), name)
            return
        with builder_of(name, config, commit) as builder:
            if commit is None and builder.name in ("text", "json", "csv", "xml"):
                for file in _split(builder.config.data_files, split, name):
                    yield from _file(Path(file))
            else:
                rows = _split(builder.as_streaming_dataset(), split, name)
                yield from rows_of((row["text"] for row in rows) if builder.name == "text" else rows, name)


def _split(splits: Mapping[Any, Any], split: str | None, name: str) -> Any:
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if (split or "train") not in splits:
        known = ", ".join(map(str, splits))
        raise DsccError(f"{name} has no split {split or 'train'}", f"add @SPLIT to its name, with one of {known}")
    return splits[split or "train"]

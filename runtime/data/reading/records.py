"""Finds a data set, and reads it a record at a time: files, folders and hub names."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dscc.runtime.data.reading.files import DataFile
from dscc.runtime.data.reading.folders import chosen_split, is_about, listed, select
from dscc.runtime.data.reading.formats import (
    Format,
    format_of,
    is_named_as_data,
    is_named_as_tokens,
    tokens_in,
    tokens_of_prefix,
)
from dscc.runtime.data.reading.hub_sets import HubSet, builder_of, hub_name, pinned, reading
from dscc.runtime.data.reading.json_or_text import is_json
from dscc.runtime.data.reading.row_limit import NO_LIMIT, ROW_LIMIT
from dscc.runtime.data.reading.tables import without_filler
from dscc.runtime.spec.errors import DsccError, nearest
from dscc.runtime.system.text_file import read_pieces

SYNTHETIC = ("random", "arange", "repeat")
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
Shard = Callable[[], Iterator[Record]]
"""Reads a part of a source, such as a file, from its start."""


@dataclass(frozen=True)
class Source:
    """Picklable, so that another process can read it."""

    name: str
    stamp: Callable[[], object]
    """JSON data that changes when the records do."""
    shards: Callable[[], Sequence[Shard]]
    notes: tuple[str, ...] = ()
    """What of it is read, and what is not."""
    parts: tuple["Source", ...] = ()
    """The source of each `--data`, if it joins several."""
    token_files: tuple[Path, ...] = ()
    """Those that it consists of, in the place of records."""
    place: str = ""
    """Its spelling, as it is from any working folder."""
    size: int | None = None
    """About the sum of `size_of` its records, if that is known without reading them."""
    is_code: bool = False
    """Whether the user's code gives the records, so that its stamp has to read them all."""
    may_be_endless: bool = False

    @property
    def each(self) -> tuple["Source", ...]:
        """Its parts, or else itself."""
        return self.parts or (self,)

    def records(self) -> Iterator[Record]:
        for shard in self.shards():
            yield from shard()


Spelling = str | tuple[str, ...] | Source
"""What one `--data` says, or several. A source is found already."""


def size_of(record: Record) -> int:
    """About the characters that it would take in a file. This is part of each stored stream's order."""
    return len(record.text) if isinstance(record, Passage) else 16 + _size_of(record.values)


def _size_of(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_size_of, value.values()))
    if isinstance(value, list | tuple) and value:
        return 4 * len(value) if isinstance(value[0], int | float) else sum(map(_size_of, value))
    return 4


def find(spelling: Spelling, *, resumed: bool = False) -> Source:
    """A file, a glob, or a folder or `NAME[@REVISION]` on the hub with an optional `:CONFIG` and `@SPLIT`; or several.

    A run that is `resumed` has trained on them already, so it is refused no large row and no ambiguous folder.
    """
    if isinstance(spelling, Source):
        return spelling
    if isinstance(spelling, tuple):
        return _joined([find(each, resumed=resumed) for each in spelling])
    return replace(_found(spelling, resumed), place=_anchored(spelling))


def _found(spelling: str, resumed: bool) -> Source:
    as_path = Path(spelling).expanduser()
    limit = NO_LIMIT if resumed else ROW_LIMIT
    if as_path.is_file():
        format = format_of(as_path, may_be_text=resumed)
        if format is None:
            raise DsccError(f"the data file {spelling} is empty")
        return _of_files(f"the data file {spelling}", [DataFile(as_path, format, {}, limit)])
    parts = _SPELLING.fullmatch(spelling)
    assert parts
    name, config, split = (spelling, None, None) if as_path.is_dir() else parts.group("name", "config", "split")
    path = Path(name).expanduser()
    if name and path.is_dir():
        selection = select(path, config, split, settle=resumed)
        files = [DataFile(path / file, kind, selection.options, limit) for file, kind in selection.files.items()]
        return _of_files(f"the data folder {spelling}", files, selection.notes())
    if tokens := tokens_of_prefix(as_path):
        return _of_files(f"the data file {tokens}", [DataFile(tokens, Format.TOKENS, {}, limit)])
    if path.exists():
        raise DsccError(
            f"cannot read {spelling!r} as data", "give a plain file, or a folder with its :CONFIG or @SPLIT"
        )
    if glob.has_magic(spelling):
        return _of_glob(spelling, limit)
    if _is_on_the_hub(spelling):
        found = pinned(spelling)
        return Source(f"the data set {spelling}", partial(str, found), partial(_hub_shards, found))
    neighbours = (neighbour.name for neighbour in path.parent.glob(f"*{glob.escape(path.suffix)}"))
    raise DsccError(f"the data file {spelling} does not exist", nearest(path.name, neighbours))


def _of_glob(pattern: str, limit: int) -> Source:
    """The files that match, in the order of their paths."""
    matches = [Path(name) for name in sorted(set(glob.glob(_with_literal_folder(pattern), recursive=True)))]
    folders = [match for match in matches if match.is_dir()]
    about = [match for match in matches if is_about(match) and not match.is_dir()]
    others = set(matches).difference(folders, about)
    formats = {match: format_of(match) for match in matches if match in others}
    files = [DataFile(file, format, {}, limit) for file, format in formats.items() if format]
    skipped = {
        "folders, whose files /** would match": [] if pattern.endswith("**") else folders,
        "about the data": about,
        "empty": [file for file, format in formats.items() if not format],
    }
    notes = [f"of {pattern}, not reading {listed(paths)}: {reason}" for reason, paths in skipped.items() if paths]
    if not files:
        raise DsccError(f"no data file matches {pattern}", *notes)
    read = dict.fromkeys(tokens_in(file.path) for file in files)
    return _of_files(f"the data {pattern}", files, [f"of {pattern}, reading {listed(read)}", *notes])


def _with_literal_folder(pattern: str) -> str:
    """A folder that exists is meant as it is written, although its name has a glob's characters."""
    path = Path(pattern).expanduser()
    folder = next(parent for parent in path.parents if parent.is_dir())
    return str(Path(glob.escape(str(folder)), path.relative_to(folder)))


def anchored(spelling: str | tuple[str, ...]) -> str | tuple[str, ...]:
    """A spelling that names the same data from any working folder, and on any day."""
    return _anchored(spelling) if isinstance(spelling, str) else tuple(map(_anchored, spelling))


def _anchored(spelling: str) -> str:
    parts = _SPELLING.fullmatch(spelling)
    if parts and spelling not in SYNTHETIC and any(map(os.path.exists, (spelling, parts["name"]))):
        return os.path.abspath(spelling)
    if glob.has_magic(spelling) or tokens_of_prefix(Path(spelling).expanduser()):
        return os.path.abspath(os.path.expanduser(spelling))
    return str(pinned(spelling)) if _is_on_the_hub(spelling) else spelling


def _is_on_the_hub(spelling: str) -> bool:
    path = Path(hub_name(spelling) or "")
    return not path.parent.exists() and not is_named_as_data(path) and not is_named_as_tokens(path)


def rows_of(items: Iterable[Any], name: str) -> Iterator[Row]:
    return _rows((f"row {number} of {name}", item) for number, item in enumerate(items, 1))


def _rows(placed: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    for index, (where, item) in enumerate(placed):
        if not isinstance(item, str | Mapping):
            raise DsccError(
                f"{where} is a value of type {type(item).__name__}",
                'a row is a text, or has names, as in {"text": "..."}',
            )
        if index == 0 and isinstance(item, str):
            require_prose(item, where)
        yield Row(where, {"text": item} if isinstance(item, str) else item)


def require_prose(text: str, where: str) -> None:
    """Refuses unparsed JSON in a text that the data does not call one."""
    if is_json(text):
        raise DsccError(
            f"{where} is JSON that has not been parsed",
            'give the row that it spells; to train on it as it is, make it the "text" of a row',
        )


def passages(where: str, pieces: Iterable[str]) -> Iterator[Passage]:
    """One document's passages. They end before a space, where tokenizers split anyway, so the tokens do not change."""
    held, first = "", True
    for piece in pieces:
        if held:
            word_end = _LAST_WORD_END.match(held)
            cut = word_end.end() if word_end else len(held)
            yield Passage(where, held[:cut], first, last=False)
            held, first = held[cut:], False
        held += piece
    yield Passage(where, held, first, last=True)


def _stamp(files: Sequence[DataFile]) -> list[Any]:
    states = ((file.path.resolve(), file.path.stat()) for file in files)
    stamps = [[str(path), state.st_size, state.st_mtime_ns, state.st_ctime_ns] for path, state in states]
    return [repr(files[0].options), stamps]


def _joined(parts: Sequence[Source]) -> Source:
    names, sizes = [part.name for part in parts], [part.size for part in parts]
    name = " and ".join(names if len(names) < 5 else [names[0], f"{len(names) - 1:,} other sources"])
    notes = tuple(note for part in parts for note in part.notes)
    size = None if None in sizes else sum(filter(None, sizes))
    return Source(name, partial(_stamps_of, parts), partial(_shards_of, parts), notes, tuple(parts), size=size)


def _stamps_of(parts: Sequence[Source]) -> list[object]:
    return [part.stamp() for part in parts]


def _shards_of(parts: Sequence[Source]) -> list[Shard]:
    return [shard for part in parts for shard in part.shards()]


def _of_files(name: str, files: Sequence[DataFile], notes: Iterable[str] = ()) -> Source:
    if tokens := [file.path for file in files if file.format is Format.TOKENS]:
        if others := [file.path for file in files if file.format is not Format.TOKENS]:
            raise DsccError(
                f"{name} has tokens in {listed(tokens[:3])}, and other data in {listed(others[:3])}",
                "give each kind with a --data of its own",
            )
        paths = tuple(dict.fromkeys(map(tokens_in, tokens)))
        return Source(name, list, list, tuple(notes), token_files=paths, size=0)
    shards = [partial(_file_records, file) for file in files]
    notes = (*notes, *(note for file in files for note in file.notes()))
    return Source(name, partial(_stamp, files), partial(list, shards), notes, size=sum(file.size for file in files))


def _file_records(file: DataFile) -> Iterator[Record]:
    if file.is_one_document:
        yield from passages(f"the data file {file.path}", read_pieces(file.path, "data file"))
    else:
        yield from _rows(file.rows())


def _hub_shards(found: HubSet) -> list[Shard]:
    with reading(f"the data set {found.name}"), builder_of(found.name, found.config, found.commit) as builder:
        splits = {str(name): rows for name, rows in builder.as_streaming_dataset().items()}
        rows = splits[chosen_split(splits, found.split, found.name)]
        return [partial(_hub_rows, found, rows, n, is_text=builder.name == "text") for n in range(rows.num_shards)]


def _hub_rows(found: HubSet, rows: Any, number: int, *, is_text: bool) -> Iterator[Row]:
    name = f"shard {number + 1} of {found.name}" if rows.num_shards > 1 else found.name
    with reading(f"the data set {found.name}"):
        shard = rows.shard(rows.num_shards, number)
        yield from rows_of((row["text"] if is_text else without_filler(row, rows.features) for row in shard), name)

"""Which files of a folder are its data, and why each of the others is not."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from dscc.runtime.data.reading.cards import Card, read_card
from dscc.runtime.data.reading.formats import (
    Format,
    format_of,
    is_named_as_data,
    is_named_as_readable,
    is_named_as_tokens,
    start_of,
    stem_of,
    tokens_in,
)
from dscc.runtime.data.reading.splits import TRAIN, held_out_name, is_held_out, is_named_for_training, splits_of
from dscc.runtime.spec.errors import DsccError

ALL = "all"
"""In the place of a split, every data file."""
_ABOUT = re.compile(
    r"(?i:readme|licen[cs]e|copying|changelog|requirements|(md5|sha\d*|check)sums?|dataset_(infos?|dict|card))"
    r"|(README|LICEN[CS]E)[-_.].*|NOTICE|AUTHORS|CITATION|CONTRIBUTING|VERSION|Makefile|Dockerfile|_SUCCESS"
)
_DESCRIPTIONS = re.compile(r"(config|info|meta|metadata|stats|state|manifest|index)\.json|metadata\.(csv|jsonl)")
_OF_A_TOKENIZER = re.compile(r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt")
_MOST_BYTES_A_TOKEN_BYTE = 4
"""A text is at most about so many times as large as its token file."""
_MARKUP = (".md", ".markdown", ".rst")
_NAMES_SHOWN = 40
_HIDDEN, _OUTSIDE = "hidden", "outside the data card's data_dir"


@dataclass(frozen=True)
class Selection:
    folder: Path
    files: Mapping[Path, Format]
    """Those to read, in order. Like the keys of `skipped`, they are paths inside the folder."""
    skipped: Mapping[Path, str]
    """Why each of the others is not read."""
    options: Mapping[str, Any]
    """The data card's."""

    def notes(self) -> list[str]:
        return [f"from {self.folder}, reading {listed(self.files)}", *_skipping(self.folder, self.skipped)]


def select(folder: Path, config: str | None, split: str | None, *, settle: bool) -> Selection:
    """The files of `folder` that hold this config and split.

    With `settle`, what is ambiguous is taken in its likeliest meaning. Without it, that is refused.
    """
    card = read_card(folder, config)
    choice = _Choice(folder, settle, list(_walk(folder, Path(), set())))
    if card.splits is None:
        _choose_by_names(choice, card, split)
    else:
        _choose_by_card(choice, card.splits, split)
    if not choice.files:
        raise DsccError(f"the folder {folder} holds no data", *_skipping(folder, choice.skipped))
    return Selection(folder, {file: choice.formats[file] for file in choice.files}, choice.skipped, card.options)


def chosen_split(splits: Collection[str], wanted: str | None, name: object) -> str:
    """The split to read: `wanted`, and by default `train` or the only split."""
    if wanted is None and len(splits) == 1:
        return next(iter(splits))
    wanted = wanted or TRAIN
    if wanted not in splits:
        raise DsccError(f"{name} has no split {wanted}", f"add @SPLIT to its name, with one of {', '.join(splits)}")
    return wanted


@dataclass
class _Choice:
    """The files that are still candidates, as one rule after another skips some."""

    folder: Path
    settle: bool
    files: list[Path]
    skipped: dict[Path, str] = field(default_factory=dict)
    formats: dict[Path, Format] = field(default_factory=dict)

    def skip(self, reason: str, test: Callable[[Path], object]) -> None:
        self.skipped |= {file: reason for file in self.files if test(file)}
        self.files = [file for file in self.files if file not in self.skipped]

    def skip_or_refuse(self, files: Collection[Path], doubt: str, way_out: str | None = None) -> None:
        if files and not self.settle:
            raise DsccError(
                f"cannot tell which files of {self.folder} to train on: {doubt}",
                way_out,
                f"give each file with a --data of its own, or {self.folder}@{ALL} for every data file",
            )
        self.skip("in doubt", set(files).__contains__)

    def refuse_held_out(self, files: Iterable[Path], doubt: str, split: str) -> NoReturn:
        raise DsccError(
            f"cannot tell which files of {self.folder} to train on: {listed(files)} may be held out, and {doubt}",
            "put the training data there, unpacked and in a format that dscc reads, or give it with its own --data",
            f"to read {listed(self.files)} all the same, write {self.folder}@{split}",
        )

    def unread(self) -> list[Path]:
        """The skipped files that a person would count among the folder's."""
        return [file for file, reason in self.skipped.items() if reason not in (_HIDDEN, _OUTSIDE)]

    def is_prose(self, file: Path) -> bool:
        return self.formats[file] is Format.PROSE


def _choose_by_card(choice: _Choice, splits: Mapping[str, list[Path]], wanted: str | None) -> None:
    names = list(splits) if wanted == ALL else [chosen_split(splits, wanted, choice.folder)]
    files = dict.fromkeys(file for name in names for file in splits[name])
    for file in files:
        if not (choice.folder / file).is_file():
            raise DsccError(f"{choice.folder} lists {file} as its data, and there is no such file")
    choice.skip(f"not listed for the split {', '.join(names)}", lambda file: file not in files)
    choice.files = list(files)
    _keep_data(choice)
    if wanted is None and is_held_out(names[0]) and choice.files and not choice.settle:
        rivals = [file for file in choice.unread() if is_named_as_data(file) and is_named_for_training(file)]
        if rivals:
            choice.refuse_held_out(choice.files, f"the data card does not list {listed(rivals)}", names[0])


def _choose_by_names(choice: _Choice, card: Card, wanted: str | None) -> None:
    choice.skip(_HIDDEN, lambda file: _is_hidden(choice.folder / file))
    choice.skip(_OUTSIDE, lambda file: not file.is_relative_to(card.directory))
    _keep_data(choice)
    if not all(map(choice.is_prose, choice.files)):
        choice.skip("about the data", lambda file: choice.is_prose(file) and _is_documentation(file))
    if choice.files and wanted != ALL:
        split = _keep_split(choice, card.directory, wanted)
        if wanted is None:
            _require_no_training_data_unread(choice, card.directory, split)
        if wanted is None and is_held_out(split) and not choice.settle:
            _require_only_split(choice, card.directory, split)
        _keep_one_copy(choice)
        _keep_one_kind(choice)
        if "field" not in card.options:
            _keep_lists(choice)


def _keep_data(choice: _Choice) -> None:
    choice.skip("no data file", lambda file: _is_special(choice.folder / file))
    choice.skip("no data file", lambda file: not is_named_as_readable(file) and not is_named_as_tokens(file))
    _keep_tokens_or_others(choice)
    if not all(map(is_about, choice.files)):
        choice.skip("about the data", is_about)
    else:
        choice.skip("about the data", lambda file: _ABOUT.fullmatch(stem_of(file)))
    unreadable = set()
    for file in choice.files:
        try:
            if format := format_of(choice.folder / file):
                choice.formats[file] = format
        except DsccError:
            if file.suffix and not choice.settle:
                raise
            unreadable.add(file)
    choice.skip("no text", unreadable.__contains__)
    choice.skip("empty", lambda file: file not in choice.formats)


def _keep_tokens_or_others(choice: _Choice) -> None:
    """Token files may lie beside the text that they were made from, or be other arrays that go with some rows."""
    tokens = list(filter(is_named_as_tokens, choice.files))
    if not tokens:
        return
    others = [file for file in choice.files if not is_named_as_tokens(file) and not is_about(file)]
    others = [file for file in others if not _OF_A_TOKENIZER.fullmatch(file.name)]
    if not others:
        choice.skip("about the data", lambda file: not is_named_as_tokens(file))
        choice.files = list(dict.fromkeys(file.with_name(tokens_in(choice.folder / file).name) for file in tokens))
    elif _size(choice, tokens) > _size(choice, others) / _MOST_BYTES_A_TOKEN_BYTE:
        doubt = f"there are tokens in {listed(tokens)}, and there is other data in {listed(others)}"
        choice.skip_or_refuse(tokens, doubt, f"for the token files, give a glob, such as '{choice.folder}/*.bin'")
    else:
        choice.skip("no data file", is_named_as_tokens)


def _size(choice: _Choice, files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for file in files if (path := choice.folder / file).exists())


def _keep_split(choice: _Choice, directory: Path, wanted: str | None) -> str:
    """Skip the files of other splits, and return the name of the one that is left."""
    inner = [file.relative_to(directory) for file in choice.files]
    prose = all(map(choice.is_prose, choice.files))
    # `wiki.train.zip` shows that `wiki.test.txt` is no title, although it is not read.
    twins = [file.relative_to(directory) for file in choice.unread() if prose and is_named_as_data(file)]
    found = splits_of([*inner, *twins], prose=prose)
    splits = {directory / file: found.of[file] or found.doubtful.get(file) for file in inner}
    names = dict.fromkeys(split for split in splits.values() if split)
    unnamed = [file for file, split in splits.items() if split is None]
    if not (for_training := [name for name in names if not is_held_out(name)]):
        splits |= dict.fromkeys(unnamed, TRAIN)
        names = dict.fromkeys(split for split in splits.values() if split)
    name = chosen_split(names, wanted, choice.folder)
    way_out = f"{choice.folder}@{name} leaves that out"
    if wanted is None:
        doubtful = [directory / file for file in inner if file in found.doubtful]
        choice.skip_or_refuse(doubtful, f"{listed(doubtful)} may be meant for evaluation", way_out)
    if wanted is None and for_training:
        choice.skip_or_refuse(unnamed, f"some are named for the split {name}, and {listed(unnamed)} for none", way_out)
    for other in [*names, None]:
        if other != name:
            reason = f"in the split {other}" if other else "in no split"
            choice.skip(reason, {file for file, split in splits.items() if split == other}.__contains__)
    return name


def _require_no_training_data_unread(choice: _Choice, directory: Path, split: str) -> None:
    """Refuses to read a file with a held-out split's keyword while one that is named for training is not read."""
    suspects = [file for file in choice.files if held_out_name(file.relative_to(directory))]
    shared = {*directory.parts, *(name for file in suspects for name in file.parent.parts)}
    rivals = [file for file in choice.unread() if is_named_for_training(_without_folders(file, shared))]
    if not is_held_out(split):  # The keyword may be part of a title, and `train.py` does not speak against that.
        rivals = [file for file in rivals if is_named_as_data(file) or is_named_as_readable(file)]
    if choice.settle:  # An earlier release read archives, so its run has trained on that and not on these.
        rivals = [file for file in rivals if file.suffix.lower() == ".zip"]
    if suspects and rivals:
        choice.refuse_held_out(suspects, f"what is named for training is not read: {_reasons(choice, rivals)}", split)


def _require_only_split(choice: _Choice, directory: Path, split: str) -> None:
    """A held-out split is the default only if its files are named alike, and nothing else there may be data."""
    if len({held_out_name(file.relative_to(directory)) for file in choice.files}) > 1:
        choice.refuse_held_out(choice.files, "they are not named as shards of one split are", split)
    others = [file for file in choice.unread() if not is_about(file)]
    if rivals := [file for file in others if not held_out_name(file.relative_to(directory))]:
        choice.refuse_held_out(choice.files, f"what may be for training is not read: {_reasons(choice, rivals)}", split)


def _without_folders(file: Path, names: Collection[str]) -> Path:
    return Path(*(name for name in file.parent.parts if name not in names), file.name)


def _reasons(choice: _Choice, files: Sequence[Path]) -> str:
    return f"{listed(files)} ({', '.join(dict.fromkeys(choice.skipped[file] for file in files))})"


def _keep_one_copy(choice: _Choice) -> None:
    """Files that differ only in their format or their packing are likely to hold the same rows."""
    first, copies = dict[Path, Path](), dict[Path, Path]()
    for file in choice.files:
        original = first.setdefault(file.with_name(stem_of(file)), file)
        if original.name.lower() != file.name.lower():
            copies[file] = original
    choice.skip_or_refuse(copies, f"{listed(copies)} may be a copy of {listed(set(copies.values()))}")


def _keep_one_kind(choice: _Choice) -> None:
    """Beside rows, a text may be a note on them. Beside texts, rows may be their index."""
    prose = [file for file in choice.files if choice.is_prose(file)]
    rows = [file for file in choice.files if not choice.is_prose(file)]
    if prose and rows:
        smaller = min(prose, rows, key=partial(_size, choice))
        choice.skip_or_refuse(smaller, f"there is prose in {listed(prose)}, and there are rows in {listed(rows)}")


def _keep_lists(choice: _Choice) -> None:
    """One JSON object over many lines may be a table of labels or some settings, or have the rows under a key."""
    objects = [
        file
        for file in choice.files
        if choice.formats[file] is Format.JSON and start_of(choice.folder / file)[0].lstrip().startswith("{\n")
    ]
    if len(objects) < len(choice.files):
        way_out = "if its rows are under a key, name that as the field of a data card"
        choice.skip_or_refuse(objects, f"{listed(objects)} holds one JSON object, and no rows", way_out)


def _walk(folder: Path, inner: Path, around: set[Path]) -> Iterator[Path]:
    """In the order of their paths as texts. A hidden folder stands for all that is in it, and so does an empty one."""
    here = folder / inner
    if here.resolve() in around:
        return
    try:
        names = sorted(os.listdir(here), key=lambda name: f"{name}/" if (here / name).is_dir() else name)
    except OSError as error:
        raise DsccError(f"cannot read the folder {here}: {error.strerror}") from None
    if not names and inner.parts:
        yield inner
    for name in names:
        if (here / name).is_dir() and not _is_hidden(here / name):
            yield from _walk(folder, inner / name, around | {here.resolve()})
        else:
            yield inner / name


def _is_hidden(path: Path) -> bool:
    """Also Office's lock files, and folders such as __MACOSX and __pycache__."""
    return path.name.startswith((".", "~$")) or (path.name.startswith("__") and path.is_dir())


def _is_special(path: Path) -> bool:
    """Reading a pipe might never end. A link that leads nowhere is none: its data is missing."""
    return path.exists() and not path.is_file()


def is_about(file: Path) -> bool:
    return bool(_ABOUT.fullmatch(stem_of(file)) or _DESCRIPTIONS.fullmatch(file.name))


def _is_documentation(file: Path) -> bool:
    return file.suffix.lower() in _MARKUP or not is_named_as_data(file)


def _skipping(folder: Path, skipped: Mapping[Path, str]) -> list[str]:
    by_reason = defaultdict[str, list[Path]](list)
    for file, reason in skipped.items():
        by_reason[reason].append(file)
    return [f"from {folder}, not reading {listed(files)}: {reason}" for reason, files in by_reason.items()]


def listed(files: Iterable[Path]) -> str:
    names: Sequence[str] = [file.as_posix() for file in files]
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")

"""Which split each file of a folder belongs to, as far as its name tells."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from dscc.runtime.data.reading.formats import stem_of

TRAIN = "train"
_KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "holdout", "heldout"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_FILLERS = {"of", "part", "shard", "chunk", "set", "data", "dataset", "split", "v"}
_WORD = re.compile(r"[A-Z][a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Z]+")
_HELD_OUT = re.compile(r"h[eo]ld[-_ ]out", re.IGNORECASE)
_PUSHED = re.compile(r"data/(?P<split>\w+)-\d{5}-of-\d{5}[^/]*")
"""What `push_to_hub` writes. Here a split may have any name."""


@dataclass(frozen=True)
class Splits:
    of: Mapping[Path, str | None]
    """None for a file whose name tells none."""
    doubtful: Mapping[Path, str]
    """Files among those whose name may mean a held-out split, or something else."""


@dataclass(frozen=True)
class _Mark:
    """The keyword in the name of a file or of one of its folders."""

    split: str
    others: tuple[str, ...]
    """The other words of that name."""
    is_last: bool


def is_held_out(split: str) -> bool:
    return _KEYWORDS.get(split.lower(), TRAIN) != TRAIN


def is_named_for_training(file: Path) -> bool:
    return any(_KEYWORDS.get(word) == TRAIN for name in _names(file) for word in _words(name))


def held_out_name(file: Path) -> tuple[str, ...] | None:
    """The words of the outermost name in a path that has a held-out split's keyword. Shards have the same words."""
    pushed = _PUSHED.fullmatch(file.as_posix())
    names = [pushed["split"]] if pushed else _names(file)
    return next((words for words in map(_words, names) if any(map(is_held_out, words))), None)


def splits_of(files: Collection[Path], *, prose: bool) -> Splits:
    """The splits that paths inside a folder are named for.

    A keyword counts if it is the whole name, as in `val-01`, or if the name has a twin, as `wiki.test` has in
    `wiki.train` or `wiki`. Else it is part of a title in prose, as in `the_turing_test`. Rows have no titles, so for
    them it counts if some file is named for training, and is doubtful otherwise. So is `train/val` beside
    `train/train`, and for rows beside any other file for training.
    """
    marks = {file: _mark(file) for file in files}
    named = defaultdict[tuple[str, ...], set[str]](set)
    for each in filter(None, marks.values()):
        named[each.others].add(each.split)
    plain = {_words(name) for file, mark in marks.items() if not mark for name in _names(file)}
    has_training = any(TRAIN in splits for splits in named.values())
    splits, doubtful = dict[Path, str | None](), dict[Path, str]()
    for file, mark in marks.items():
        splits[file] = None
        if pushed := _PUSHED.fullmatch(file.as_posix()):
            splits[file] = pushed["split"] if _words(pushed["split"]) else None
        elif mark:
            has_twin = len(named[mark.others]) > 1 and (TRAIN in named[mark.others] or mark.is_last)
            is_certain = not mark.others or has_twin or (mark.is_last and mark.others in plain)
            if is_certain or (not prose and (has_training or not plain)):
                splits[file] = mark.split
            elif not prose:
                doubtful[file] = mark.split
    inner = {file: _inner_split(file) for file, split in splits.items() if split == TRAIN}
    if TRAIN in inner.values() or (None in inner.values() and not prose):
        contradicted = {file: split for file, split in inner.items() if split and split != TRAIN}
        splits |= dict.fromkeys(contradicted)
        doubtful |= contradicted
    return Splits(splits, doubtful)


def _inner_split(file: Path) -> str | None:
    """The split that a path names below its outermost keyword, by a name that is only a keyword."""
    names = map(_words, _names(file))
    splits = [_KEYWORDS[words[0]] for words in names if len(words) == 1 and words[0] in _KEYWORDS]
    return splits[-1] if len(splits) > 1 else None


def _mark(file: Path) -> _Mark | None:
    """The outermost name that is only a keyword, or else the innermost that has one."""
    marks = []
    for name in _names(file):
        words = _words(name)
        if keywords := [word for word in words if word in _KEYWORDS]:
            others = tuple(word for word in words if word != keywords[-1])
            marks.append(_Mark(_KEYWORDS[keywords[-1]], others, words[-1] == keywords[-1]))
    return next((mark for mark in marks if not mark.others), marks[-1] if marks else None)


def _names(file: Path) -> list[str]:
    return [*file.parent.parts, stem_of(file)]


def _words(name: str) -> tuple[str, ...]:
    words = (word.lower() for word in _WORD.findall(_HELD_OUT.sub("holdout", name)))
    words = (word.removesuffix("set") if word.removesuffix("set") in _KEYWORDS else word for word in words)
    return tuple(word for word in words if word not in _FILLERS)

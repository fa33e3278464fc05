"""Golden graphs: files that show what each pass makes of a schedule, and a check that it still does."""

import difflib
import os
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from dscc.runtime.engine.program import Program
from dscc.runtime.spec.errors import DsccError, nearest

_SOURCE = "source.txt"
_OWN_FILE = re.compile(rf"\d\d+-[a-z0-9-]+\.txt|{re.escape(_SOURCE)}")
_LINE_NUMBER = re.compile(r"(?<=\.py):\d+")
_MOST_LINES = 60
"""Of a difference, in a message."""


def save_graphs(program: Program, folder: str | os.PathLike[str], *, passes: Iterable[str] | None = None) -> list[Path]:
    """Write the graphs after each pass that changes them, and the source, as text. Returns the files.

    `passes` limits them to these keys of `program.graphs`. The files of an earlier call are replaced, and any others
    in the folder stay. No file has a line number, which would move with each release of the model's package.
    """
    texts, path = _texts(program, passes), Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (path / name).write_text(text, encoding="utf-8")
        for name in _own_files(path) - texts.keys():
            (path / name).unlink()
    except OSError as error:
        raise DsccError(f"cannot write the graphs to {path}: {error}", "name a folder that you can write to") from error
    return [path / name for name in texts]


def assert_golden(
    program: Program, folder: str | os.PathLike[str], *, passes: Iterable[str] | None = None, refresh: bool = False
) -> None:
    """Raise an `AssertionError`, with the first difference, unless `folder` has what `save_graphs` would write.

    With `refresh`, write that instead.
    """
    if refresh:
        save_graphs(program, folder, passes=passes)
        return
    texts, path = _texts(program, passes), Path(folder).expanduser()
    kept = _own_files(path)
    if not kept:
        raise AssertionError(f"{path} has no golden graphs; write them with refresh=True")
    for name, text in texts.items():
        if name not in kept:
            raise AssertionError(f"{path} lacks {name}; it has {', '.join(sorted(kept))}")
        golden = (path / name).read_text(encoding="utf-8")
        if text != golden:
            lines = difflib.unified_diff(golden.splitlines(), text.splitlines(), "golden", "now", lineterm="")
            raise AssertionError("\n".join([f"{path / name} differs", *islice(lines, _MOST_LINES)]))
    if stale := kept - texts.keys():
        raise AssertionError(f"{path} has {', '.join(sorted(stale))}, which no pass makes now")


def _texts(program: Program, passes: Iterable[str] | None) -> dict[str, str]:
    """By file name. The numbers give the order."""
    if not isinstance(program, Program):
        raise DsccError(f"graphs are those of a program, not of a {type(program).__name__}", "call dscc.compile first")
    graphs = program.graphs
    chosen = [passes] if isinstance(passes, str) else list(graphs if passes is None else passes)
    for name in chosen:
        if name not in graphs:
            raise DsccError(
                f"no pass {name!r} ran for this program", nearest(str(name), graphs), f"these did: {', '.join(graphs)}"
            )
    texts: dict[str, str] = {}
    previous = None
    for name, text in graphs.items():
        if name in chosen and text != previous:
            texts[f"{len(texts):02}-{name}.txt"] = previous = text
    return texts | {_SOURCE: _LINE_NUMBER.sub("", program.source)}


def _own_files(folder: Path) -> set[str]:
    return {file.name for file in folder.glob("*.txt") if _OWN_FILE.fullmatch(file.name)}

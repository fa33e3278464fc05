"""Folders that are built once, however many ranks and runs ask for them at the same time."""

import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system import drafts

PROGRESS = "progress.json"
"""A build that leaves this file in its folder is called again on that folder, after a kill or a failure."""
_VERSION, _INDEX = 4, "index.json"
_ENTRIES = "[0-9a-f]" * 32
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dscc")
    return Path(os.environ.get("DSCC_CACHE") or usual).expanduser().absolute()


def cached(key: object, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """The folder that `build` filled for `key`, and what it returned. Both the key and the result are JSON data.

    Only its owner can read it. Who may read the data also depends on the folders around it, on groups and on ACLs.
    """
    folder = entry(key)
    with writing():
        _close_older_entries(folder.parent)
        if (index := _intact(folder)) is None:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                index = _intact(folder) or _build(folder, build)
    return folder, index["result"]


def entry(key: object) -> Path:
    """The folder for a key, which is JSON data."""
    identity = json.dumps([_VERSION, os.getuid(), key])
    return cache_folder() / hashlib.sha256(identity.encode()).hexdigest()[:32]


@contextmanager
def writing() -> Iterator[None]:
    """A failure to write to the cache is a refusal."""
    try:
        yield
    except OSError as error:
        raise DsccError(
            f"cannot write the tokens to {cache_folder()}: {error.strerror or error}",
            "set DSCC_CACHE to a folder that has room",
        ) from error


def _close_older_entries(root: Path) -> None:
    """Earlier releases left theirs open to all. One that is another user's, or has just gone, stays as it is."""
    for folder in root.glob(_ENTRIES):
        with suppress(OSError):
            mode = folder.lstat().st_mode
            if stat.S_ISDIR(mode) and mode & _OTHERS and (folder / _INDEX).is_file():
                _make_private(folder)


def _make_private(folder: Path) -> None:
    for path in (*folder.iterdir(), folder):
        if not path.is_symlink():
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_OTHERS)


def _intact(folder: Path) -> Any:
    """The index of an entry whose files all have their recorded sizes, or None."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        sizes = {name: (folder / name).stat().st_size for name in index["sizes"]}
        return index if sizes == index["sizes"] else None
    except (OSError, ValueError, KeyError):
        return None


def _build(folder: Path, build: Callable[[Path], Any]) -> Any:
    drafts.discard(folder)
    draft = folder.with_suffix(".draft")
    if not (draft / PROGRESS).exists():
        drafts.begin(draft)
    try:
        _make_private(draft)  # While it is empty, so that the tokens are never open to others.
        result = build(draft)
        (draft / PROGRESS).unlink(missing_ok=True)
        sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
        index = {"result": result, "sizes": sizes}
        (draft / _INDEX).write_text(json.dumps(index), encoding="utf-8")
        _make_private(draft)
        drafts.publish(draft, folder)
    finally:
        if not (draft / PROGRESS).exists():
            drafts.discard(draft)
    return index

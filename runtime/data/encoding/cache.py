"""Folders that are built once, however many ranks and runs ask for them at the same time."""

import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from dscc.runtime.spec.errors import DsccError

_VERSION, _INDEX = 3, "index.json"
_ENTRIES = "[0-9a-f]" * 32
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dscc")
    return Path(os.environ.get("DSCC_CACHE") or usual).expanduser().absolute()


def cached(key: object, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """The folder that `build` filled for `key`, and what it returned. Both the key and the result are JSON data.

    Only its owner can read it. Who may read the data also depends on the folders around it, on groups and on ACLs.
    """
    root = cache_folder()
    folder = root / hashlib.sha256(json.dumps([_VERSION, os.getuid(), key]).encode()).hexdigest()[:32]
    try:
        _close_older_entries(root)
        if (index := _intact(folder)) is None:
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                index = _intact(folder) or _build(folder, build)
    except OSError as error:
        raise DsccError(
            f"cannot write the tokens to {root}: {error.strerror or error}", "set DSCC_CACHE to a folder that has room"
        ) from error
    return folder, index["result"]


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
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        return index if all((folder / name).stat().st_size == size for name, size in index["sizes"].items()) else None
    except (OSError, ValueError, KeyError):
        return None


def _build(folder: Path, build: Callable[[Path], Any]) -> Any:
    for remains in (folder, *folder.parent.glob(f"{folder.name}.draft*")):
        shutil.rmtree(remains, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{folder.name}.draft") as scratch:
        draft = Path(scratch, "files")
        draft.mkdir()
        index = {"result": build(draft), "sizes": {file.name: file.stat().st_size for file in draft.iterdir()}}
        (draft / _INDEX).write_text(json.dumps(index), encoding="utf-8")
        for file in draft.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        _make_private(draft)
        draft.rename(folder)
    return index

"""Publishing: files are written under a draft's name, synced, and only then renamed, so a kill leaves none in part."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def begin(draft: Path) -> None:
    """Make `draft` an empty folder, whatever a killed process has left in it."""
    discard(draft)
    draft.mkdir(parents=True)


def discard(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def drafting(draft: Path) -> Iterator[Path]:
    """An empty folder, which is discarded at the end unless it has been published."""
    begin(draft)
    try:
        yield draft
    finally:
        discard(draft)


def publish(draft: Path, target: Path, *, aside: Path | None = None) -> None:
    """Rename a file or a folder to `target`, durably.

    A file replaces an earlier one. A folder cannot, so an earlier one is first renamed to `aside`.
    """
    _sync_tree(draft)
    if aside and target.exists():
        target.rename(aside)
    draft.rename(target)
    sync(target.parent)


def publish_into(draft: Path, folder: Path, earlier: Iterable[str], is_required: Callable[[str], bool]) -> None:
    """Replace the files `earlier` of `folder` with those of `draft`. The folder's other files stay.

    That takes many renames. So the files that `is_required` names, without which the folder does not load, are
    removed first and arrive last, and a mix of old and new files never loads.
    """
    _sync_tree(draft)
    names = files_in(draft)
    for name in sorted(earlier, key=is_required, reverse=True):
        remove_file(folder, name)
    for name in sorted(names, key=is_required):
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        (draft / name).rename(target)
    for parent in {parent for name in names for parent in Path(name).parents}:
        sync(folder / parent)


def files_in(draft: Path) -> list[str]:
    """The relative paths of its files, at any depth."""
    return sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())


def remove_file(folder: Path, name: str) -> None:
    """Remove `folder/name`, and the subfolders that this leaves empty."""
    (folder / name).unlink(missing_ok=True)
    for parent in Path(name).parents[:-1]:
        with suppress(OSError):  # It holds more.
            (folder / parent).rmdir()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root):
        sync(path)

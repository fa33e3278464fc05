"""A folder of checkpoints. Whenever a save is killed, each `step-N` in it is complete.

Whatever else is put into a `step-N` stays there, also when its checkpoint is replaced or removed.
"""

import os
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from dscc.runtime.checkpoint.format.index import FROZEN, INDEX, read_index
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system import drafts

Folder = str | os.PathLike[str]

# A folder cannot be renamed over another, so one that is saved again steps aside first, and counts until it is gone.
_ASIDE = ".replaced"
_PUBLISHED = re.compile(rf"step-(?P<step>0|[1-9][0-9]*)(?P<aside>{re.escape(_ASIDE)})?")
_DRAFT, _TRASH = ".draft-", ".trash-"
_TENSORS = re.compile(r"(weights|optimizer)-[0-9]+-[0-9]+\.safetensors")


def newest(folder: Folder) -> Path | None:
    """The checkpoint of the highest step in `folder`."""
    found = _published(Path(folder).expanduser())
    return found[max(found)] if found else None


def is_checkpoint(folder: Path) -> bool:
    """Whether `folder` is a checkpoint, by its files' names alone."""
    return os.path.isfile(folder / INDEX) and any(folder.glob("weights-*.safetensors"))


def locate(folder: Folder) -> Path:
    """The newest checkpoint in `folder`, or `folder` if it is one itself."""
    path = Path(folder).expanduser()
    if found := newest(path):
        return found
    if os.path.exists(path / INDEX) or (_PUBLISHED.fullmatch(path.name) and os.path.isdir(path)):
        return path
    raise DsccError(
        f"{path} holds no checkpoint" if os.path.isdir(path) else f"there is no folder {path}",
        "give the folder that the run saved to, or one of the step-N folders in it",
    )


def before(checkpoint: Path) -> list[Path]:
    """The checkpoints of earlier steps beside one, the newest first."""
    match = _PUBLISHED.fullmatch(Path(os.path.abspath(checkpoint)).name)
    if not match:
        return []
    found = _published(Path(os.path.abspath(checkpoint)).parent)
    return [found[step] for step in sorted(found, reverse=True) if step < int(match["step"])]


def read_state(checkpoint: Folder) -> Any:
    """The `state` that a checkpoint was saved with, if that was plain JSON data."""
    return read_index(locate(checkpoint)).state


def draft_of(folder: Path, step: int) -> Path:
    return folder / f"{_DRAFT}step-{step}"


def begin(folder: Path, step: int) -> None:
    """Make an empty draft, after clearing away what killed saves have left."""
    folder.mkdir(parents=True, exist_ok=True)
    for draft in folder.glob(f"{_DRAFT}step-*"):
        drafts.discard(draft)
    for trash in folder.glob(f"{_TRASH}step-*"):
        _sweep(trash)
    for aside in folder.glob(f"step-*{_ASIDE}"):
        if not _PUBLISHED.fullmatch(aside.name):
            continue
        if aside.with_suffix("").exists():
            _remove(aside)
        else:
            aside.rename(aside.with_suffix(""))
    _require_free(folder / f"step-{step}")
    drafts.begin(draft_of(folder, step))


def require_room(folder: Path, steps: Container[int]) -> None:
    """Refuse what is in the way of a save at one of `steps`."""
    for path in folder.glob("step-*"):
        match = _PUBLISHED.fullmatch(path.name)
        if match and not match["aside"] and int(match["step"]) in steps:
            _require_free(path)
    if (folder / FROZEN).is_file():
        raise _in_the_way(folder / FROZEN)


def _require_free(target: Path) -> None:
    if target.exists() and not _was_saved(target) and (target.is_file() or any(target.iterdir())):
        raise _in_the_way(target)


def _in_the_way(path: Path) -> DsccError:
    return DsccError(f"{path} is in the way, and is no checkpoint", "move it, or save to another folder")


def publish(folder: Path, step: int) -> None:
    """Turn the draft into the checkpoint of `step`."""
    aside = folder / f"step-{step}{_ASIDE}"
    drafts.publish(draft_of(folder, step), folder / f"step-{step}", aside=aside)
    if aside.exists():
        _remove(aside)


def prune(folder: Path, step: int, keep: int) -> None:
    """Removes all but the last `keep` checkpoints up to `step`. Later ones are another run's, and stay."""
    earlier = [path for number, path in sorted(_published(folder).items()) if number <= step]
    for path in earlier[:-keep]:
        if _was_saved(path):
            _remove(path)


def _published(folder: Path) -> dict[int, Path]:
    try:
        names = sorted(os.listdir(folder), reverse=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise DsccError(f"cannot read the folder {folder}: {error.strerror}") from error
    found = {}
    for name in names:
        path = folder / name
        match = _PUBLISHED.fullmatch(name)
        if match and path.is_dir() and not _holds_only_others(path):
            found[int(match["step"])] = path
    return found


def _holds_only_others(folder: Path) -> bool:
    """Whether it has files, and none of a checkpoint's. A damaged checkpoint must not be passed over."""
    with suppress(OSError):
        names = os.listdir(folder)
        return bool(names) and not any(name == INDEX or _TENSORS.fullmatch(name) for name in names)
    return False


def _was_saved(folder: Path) -> bool:
    return is_checkpoint(folder) or bool(_listed(folder))


def _listed(checkpoint: Path) -> list[str]:
    with suppress(DsccError):
        return [name for name in read_index(checkpoint).contents.files if not name.startswith(f"{FROZEN}/")]
    return []


def _remove(checkpoint: Path) -> None:
    """It loses its name first, so that half of one is never taken for a checkpoint."""
    if checkpoint.is_symlink():
        checkpoint.unlink()
    else:
        trash = checkpoint.with_name(_TRASH + checkpoint.name)
        checkpoint.rename(trash)
        _sweep(trash)


def _sweep(trash: Path) -> None:
    """Delete what the save wrote, the index last, and put all else back under the step's name."""
    for name in (*_listed(trash), *filter(_TENSORS.fullmatch, os.listdir(trash)), INDEX):
        is_behind_link = any((trash / parent).is_symlink() for parent in Path(name).parents[:-1])
        if not is_behind_link:
            drafts.remove_file(trash, name)
    if any(trash.iterdir()):
        _move(trash, trash.with_name(trash.name.removeprefix(_TRASH).removesuffix(_ASIDE)))
    else:
        trash.rmdir()


def _move(source: Path, target: Path) -> None:
    """Folders are merged. A file whose name is taken gets `.kept` added to it."""
    if not os.path.lexists(target):
        source.rename(target)
    elif all(x.is_dir() and not x.is_symlink() for x in (source, target)):
        for entry in source.iterdir():
            _move(entry, target / entry.name)
        source.rmdir()
    else:
        _move(source, target.with_name(f"{target.name}.kept"))

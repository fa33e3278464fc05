"""The folder of a compiled program. Saving replaces only the files that dscc wrote, and that are as it wrote them."""

import logging
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dscc.runtime.program.edits import is_edited
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.manifest import Manifest, read_program
from dscc.runtime.system import drafts
from dscc.runtime.system.file_digest import sha256_of
from dscc.runtime.system.text_file import read_text

MANIFEST, BUFFERS, WEIGHTS = "manifest.json", "buffers.safetensors", "weights.safetensors"
TRAINING, EVALUATION = "model.py", "model_eval.py"
_SOURCE = re.compile(r"model(_eval)?(_[0-9]+)?\.py")
_log = logging.getLogger("dscc.folder")
_log.setLevel(logging.WARNING)  # The commands silence "dscc", whose notes they print themselves.


def is_program(folder: str | os.PathLike[str]) -> bool:
    return all(os.path.isfile(os.path.join(folder, name)) for name in (MANIFEST, TRAINING, BUFFERS))


def read_folder(folder: Path) -> tuple[Manifest, dict[str, str], dict[str, Tensor]]:
    if not is_program(folder):
        raise DsccError(f"{folder} is no compiled program: it needs {MANIFEST}, {TRAINING} and {BUFFERS}")
    return *_read_code(folder), read_tensors(folder / BUFFERS)


def read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise DsccError(f"cannot read {file}: {error}") from error


def publish(folder: Path, write: Callable[[Path], Manifest]) -> None:
    """`write` fills a draft with all files but the manifest, which it returns."""
    try:
        if folder.exists() and any(folder.iterdir()) and not is_program(folder):
            raise DsccError(f"{folder} holds files that are no compiled program", "choose a new or empty folder")
        with drafts.drafting(folder / f".draft-{secrets.token_hex(4)}") as draft:
            manifest = write(draft)
            files = {file.name: sha256_of(file) for file in sorted(draft.iterdir())}
            (draft / MANIFEST).write_text(replace(manifest, files=files).to_json(), encoding="utf-8")
            earlier = _make_room(folder, draft, files) if is_program(folder) else []
            drafts.publish_into(draft, folder, earlier, is_required=lambda name: name == MANIFEST)
    except (OSError, SafetensorError) as error:
        raise DsccError(f"cannot write the program to {folder}: {error}") from error


def _read_code(folder: Path) -> tuple[Manifest, dict[str, str]]:
    def read_source(name: str) -> str:
        if not _SOURCE.fullmatch(name):
            raise DsccError(f"{folder / MANIFEST} names a source file that is no part of a program")
        return read_text(folder / name, "source")

    return read_program(read_text(folder / MANIFEST, "manifest"), str(folder / MANIFEST), read_source)


def _make_room(folder: Path, draft: Path, new: dict[str, str]) -> list[str]:
    """The files of the earlier program, which may now be removed. Refuses if that would lose something."""
    manifest, sources = _read_code(folder)
    codes = {code.file: code for code in (*manifest.training, *manifest.evaluation)}
    # A program starts from any weights that lie beside it, so those are in the way of every new one.
    names = [name for name in sorted({*sources, *new, BUFFERS, WEIGHTS}) if os.path.lexists(folder / name)]
    unknown = []
    for name in names:
        present = sha256_of(folder / name)
        if present == new.get(name) or (name in new and sources.get(name) == _text_of(draft / name)):
            continue
        if manifest.files is None and name in sources:
            unknown.append(name)
            is_own = not os.path.lexists(folder / f"{name}.orig")
        elif manifest.files is None:
            is_own = name == BUFFERS or (name == WEIGHTS and manifest.recipe.origin is None)
        else:
            has_edits = name in codes and is_edited(codes[name], sources[name])
            is_own = present == manifest.files.get(name) and not has_edits
        if not is_own:
            raise DsccError(
                f"{folder / name} is not as dscc compiled it, and would be lost",
                "choose another folder, or move this one away",
            )
    for name in unknown:
        (folder / name).rename(folder / f"{name}.orig")
        _log.warning("dscc: %s may have edits, and is kept as %s.orig", folder / name, name)
    return [MANIFEST, *names]


def _text_of(file: Path) -> str:
    return file.read_text(encoding="utf-8") if _SOURCE.fullmatch(file.name) else ""

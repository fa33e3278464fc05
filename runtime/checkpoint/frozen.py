"""A run's frozen parameters, where they are most of its model. They are stored once, beside its checkpoints.

A save compares them with those that the newest checkpoint names, under whatever plan that was saved, and names the same
files again. So a file here is never changed, and is deleted only once no checkpoint names it.
"""

import math
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from dscc.runtime.checkpoint.format.folder import newest
from dscc.runtime.checkpoint.format.index import FROZEN, Contents, read_index
from dscc.runtime.checkpoint.format.shards import Reader
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.spec.boxes import Box
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.layout import Layout
from dscc.runtime.spec.manifest.manifest import Manifest

_FILE = re.compile(r"[0-9]+-[0-9]+-[0-9]+\.safetensors")


def frozen_base(manifest: Manifest) -> dict[str, Layout]:
    """Empty if most of the model trains. Little would be saved then, and a checkpoint by itself is complete."""
    frozen = {x.name: x for x in manifest.parameters if not x.trainable and 0 not in x.shape}
    trained = sum(math.prod(x.shape) for x in manifest.parameters if x.trainable)
    return frozen if 0 < trained <= sum(math.prod(x.shape) for x in frozen.values()) else {}


def stored_before(
    folder: Path, layouts: Collection[Layout], pieces: Iterable[tuple[Layout, Box, Tensor]], mesh: Mesh
) -> Contents | None:
    """What the newest checkpoint names of these parameters, if it is intact and has the values of a rank's `pieces`."""
    checkpoint = newest(folder)
    if not checkpoint:
        return None
    with suppress(DsccError):  # What is damaged is written anew.
        index = read_index(checkpoint)
        files = {name: file for name, file in index.contents.files.items() if name.startswith(f"{FROZEN}/")}
        values = {name: x for name, x in index.contents.values.items() if x.pieces and x.pieces[0].file in files}
        if {name: (x.shape, x.dtype) for name, x in values.items()} != {x.name: (x.shape, x.dtype) for x in layouts}:
            return None
        reader = Reader(checkpoint, index)
        reader.verify(sorted(files)[mesh.rank :: mesh.plan.world])
        for layout, box, held in pieces:
            stored = torch.empty(held.shape, dtype=held.dtype)
            reader.fill(stored, box, values[layout.name])
            if not torch.equal(stored, held.cpu()):
                return None
        return Contents(files, values)
    return None


def new_stem(folder: Path) -> str:
    """What the names of further files can start with, from the run's `folder` on."""
    (folder / FROZEN).mkdir(exist_ok=True)
    return next(f"{FROZEN}/{number}" for number in count() if not any((folder / FROZEN).glob(f"{number}-*")))


def remove_unused(folder: Path) -> None:
    """A checkpoint counts under any name. While one cannot be read, all files stay."""
    with suppress(DsccError):
        files = [file for file in (folder / FROZEN).glob("*") if _FILE.fullmatch(file.name)]
        checkpoints = {file.parent for file in folder.glob("*/weights-*.safetensors")} if files else ()
        used = {name for checkpoint in checkpoints for name in read_index(checkpoint).contents.files}
        for file in files:
            if f"{FROZEN}/{file.name}" not in used:
                file.unlink()

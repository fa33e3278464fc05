"""The safetensors files of a checkpoint."""

import os
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from dscc.runtime.checkpoint.format.checksums import joined, measure, stretches_of
from dscc.runtime.checkpoint.format.index import FROZEN, File, Index, Piece, Stored, damaged
from dscc.runtime.spec.boxes import Box, box_of, positions, sizes
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.drafts import sync
from dscc.runtime.tensors.dtypes import dtype_name, dtype_of
from dscc.runtime.tensors.files import FileTensor, tensors_in
from dscc.runtime.tensors.parts import put

SHARD_BYTES = 2**30
"""A file is closed at this size, which bounds the copies that a rank keeps on the host."""


class Writer:
    """Writes pieces to files of about a shard each. `files` describes those that are on the disk."""

    def __init__(self, folder: Path, stem: str, files: dict[str, File], *, copies: bool = True) -> None:
        """Without `copies`, each tensor that is added must be a `host_copy` already."""
        self._folder, self._stem, self._files, self._copies = folder, stem, files, copies
        self._pending: dict[str, Tensor] = {}
        self._bytes = self._count = 0

    def add(self, label: str, shape: tuple[int, ...], box: Box, values: Tensor) -> Stored:
        if self._bytes + values.nbytes > SHARD_BYTES:
            self.flush()
        key = f"{label}#{len(self._pending)}"
        self._pending[key] = host_copy(values) if self._copies else values
        self._bytes += values.nbytes
        return Stored(shape, dtype_name(values.dtype), (Piece(self._name, key, box),))

    def flush(self) -> None:
        if self._pending:
            save_tensors(self._pending, self._folder / self._name)
            self._files[self._name] = measure(self._folder / self._name)
            self._pending, self._bytes, self._count = {}, 0, self._count + 1

    @property
    def _name(self) -> str:
        return f"{self._stem}-{self._count}.safetensors"


def host_copy(values: Tensor) -> Tensor:
    return values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    # safetensors renames a private temporary file into place, which others on a shared disk could not read.
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, {"format": "pt"})
    file.chmod(mode)
    sync(file)


def save_bytes(content: bytes, file: Path) -> File:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    sync(file)
    return File(len(content), zlib.crc32(content))


class Reader:
    def __init__(self, folder: Path, index: Index) -> None:
        self.folder, self.index = folder, index
        self._headers: dict[str, dict[str, FileTensor]] = {}

    def verify(self, files: Collection[str]) -> None:
        """`measured` and `check` in one process."""
        self.check(files, self.measured(files, 0, 1))

    def measured(self, files: Iterable[str], rank: int, world: int) -> list[tuple[str, File]]:
        """The measures of a rank's share of the bytes of `files`."""
        found = []
        for stretch in stretches_of({name: self.index.contents.files[name] for name in files}, rank, world):
            with self._reading(stretch.name):
                self._require_size(stretch.name)
                found.append((stretch.name, measure(self._path(stretch.name), stretch.start, stretch.stop)))
        return found

    def check(self, files: Iterable[str], measures: Iterable[tuple[str, File]]) -> None:
        """Refuse a file that is not as it was written, or that does not hold what the index says.

        `measures` are those of all ranks, in their order.
        """
        parts, expected = defaultdict(list), defaultdict(list)
        for name, part in measures:
            parts[name].append(part)
        for _, stored in self.index.contents.tensors():
            for piece in stored.pieces:
                expected[piece.file].append(piece)
        for name in files:
            with self._reading(name):
                self._require_size(name)
                if joined(parts[name]) != self.index.contents.files[name]:
                    raise damaged(self.folder, f"{name} has changed since it was written")
                for piece in expected[name]:
                    if self._tensor(piece).shape != sizes(piece.box):
                        raise damaged(self.folder, f"{piece.key} in {name} has another shape than the index says")

    def _path(self, name: str) -> Path:
        if not name.startswith(f"{FROZEN}/"):
            return self.folder / name
        # A checkpoint that is a link may lead out of its run's folder, or into it.
        runs = Path(os.path.abspath(self.folder)).parent, self.folder.resolve().parent
        if found := next((run / name for run in runs if (run / name).exists()), None):
            return found
        raise DsccError(
            f"the checkpoint {self.folder} has its frozen weights in {runs[0] / name}, and there is no such file",
            f"copy the folder {FROZEN} of its run beside it",
        )

    def _require_size(self, name: str) -> None:
        file, want = self._path(name), self.index.contents.files[name]
        size = file.stat().st_size
        if size != want.size:
            raise damaged(self.folder, f"{name} has {size} bytes, and was written with {want.size}")
        if not file.is_file():
            raise damaged(self.folder, f"{name} has changed since it was written")

    @torch.no_grad()
    def fill(self, target: Tensor, box: Box, stored: Stored) -> None:
        """Read the elements of `box` into `target`, which has its sizes."""
        for piece in stored.pieces:
            there = positions(box, piece.box)
            if there is not None:
                put(target, positions(piece.box, box) or {}, self._read(piece, there))

    def unsharded(self, name: str) -> Tensor:
        stored = self.index.contents.values[name]
        tensor = torch.empty(stored.shape, dtype=dtype_of(stored.dtype))
        self.fill(tensor, box_of(stored.shape), stored)
        return tensor

    def _read(self, piece: Piece, selection: dict[int, Any]) -> Tensor:
        with self._reading(piece.file):
            return self._tensor(piece).read(selection)

    def _tensor(self, piece: Piece) -> FileTensor:
        if piece.file not in self._headers:
            self._headers[piece.file] = tensors_in(self._path(piece.file))
        if piece.key not in self._headers[piece.file]:
            raise damaged(self.folder, f"cannot read {piece.file}: it does not contain the tensor {piece.key}")
        return self._headers[piece.file][piece.key]

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise damaged(self.folder, f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error

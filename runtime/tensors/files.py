"""Parts of the tensors in a safetensors file, without reading the rest.

safetensors' own slices come from a mapping of the file, of which the kernel reads far more than is touched.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from dscc.runtime.spec.layout import Runs, Selection, selected_shape
from dscc.runtime.tensors.parts import select

SHORTEST_READ = 512
"""In bytes. Rows that would be read in shorter pieces are read whole, which is faster."""
_OPENED = ContextVar[set[Path]]("opened")


@dataclass(frozen=True)
class FileTensor:
    file: Path
    stamp: tuple[int, int]
    """The file's size and time when `offset` was read from it."""
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, selection: Selection) -> Tensor:
        """The selected elements, in memory of their own."""
        by_seeking = self._worth_seeking(selection)
        result = torch.empty(selected_shape(self.shape, by_seeking), dtype=self.dtype, device="cpu")
        if result.numel():
            self._fill(result.view(-1).view(torch.uint8).numpy().data, self._stretches(by_seeking))
        rest = {dim: runs for dim, runs in selection.items() if dim not in by_seeking and self._cuts(dim, runs)}
        return select(result, rest).clone(memory_format=torch.contiguous_format) if rest else result

    def head(self, count: int) -> bytes:
        """The bytes of the tensor's first `count` elements."""
        data = bytearray(min(count, math.prod(self.shape)) * self.dtype.itemsize)
        self._fill(memoryview(data), [(self.offset, len(data))])
        return bytes(data)

    def _cuts(self, dim: int, runs: Runs) -> bool:
        return runs != ((0, self.shape[dim]),)

    def _step(self, dim: int) -> int:
        """The bytes from one index of `dim` to the next."""
        return math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize

    def _worth_seeking(self, selection: Selection) -> dict[int, Runs]:
        chosen, pieces = dict[int, Runs](), 1
        for dim, size in enumerate(self.shape):
            runs = selection.get(dim, ((0, size),))
            count = sum(stop - start for start, stop in runs)
            if pieces > 1 and count * self._step(dim) < SHORTEST_READ * len(runs):
                break
            if self._cuts(dim, runs):
                chosen[dim] = runs
            pieces *= count
        return chosen

    def _stretches(self, selection: Selection) -> list[tuple[int, int]]:
        """The offset and the length of each read, in order."""
        if not selection:
            return [(self.offset, math.prod(self.shape) * self.dtype.itemsize)]
        last, rows = max(selection), np.array([self.offset], dtype=np.int64)
        for dim in range(last):
            indices = np.concatenate([np.arange(*run) for run in selection.get(dim, ((0, self.shape[dim]),))])
            rows = np.add.outer(rows, indices * self._step(dim)).ravel()
        step = self._step(last)
        return [(row + start * step, (stop - start) * step) for row in rows.tolist() for start, stop in selection[last]]

    def _fill(self, target: memoryview, stretches: list[tuple[int, int]]) -> None:
        with self.file.open("rb", buffering=0) as stream:
            if _stamp(stream.fileno()) != self.stamp:
                raise OSError("the file has changed since it was opened")
            filled = 0
            for offset, length in stretches:
                end = filled + length
                while filled < end:  # One call reads at most 2 GiB.
                    count = os.preadv(stream.fileno(), [target[filled:end]], offset)
                    if not count:
                        raise OSError("the file ends too soon")
                    filled, offset = filled + count, offset + count


@contextmanager
def noting_files() -> Iterator[set[Path]]:
    """The files that `tensors_in` opens within it."""
    opened = set[Path]()
    token = _OPENED.set(opened)
    try:
        yield opened
    finally:
        _OPENED.reset(token)


def tensors_in(file: Path) -> dict[str, FileTensor]:
    """The tensors of a safetensors file, of which only the header is read. Raises `OSError` or `SafetensorError`."""
    _OPENED.get(set()).add(file.absolute())
    # safetensors checks the header, and knows the dtypes. It does not tell the offsets.
    with file.open("rb") as stream, safe_open(file, framework="pt") as opened:
        stamp, length = _stamp(stream.fileno()), int.from_bytes(stream.read(8), "little")
        header, names = json.loads(stream.read(length)), opened.keys()
        mapped = {name: opened.get_tensor(name) for name in names}
        return {
            name: FileTensor(file, stamp, 8 + length + header[name]["data_offsets"][0], tuple(x.shape), x.dtype)
            for name, x in mapped.items()
        }


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns

"""The tensors and files of a checkpoint, as an export takes them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dscc.runtime.checkpoint.format.index import MODEL, Index
from dscc.runtime.checkpoint.format.shards import Reader
from dscc.runtime.checkpoint.model.privacy import public
from dscc.runtime.checkpoint.model.provenance import CONFIG
from dscc.runtime.checkpoint.model.stock import skeleton
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.tensors.dtypes import dtype_of


class Source:
    """A checkpoint's tensors by any of their names, as they are to be written."""

    def __init__(self, checkpoint: Path, index: Index, dtype: torch.dtype | None) -> None:
        self.index, self.is_stock = index, "class" in index.model and not index.model["changed"]
        dtypes = {name: dtype_of(x.dtype) for name, x in index.weights.items() if x.kind == "parameter"}
        self._half = next((x for x in dtypes.values() if x in (torch.bfloat16, torch.float16)), None)
        self._in_fp32 = {name for name, x in dtypes.items() if self._half and x is torch.float32}
        self._reader, self._dtype = Reader(checkpoint, self.index), dtype
        self._first = {name: first for first, weight in self.index.weights.items() for name in weight.names}
        self._merger: Any = None
        contents = self.index.contents
        self._own_files = [name for name in contents.files if name.startswith(f"{MODEL}/")]
        self._reader.verify({*self._own_files, *(x.file for stored in contents.values.values() for x in stored.pieces)})

    def files(self) -> dict[str, bytes]:
        return {x.removeprefix(f"{MODEL}/"): (self._reader.folder / x).read_bytes() for x in self._own_files}

    def state_dict_names(self) -> dict[str, str]:
        return {name: name for name, first in self._first.items() if self.index.weights[first].kind != "private"}

    def skeleton(self) -> Any:
        config = public({CONFIG: (self._reader.folder / MODEL / CONFIG).read_bytes()})[CONFIG]
        return skeleton(self.index.model["class"], config)

    def keep_in_fp32(self, names: Iterable[str]) -> None:
        self._in_fp32.update(self._first[name] for name in names)

    def merge(self, adapter: Mapping[str, Any], base: Any) -> None:
        try:
            from dscc.runtime.checkpoint.model.adapters import Merger
        except ImportError as error:
            raise DsccError(f"merging needs peft, which cannot be imported: {error}", "pip install peft") from error
        self._merger = Merger(adapter, self._reader.folder / MODEL, base, self._stored)

    def _stored(self, name: str) -> Tensor:
        return self._reader.unsharded(self._first[name])

    def identity(self, name: str) -> str:
        """Equal for names that have one value. Merging into one side of a tie ends it."""
        return f"{name}, merged" if self._merges(name) else self._first[name]

    def main_dtype(self) -> torch.dtype:
        return self._dtype or self._half or torch.float32

    def as_trained(self, name: str) -> Tensor:
        first = self._first[name]
        return self._reader.unsharded(first).to(dtype_of(self.index.weights[first].dtype))

    def read(self, name: str) -> Tensor:
        weight = self.index.weights[self._first[name]]
        value: Tensor = self._merger.merged(name) if self._merges(name) else self._stored(name)
        # A buffer, such as a rotary table, keeps its precision here as it does in training.
        is_cast = self._dtype and weight.kind == "parameter" and value.is_floating_point()
        dtype = torch.float32 if self._first[name] in self._in_fp32 else self._dtype
        result = value.to(dtype if is_cast else dtype_of(weight.dtype))
        if result.dtype is torch.float16 and (result.isinf() & value.isfinite()).any():
            raise DsccError(f"{name} has values that are too large for fp16", "export in bf16 or fp32")
        return result

    def _merges(self, name: str) -> bool:
        return bool(self._merger and self._merger.changes(name))

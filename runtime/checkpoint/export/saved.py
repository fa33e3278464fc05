"""Opens one checkpoint for export, or several for their mean."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from dscc.runtime.checkpoint.export.record import Record
from dscc.runtime.checkpoint.export.source import Source
from dscc.runtime.checkpoint.format.index import FROZEN, MODEL, Index
from dscc.runtime.checkpoint.format.shards import Reader
from dscc.runtime.checkpoint.model.provenance import ADAPTER
from dscc.runtime.spec.errors import DsccError


def saved_source(checkpoints: Mapping[Path, Index], module: str | None, dtype: torch.dtype | None) -> Source:
    """`checkpoints` begin with the newest, which gives the configs and the tokenizer."""
    newest, *earlier = readers = [Reader(folder, index) for folder, index in checkpoints.items()]
    record = Record(newest.index.model, _model_files(newest), newest.index.weights).of_module(module)
    for reader in earlier:
        _require_same_model(reader, newest)

    def is_shared(name: str) -> bool:
        stored = newest.index.contents.values[name]
        is_frozen = all(piece.file.startswith(f"{FROZEN}/") for piece in stored.pieces)
        return is_frozen and all(reader.index.contents.values[name] == stored for reader in earlier)

    shared = set(filter(is_shared, record.weights))
    for reader in readers:
        names = record.weights.keys() - (() if reader is newest else shared)
        reader.verify({piece.file for name in names for piece in reader.index.contents.values[name].pieces})
    return Source(record, [reader.unsharded for reader in readers], dtype, shared)


def _model_files(reader: Reader, suffix: str = "") -> dict[str, bytes]:
    names = [name for name in reader.index.contents.files if name.startswith(f"{MODEL}/") and name.endswith(suffix)]
    reader.verify(names)
    return {name.removeprefix(f"{MODEL}/"): (reader.folder / name).read_bytes() for name in names}


def _require_same_model(reader: Reader, newest: Reader) -> None:
    def outline(one: Reader) -> dict[str, object]:
        values = one.index.contents.values
        tensors: dict[str, object] = {name: (x.names, values[name].shape) for name, x in one.index.weights.items()}
        configs = {name: _scaling(json.loads(content)) for name, content in _model_files(one, ADAPTER).items()}
        return tensors | configs

    ours, theirs = outline(reader), outline(newest)
    if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise DsccError(
            f"{reader.folder} and {newest.folder} are of different models: they differ in {differing[0]}",
            "average fewer checkpoints, or move the other run's away",
        )


def _scaling(config: Mapping[str, object]) -> list[object]:
    """What an adapter's tensors mean, beyond their shapes."""
    return [config.get(field) for field in ("lora_alpha", "alpha_pattern", "use_rslora")]

"""What a folder says of its own files: in the `configs` of its data card, or in the index of `save_to_disk`."""

import glob
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dscc.runtime.data.reading.hub_sets import reading
from dscc.runtime.spec.errors import DsccError

_NO_OPTIONS = ("data_files", "data_dir", "default", "description", "version", "features")


@dataclass(frozen=True)
class Card:
    """One config. Its paths start at the card's folder."""

    directory: Path = Path()
    splits: Mapping[str, list[Path]] | None = None
    """None if it leaves them to the names of the files."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """How to parse the files, such as `field` or `sep`."""


def read_card(folder: Path, config: str | None) -> Card:
    if config is None and (saved := _saved_splits(folder)):
        return Card(splits=saved)
    configs, default = _configs(folder)
    name = config or default
    if name is None or name not in configs:
        fault = f"has no config {name}" if name else "has several configs"
        raise DsccError(f"{folder} {fault}", f"add :CONFIG to its name, with one of {', '.join(configs)}")
    entries = configs[name]
    directory = Path(entries.get("data_dir") or "")
    options = {key: value for key, value in entries.items() if key not in _NO_OPTIONS}
    if "data_files" not in entries:
        return Card(directory, None, options)
    with reading(f"the data card of {folder}") as datasets:
        patterns = datasets.data_files.sanitize_patterns(entries["data_files"])
    splits = {
        split: list(dict.fromkeys(file for pattern in each for file in _matches(folder, directory, pattern)))
        for split, each in patterns.items()
    }
    return Card(directory, splits, options)


def _saved_splits(folder: Path) -> dict[str, list[Path]]:
    """The files of each split, if `save_to_disk` wrote the folder."""

    def files_in(inner: str) -> list[Path]:
        state = json.loads((folder / inner / "state.json").read_bytes())
        return [Path(inner, entry["filename"]) for entry in state["_data_files"]]

    if (folder / "dataset_dict.json").is_file():
        with reading(f"the data set {folder}"):
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            return {split: files_in(split) for split in splits}
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        with reading(f"the data set {folder}"):
            return {"train": files_in("")}
    return {}


def _configs(folder: Path) -> tuple[Mapping[str, Mapping[str, Any]], str | None]:
    """All of them by name, and the name of the default."""
    file = folder / "README.md"
    text = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
    if text.lstrip().startswith("---") and "configs" in text:
        with reading(f"the data card {file}"):
            from datasets.utils.metadata import MetadataConfigs
            from huggingface_hub import DatasetCard

            if configs := MetadataConfigs.from_dataset_card_data(DatasetCard(text).data):
                return configs, configs.get_default_config_name()
    return {"default": {}}, "default"


def _matches(folder: Path, directory: Path, pattern: str) -> list[Path]:
    names = sorted(glob.glob(pattern, root_dir=folder / directory, recursive=True))
    return [directory / name for name in names if (folder / directory / name).is_file()] or [directory / pattern]

"""What is recorded of a model beside its tensors' values, for the whole model or for one of its modules."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from dscc.runtime.checkpoint.format.index import Weight
from dscc.runtime.checkpoint.model.provenance import ADAPTER, PARTS, PEFT_PREFIX
from dscc.runtime.spec.errors import DsccError, nearest

_OF_THE_WHOLE = ("class", "adapter", "parts")


@dataclass(frozen=True)
class Record:
    facts: Mapping[str, Any]
    files: Mapping[str, bytes]
    weights: Mapping[str, Weight]
    """By the name under which each is stored. Its `names` are those that it has in this model."""

    def of_module(self, path: str | None) -> Self:
        """The record that the module at `path` would have as a model of its own. None is the whole model."""
        if not path:
            files = {name: content for name, content in self.files.items() if not name.startswith(f"{PARTS}/")}
            return replace(self, files=files)
        self._require_module(path)
        own = self.facts.get("parts", {}).get(path, {"name": f"{self.facts['name']}.{path}"})
        facts = {key: x for key, x in self.facts.items() if key not in _OF_THE_WHOLE} | own | {"module": path}
        files = _inside(f"{own['folder']}/", self.files) if "folder" in own else {}
        if "adapter" not in self.facts:
            return replace(self, facts=facts, files=files, weights=self._renamed(lambda name: _moved(name, path)))
        adapter = _adapter_of_module(self.facts["adapter"], path)
        if not adapter["layers"]:  # peft has wrapped the whole, and has put no adapter here.
            names = {name: key for key, name in _inside(f"{path}.", self.facts["adapter"]["merged"]).items()}
            return replace(self, facts=facts, files=files, weights=self._renamed(names.get))
        files[ADAPTER] = _config_of_module(json.loads(self.files[ADAPTER]), adapter, own, path)
        weights = self._renamed(lambda name: _moved(name, path, PEFT_PREFIX))
        return replace(self, facts=facts | {"adapter": adapter}, files=files, weights=weights)

    def _require_module(self, path: str) -> None:
        names = self.facts["adapter"]["merged"] if "adapter" in self.facts else self._names()
        paths = dict.fromkeys(name[:end] for name in names for end, char in enumerate(name) if char == ".")
        if path not in paths:
            outermost = ", ".join([known for known in paths if "." not in known][:20])
            raise DsccError(
                f"{self.facts['name']} has no module {path!r} with weights",
                nearest(path, paths) or f"it has {outermost or 'none'}",
            )

    def _names(self) -> list[str]:
        return [name for weight in self.weights.values() for name in weight.names]

    def _renamed(self, rename: Callable[[str], str | None]) -> dict[str, Weight]:
        """Those that have a new name."""
        names = {stored: tuple(filter(None, map(rename, weight.names))) for stored, weight in self.weights.items()}
        return {stored: replace(self.weights[stored], names=own) for stored, own in names.items() if own}


def _moved(name: str, path: str, prefix: str = "") -> str | None:
    """What `name` is within the module at `path`, where names begin with `prefix`. None if it lies outside."""
    start = f"{prefix}{path}."
    return prefix + name.removeprefix(start) if name.startswith(start) else None


def _inside(start: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(start): entry for key, entry in entries.items() if key.startswith(start)}


def _adapter_of_module(adapter: Mapping[str, Any], path: str) -> dict[str, Any]:
    def moved(name: str) -> str | None:
        return _moved(name, path, PEFT_PREFIX)

    return {
        "name": adapter["name"],
        "keys": {new: moved(name) for key, name in adapter["keys"].items() if (new := moved(key))},
        "merged": {key: moved(name) for key, name in _inside(f"{path}.", adapter["merged"]).items()},
        "layers": _inside(f"{path}.", adapter["layers"]),
    }


def _config_of_module(config: dict[str, Any], adapter: Mapping[str, Any], own: Mapping[str, Any], path: str) -> bytes:
    """The config of an adapter of the whole model, for the module whose facts are `own`."""

    def local(pattern: str) -> str:
        return pattern.removeprefix("^").removeprefix(f"{path}.").removeprefix(rf"{path}\.")

    for field in ("modules_to_save", "target_parameters", "rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(entries := config.get(field), dict):
            config[field] = {local(key): entry for key, entry in entries.items()}
        elif entries and isinstance(entries[0], str):
            config[field] = [*map(local, entries)]
    layers = [name for name, layer in adapter["layers"].items() if layer or not config.get("target_parameters")]
    base, revision = own.get("base") or (None, None)
    kind = {"base_model_class": own["class"], "parent_library": "transformers"} if "class" in own else None
    changes = {"target_modules": layers, "base_model_name_or_path": base, "revision": revision, "auto_mapping": kind}
    changes |= dict.fromkeys(("task_type", "exclude_modules", "layers_to_transform", "layers_pattern"))
    return json.dumps(config | {field: x for field, x in changes.items() if field in config}).encode()

"""peft's adapters: their names in an adapter's file, and merging them one layer at a time."""

import copy
import re
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dscc.runtime.checkpoint.model.provenance import PEFT_PREFIX
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.hub import Repo
from dscc.runtime.system.patches import patched

_LAYERS: dict[type[nn.Module], Callable[..., nn.Module]] = {
    nn.Linear: lambda rows, columns, bias: nn.Linear(columns, rows, bias),
    nn.Embedding: lambda rows, columns, bias: nn.Embedding(rows, columns),
    Conv1D: lambda rows, columns, bias: Conv1D(columns, rows),
    nn.Conv1d: lambda rows, columns, *kernel, bias: nn.Conv1d(columns, rows, kernel, bias=bias),
    nn.Conv2d: lambda rows, columns, *kernel, bias: nn.Conv2d(columns, rows, kernel, bias=bias),
    nn.Conv3d: lambda rows, columns, *kernel, bias: nn.Conv3d(columns, rows, kernel, bias=bias),
}


def describe_adapter(model: Any, repo: Repo | None) -> tuple[dict[str, Any], bytes, nn.Module]:
    """The facts about a weightless PeftModel, its config, and its base model, which it loses and which is from `repo`.

    `keys` and `merged` lead from the names in an adapter's file, and in the base model, to those in a checkpoint.
    """
    if len(model.peft_config) > 1 or model.active_peft_config.is_prompt_learning:
        raise ValueError("only a single adapter that adds to layers can be exported by itself")
    name, state = model.active_adapter, model.state_dict(keep_vars=True)
    config = copy.deepcopy(model.peft_config[name])
    config.inference_mode = True
    if repo:
        config.base_model_name_or_path, config.revision = repo.name, repo.revision or config.revision
    # Without a task, peft finds the base's class by this.
    kind = type(model.get_base_model())
    mapping = None if config.task_type else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=mapping)
        content = Path(folder, peft.utils.CONFIG_NAME).read_bytes()
    names = {id(tensor): key for key, tensor in state.items()}
    own = peft.get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=False)
    keys = {key: names[id(tensor)] for key, tensor in own.items()}
    # peft would leave out a weight of the base that the user has unfrozen, but it does load one.
    taken = set(keys.values())
    keys |= {key: key for key, tensor in state.items() if tensor.requires_grad and names[id(tensor)] not in taken}
    layers = {path: _layer_facts(layer.get_base_layer()) for path, layer in _tuned(model).items()}
    places = {(id(part), key): f"{path}.{key}" for path, part in model.named_modules() for key in _own_tensors(part)}
    for part in [part for part in model.modules() if isinstance(part, ModulesToSaveWrapper)]:
        part.original_module = part.modules_to_save[name]  # What merging would leave there.
    # Even a hidden progress bar makes a semaphore, which a rank's exit leaves behind with a warning.
    with patched(peft.tuners.tuners_utils, "tqdm", lambda items, **options: items):
        base = model.unload()
    merged = {
        f"{path}.{key}".lstrip("."): places[id(part), key]
        for path, part in base.named_modules(remove_duplicate=False)
        for key in _own_tensors(part)
    }
    return {"name": name, "keys": keys, "merged": merged, "layers": layers}, content, base


def _own_tensors(module: nn.Module) -> list[str]:
    tensors = module._parameters | module._buffers
    return [key for key, x in tensors.items() if x is not None and key not in module._non_persistent_buffers_set]


def _layer_facts(layer: Any) -> dict[str, Any] | None:
    kind = next((kind for kind in _LAYERS if isinstance(layer, kind)), None)
    if kind is None:
        return None
    shape, has_bias = list(layer.weight.shape), getattr(layer, "bias", None) is not None
    return {"class": kind.__name__, "shape": shape, "bias": has_bias, "groups": getattr(layer, "groups", 1)}


def _tuned(model: nn.Module) -> dict[str, Any]:
    """The layers that have an adapter, without those inside another, by their paths in the base model."""
    found: dict[str, Any] = {}
    for path, part in model.named_modules():
        if isinstance(part, BaseTunerLayer) and not any(
            map(found.__contains__, _parents(path.removeprefix(PEFT_PREFIX)))
        ):
            found[path.removeprefix(PEFT_PREFIX)] = part
    return found


def _parents(name: str) -> list[str]:
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


class Merger:
    """Has peft merge each layer by itself, in a model that is otherwise on the meta device."""

    def __init__(self, facts: Mapping[str, Any], config_file: bytes, base: Any) -> None:
        """Without a `base`, a stand-in is made of the layers that have adapters."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, peft.utils.CONFIG_NAME).write_bytes(config_file)
            config = peft.PeftConfig.from_pretrained(folder)
        config.base_model_name_or_path, config.inference_mode, config.task_type = None, False, None
        if hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # Others compute with the weights.
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            base = base or _stand_in(facts["layers"], config)
            self._layers = _tuned(peft.get_peft_model(base, config, facts["name"]))
        if missed := facts["layers"].keys() - self._layers.keys():
            raise _cannot_merge(min(missed))

    def changes(self, name: str) -> bool:
        return self._path(name) is not None

    def parts(self, name: str) -> list[str]:
        """The checkpoint's tensors that `name` is merged from."""
        path = self._path(name) or ""
        return [f"{PEFT_PREFIX}{path}.{key}" for key in self._layers[path].state_dict()]

    def merged(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """The checkpoint's tensor `name` after merging, in fp32."""
        prefix = f"{PEFT_PREFIX}{self._path(name)}."
        layer = copy.deepcopy(self._layers[self._path(name) or ""])
        values = {key: read(prefix + key) for key in layer.state_dict()}
        # Copies, as peft merges in place.
        wide = {key: x.to(torch.float32, copy=True) if x.is_floating_point() else x for key, x in values.items()}
        layer.load_state_dict(wide, assign=True)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            for part in layer.modules():
                if isinstance(part, BaseTunerLayer) and not part.merged:
                    part.merge()
        merged: Tensor = layer.state_dict()[name.removeprefix(prefix)]
        return merged

    def _path(self, name: str) -> str | None:
        return next((path for path in _parents(name.removeprefix(PEFT_PREFIX)) if path in self._layers), None)


def _stand_in(layers: Mapping[str, Any], config: Any) -> nn.Module:
    root, builders = nn.Module(), {kind.__name__: build for kind, build in _LAYERS.items()}
    for path, facts in layers.items():
        if facts is None:
            raise _cannot_merge(path)
        *parents, name = path.split(".")
        parent = root
        for step in parents:
            parent = parent._modules.setdefault(step, nn.Module()) or parent
        parent._modules[name] = builders[facts["class"]](*facts["shape"], bias=facts["bias"])
    config.target_modules = "|".join(map(re.escape, layers))
    for option in ("modules_to_save", "layers_to_transform", "layers_pattern", "exclude_modules"):
        setattr(config, option, None)
    return root


def _cannot_merge(path: str) -> DsccError:
    return DsccError(
        f"dscc cannot merge the adapter of {path} without the model's code",
        "export the adapter, load it with peft, and call merge_and_unload()",
    )

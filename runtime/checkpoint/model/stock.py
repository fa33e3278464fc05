"""The model that `from_pretrained` builds from a config, and how another differs from it."""

import functools
import inspect
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dscc.runtime.spec.errors import DsccError

# These say where a model came from, or repeat what its class's name or the shapes of its weights say.
_NO_SETTINGS = {"training", "name_or_path", "loss_type", "vocab_size", "num_embeddings", "in_features", "out_features"}
# An export has these in its own files.
_NO_SETTINGS |= {"config", "generation_config", "all_tied_weights_keys"}


def stock_class(model: nn.Module) -> Any:
    """The model's class of transformers; for a user's subclass, the one that it extends. None if there is none."""
    import transformers

    kinds = (kind for kind in type(model).__mro__ if issubclass(kind, transformers.PreTrainedModel))
    kind = next(kind for kind in kinds if kind.__module__.startswith("transformers."))
    return kind if kind.forward is not nn.Module.forward and hasattr(transformers, kind.__name__) else None


def skeleton(class_name: str, config: bytes) -> Any:
    """The model that `from_pretrained` would build from a `config.json`, in fp32 on the meta device."""
    import transformers

    kind: Any = getattr(transformers, class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise DsccError(f"transformers {transformers.__version__} has no model {class_name}", "upgrade transformers")
    config_class: Any = kind.config_class
    fields = config_class._decode_special_floats(json.loads(config))
    with torch.device("meta"):
        return kind._from_config(config_class.from_dict(without_quantization(fields)), dtype=torch.float32)


def without_quantization(fields: Any) -> Any:
    """A config's fields for weights that are no longer quantised, as none that dscc trains on are."""
    if not isinstance(fields, dict):
        return fields
    return {key: without_quantization(x) for key, x in fields.items() if key != "quantization_config"}


def differences(model: nn.Module, stock: Any) -> Iterator[str]:
    """Says what `stock` would compute otherwise with the weights of `model`. `patches_in` finds changed code."""
    ours, theirs = _outline(model), _outline(stock)
    if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        yield f"{differing[0]} is not what the config builds"
        return
    _fill_private_buffers(stock)
    for path, part in stock.named_modules():
        own = model.get_submodule(path)
        for name in _settings(part):
            if not _is_alike(getattr(own, name, None), getattr(part, name)):
                yield f"{path}.{name} is not what the config gives".lstrip(".")


def _outline(model: nn.Module) -> dict[str, Any]:
    def library_class(part: nn.Module) -> str:
        return next(x.__name__ for x in type(part).__mro__ if x.__module__.startswith(("torch.", "transformers.")))

    classes = {path: library_class(part) for path, part in model.named_modules(remove_duplicate=False) if path}
    return classes | {name: tensor.shape for name, tensor in model.state_dict().items()}


def _fill_private_buffers(stock: Any) -> None:
    """Those outside the state dict, as `from_pretrained` computes them."""
    for tensor in stock.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for part in stock.modules():
        for name in part._non_persistent_buffers_set:
            if part._buffers.get(name) is not None:
                part._buffers[name] = torch.zeros_like(part._buffers[name], device="cpu")
    with torch.random.fork_rng(devices=[]):
        stock.initialize_weights()


def _settings(part: nn.Module) -> Iterator[str]:
    """The attributes that may decide what a module computes in evaluation, and that no export stores."""
    if isinstance(part, nn.modules.dropout._DropoutNd):
        return
    yield from part._non_persistent_buffers_set & part._buffers.keys()
    for name in vars(part).keys() - _NO_SETTINGS:
        is_for_training = "dropout" in name or "checkpointing" in name
        is_unused = name == "padding_idx" and not _reads_padding(type(part))
        if not (name.startswith("_") or is_for_training or is_unused):
            yield name


def _reads_padding(kind: type) -> bool:
    """Users give a built model's config a padding token. Most modules have no use for it, but some count from it."""
    methods = (x for name, x in vars(kind).items() if name != "__init__" and inspect.isfunction(x))
    return kind is not nn.Embedding and any("padding_idx" in inspect.unwrap(x).__code__.co_names for x in methods)


def _is_alike(ours: Any, theirs: Any) -> bool:
    ours, theirs = _plain(ours), _plain(theirs)
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        if ours.is_meta or theirs.is_meta:
            return True
        # Casting a model to 16 bits rounds its tables.
        return ours.shape == theirs.shape and torch.allclose(ours.cpu().float(), theirs.float(), 2**-7, 1e-6)
    if isinstance(ours, Tensor) or isinstance(theirs, Tensor):
        tensor, other = (ours, theirs) if isinstance(ours, Tensor) else (theirs, ours)
        return tensor.numel() == 1 and not tensor.is_meta and _is_alike(tensor.item(), other)
    if isinstance(ours, float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=2**-23)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_alike, ours, theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return all(_is_alike(ours[key], theirs[key]) for key in ours.keys() & theirs.keys())
    if isinstance(ours, functools.partial) and isinstance(theirs, functools.partial):
        return _is_alike(*((x.func, x.args, sorted(x.keywords.items())) for x in (ours, theirs)))
    if inspect.isroutine(ours) and inspect.isroutine(theirs):
        return all(getattr(ours, name, None) == getattr(theirs, name, None) for name in ("__module__", "__qualname__"))
    if isinstance(ours, torch.dtype) or isinstance(theirs, torch.dtype):  # `skeleton` has one of its own.
        return True
    if isinstance(ours, int | float | str) or isinstance(theirs, int | float | str):
        return bool(ours == theirs)
    return type(ours) is type(theirs)


def _plain(value: Any) -> Any:
    """NumPy's values as Python's or torch's."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.tensor(value.tolist()) if value.dtype.kind in "biuf" else value.tolist()
    return value

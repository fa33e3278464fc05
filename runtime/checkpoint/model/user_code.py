"""Finds the user's own code in a model of transformers. `from_pretrained` would build the model without it."""

import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dscc.runtime.checkpoint.model.bindings import is_rebound

_LIBRARIES = {"torch", "transformers", "kernels", "peft", "trl", "huggingface_hub", "accelerate", "deepspeed", "dscc"}
_MODELS, _FUNCTIONAL = "transformers.models.", "torch.nn.functional"
# These have no part in a forward pass.
_SETTING_UP = {"__init__", "__init_subclass__", "__repr__", "_init_weights", "extra_repr", "from_pretrained"}
_SETTING_UP |= {"generate", "prepare_inputs_for_generation", "reset_parameters", "save_pretrained"}


def patches_in(model: nn.Module) -> tuple[str, ...]:
    """Each overridden method, replaced function and hook, in words. A hand-written model has none."""
    if "transformers" not in sys.modules:  # Then it cannot have made the model.
        return ()
    is_wrapped = "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)
    base: Any = model.get_base_model() if is_wrapped else model  # type: ignore[operator]
    if not isinstance(base, sys.modules["transformers"].PreTrainedModel):
        return ()
    parts = list(model.modules())
    classes = dict.fromkeys(kind for part in parts for kind in type(part).__mro__)
    files = dict.fromkeys(kind.__module__ for kind in classes if _package(kind) in _LIBRARIES)
    attributes = [vars(part).get("config") for part in parts]
    configs = {id(config): config for config in attributes if hasattr(config, "model_type")}
    choices = {text for config in configs.values() for text in _texts(vars(config))}
    found = [
        *(patch for part in parts for patch in _in_module(part)),
        *(patch for kind in classes for patch in _in_class(kind)),
        *(patch for name in (*files, _FUNCTIONAL) for patch in _in_file(name, choices)),
    ]
    return tuple(dict.fromkeys(found))


def _in_module(part: nn.Module) -> Iterator[str]:
    kind, everywhere = type(part), torch.nn.modules.module
    hooks = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
    if any(map(_is_foreign, hooks)):
        yield f"{kind.__name__} has a forward hook"
    if any(map(_is_own, (*everywhere._global_forward_pre_hooks.values(), *everywhere._global_forward_hooks.values()))):
        yield "every module has a forward hook"
    for name, value in vars(part).items():
        method = getattr(kind, name, None)
        # A library may put a wrapper of the method itself there, as accelerate does.
        hides_method = inspect.isfunction(method) and (_is_foreign(value) or method not in _functions(value))
        if name not in _SETTING_UP and (hides_method or _is_own(value)):
            yield f"{kind.__name__}.{name} is replaced"


def _in_class(kind: type) -> Iterator[str]:
    """A method that a subclass only adds is never called by the library's code."""
    is_stock = _package(kind) in _LIBRARIES
    # transformers itself builds modules of other installed packages, such as timm's.
    is_patch = _is_foreign if is_stock or "transformers" in map(_package, kind.__mro__) else _is_own
    for name, value in vars(kind).items():
        is_called = is_stock or name == "forward" or any(name in vars(parent) for parent in kind.__mro__[1:])
        if is_called and name not in _SETTING_UP and (is_patch(value) or _is_borrowed(value, kind)):
            yield f"{kind.__name__}.{name} is {'replaced' if is_stock else 'not that of transformers'}"


def _in_file(module: str, choices: set[str]) -> Iterator[str]:
    """Among a file's functions, and the entries of its registries that a config chooses, such as an attention."""
    for name, value in vars(sys.modules[module]).copy().items():
        if _is_own(value) or _is_swapped(module, name, value):
            yield f"{module}.{name} is replaced"
        elif name.isupper() and isinstance(value, Mapping):
            chosen = sorted(key for key in choices if key in value)
            yield from (
                f"{name}[{key!r}] is not that of transformers" for key in chosen if _is_foreign_entry(value[key])
            )


def _is_swapped(module: str, name: str, value: object) -> bool:
    """Whether installed code has taken the place of what a model's file, or torch's functions, bind to `name`."""
    is_functional = module == _FUNCTIONAL
    if not callable(value) or not (is_functional or module.startswith(_MODELS)):
        return False
    # The engine's own stand-ins compute the same.
    if any(x.__globals__.get("__name__", "").startswith(("deepspeed.", "dscc.")) for x in _functions(value)):
        return False
    return is_rebound(sys.modules[module], name, value, _is_foreign(value), assigns_freely=not is_functional)


def _is_borrowed(value: object, kind: type) -> bool:
    """Whether a method was written for another of the libraries' modules, as after `A.forward = B.forward`."""
    if not inspect.isfunction(value) or not str(value.__module__).startswith((_MODELS, "torch.nn.modules.")):
        return False
    owner = value.__qualname__.rpartition(".")[0]
    owners = {(parent.__module__, parent.__qualname__) for parent in kind.__mro__}
    return owner.isidentifier() and (value.__module__, owner) not in owners


def _is_foreign_entry(value: object) -> bool:
    """A registry of activations gives modules."""
    return _is_foreign(value) or (isinstance(value, nn.Module) and _package(type(value)) not in _LIBRARIES)


def _texts(fields: Mapping[str, Any]) -> Iterator[str]:
    for value in fields.values():
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            yield from _texts(value)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_foreign(value: object) -> bool:
    """Whether it runs code from outside the libraries that make a model."""
    packages = (x.__globals__.get("__name__", "").partition(".")[0] for x in _functions(value))
    return _is_own(value) or any(package not in _LIBRARIES | sys.stdlib_module_names for package in packages)


def _is_own(value: object) -> bool:
    """Whether it runs code that is not installed. A model's file may import installed kernels by itself."""
    for function in _functions(value):
        module, file = function.__globals__.get("__name__", ""), function.__globals__.get("__file__")
        if module.partition(".")[0] not in _LIBRARIES and not (file and _is_installed(file)):
            return True
    return False


@functools.cache
def _is_installed(file: str) -> bool:
    path = Path(file).resolve()
    is_standard = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _functions(value: Any) -> Iterator[Any]:
    """The Python functions behind a callable. `functools.wraps` copies a function's names, but not its globals."""
    if inspect.isfunction(value):
        yield value
        yield from _functions(vars(value).get("__wrapped__"))
    elif isinstance(value, functools.partial):
        yield from _functions(value.func)
        yield from _functions(vars(value).get("__wrapped__"))
    elif inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        yield from _functions(value.__func__)
    elif isinstance(value, property):
        yield from _functions(value.fget)
    elif callable(value) and not isinstance(value, type) and inspect.isfunction(type(value).__call__):
        yield type(value).__call__

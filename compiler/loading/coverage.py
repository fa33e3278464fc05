"""Refuses stored weights that do not fit their model, where transformers would fill in random ones and go on.

A weight may start fresh only if the model that was stored never had it, as with a head for another task.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import _disable_current_modes
from transformers import PreTrainedModel, modeling_utils
from transformers.models.auto import modeling_auto

from dscc.compiler.deferred.skeleton import seeded
from dscc.runtime.rank.weights import listed, note_once, strays
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.patches import current, patched

_OTHER_SHAPES = "its weights must have the shapes that its config and the --arg values give"


@contextmanager
def checking_coverage(*, announce: bool) -> Iterator[None]:
    load = current(modeling_utils, "convert_and_load_state_dict_in_model")
    finalize = PreTrainedModel._finalize_model_loading
    stored_names: list[str] = []

    def load_and_remember(**options: Any) -> Any:
        stored_names[:] = options["state_dict"]
        return load(**options)

    def finalize_and_check(model: Any, load_config: Any, report: Any) -> Any:
        where = load_config.pretrained_model_name_or_path or "the state dict"
        if not load_config.ignore_mismatched_sizes and report.mismatched_keys:
            name, stored, wanted = min(report.mismatched_keys)
            raise DsccError(
                f"{name} has shape {tuple(stored)} in {where}, and {tuple(wanted)} in the model", _OTHER_SHAPES
            )
        report = finalize(model, load_config, report)
        state = model.state_dict()
        missing = {name for name in report.missing_keys if name in state and state[name].is_floating_point()}
        unused = set(report.unexpected_keys)
        if load_config.hf_quantizer:  # The scales of activations have no use once the weights are restored.
            unused = {name for name in unused if not name.endswith((".activation_scale", ".input_scale"))}
        if missing and not _may_start_fresh(model, _stored_config(model, load_config), missing, unused, stored_names):
            raise DsccError(
                f"{where} has no weights for {listed(missing)} of {type(model).__name__}",
                f"it holds {listed(unused)}, for which the model has no place" if unused else None,
                "store them under the model's names, or correct the config and the --arg values",
                "if those are meant to start fresh, load the model with transformers and save it again",
            )
        if lost := _lost(model, load_config, unused):
            raise DsccError(
                f"{where} holds {listed(lost)}, for which {type(model).__name__} has no place",
                "correct its config; to drop them, load it with transformers and save it again",
            )
        if announce and (fresh := missing | {name for name, _, _ in report.mismatched_keys}):
            note_once(f"{where} has no weights for {listed(fresh)} of {type(model).__name__}, so they start fresh")
        return report

    with (
        patched(modeling_utils, "convert_and_load_state_dict_in_model", load_and_remember),
        patched(PreTrainedModel, "_finalize_model_loading", staticmethod(finalize_and_check)),
    ):
        yield


def classes_for(config: Any) -> list[Any]:
    """The model classes that transformers has for this kind of config."""
    names = set[str]()
    for key, mapping in vars(modeling_auto).items():
        if key.startswith("MODEL_") and key.endswith("_MAPPING_NAMES"):
            entry = mapping.get(config.model_type, ())
            names.update([entry] if isinstance(entry, str) else entry)
    return [cls for cls in map(model_class, sorted(names)) if cls and isinstance(config, cls.config_class)]


def model_class(name: str) -> Any:
    cls = getattr(transformers, name, None)
    is_model = isinstance(cls, type) and issubclass(cls, PreTrainedModel) and cls.config_class is not None
    return cls if is_model else None


def on_meta(cls: Any, config: Any) -> Any:
    """The model of `config` on the meta device, or None if the class does not suit the config.

    It draws nothing from the RNG stream of the model being built.
    """
    with suppress(Exception), _disable_current_modes(), seeded(0), torch.device("meta"):
        return cls._from_config(copy.deepcopy(config))
    return None


def _stored_config(model: Any, load_config: Any) -> Any:
    """The one beside the weights, which the caller may have changed or replaced."""
    if where := load_config.pretrained_model_name_or_path:
        with suppress(OSError):
            return type(model.config).from_pretrained(where, **load_config.download_kwargs)
    return model.config


def _may_start_fresh(model: Any, stored: Any, missing: set[str], unused: set[str], names: Collection[str]) -> bool:
    config = copy.deepcopy(model.config)
    if hasattr(stored, "add_cross_attention"):  # An encoder that becomes a decoder takes on another task.
        config.add_cross_attention = stored.add_cross_attention
    wanted, claimed = _unprefixed(model, missing), stored.architectures or ()
    known = [cls for cls in map(model_class, claimed) if cls and isinstance(config, cls.config_class)]
    if any(wanted.isdisjoint(_names(other)) for cls in known if (other := on_meta(cls, config))):
        return True
    # The config names no class, or one for the new task. So the weights must show the class that was stored.
    body, is_claimed = _names(model.base_model), bool(known) or type(model).__name__ in claimed
    if is_claimed and not wanted.isdisjoint(body):
        return False
    head = _names(model) - body - wanted
    has_prefix = any(name.startswith(f"{model.base_model_prefix}.") for name in names)
    if not head and wanted.isdisjoint(body) and not (is_claimed and has_prefix):
        return True
    for other in filter(None, (on_meta(cls, config) for cls in classes_for(config))):
        its_head = _names(other) - _names(other.base_model)
        stored_head = its_head - _unprefixed(other, other.all_tied_weights_keys)
        if its_head and head <= its_head and stored_head <= head | unused and wanted.isdisjoint(_names(other)):
            return True
    return False


def _lost(model: Any, load_config: Any, unused: set[str]) -> set[str]:
    """Stored weights that belong in this model's layers, unless the caller has taken those out of the config."""
    parameters = (name for name, _ in model.named_parameters(remove_duplicate=False))
    found = strays(_unprefixed(model, unused), _unprefixed(model, parameters))
    if found and (as_stored := on_meta(type(model), _stored_config(model, load_config))):
        found -= _names(as_stored)
    return {name for name in unused if _unprefixed(model, [name]) <= found}


def _names(model: Any) -> set[str]:
    return _unprefixed(model, model.state_dict())


def _unprefixed(model: Any, names: Any) -> set[str]:
    """So that a body's weights have the same names with a head and without."""
    return {name.removeprefix(f"{model.base_model_prefix}.") for name in names}

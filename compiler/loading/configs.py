"""Sets the fields of a config so that those derived from them follow.

A field counts as derived if the config's class gives it the same value when it is left out.
"""

import copy
import dataclasses
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from dscc.runtime.spec import limits
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.patches import patched


def changed_dataclass(config: Any, changes: Mapping[str, Any], *, derive: bool) -> Any:
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.init}
    given = _independent(type(config), fields) if derive else fields
    return type(config)(**given | _outermost(fields, changes, derive=derive))


def changed_config(config: Any, changes: Mapping[str, Any], *, derive: bool) -> Any:
    """A copy of a transformers config. A nested field is named as in `text_config.hidden_size`."""
    changes = {config.attribute_map.get(name, name): value for name, value in changes.items()}
    if derive:  # Some fields, such as `partial_rotary_factor`, are read from their copy there.
        rope = getattr(config, "rope_parameters", None) or {}
        changes = {f"rope_parameters.{name}": value for name, value in changes.items() if name in rope} | changes
    own = _outermost(vars(config), changes, derive=derive)
    if isinstance(own.get("architectures"), str):
        own["architectures"] = [own["architectures"]]
    changed = copy.deepcopy(config)
    for name, value in own.items():
        setattr(changed, name, value)
    require_few_layers(changed)
    before = getattr(config, "num_hidden_layers", None)
    if before and (after := changed.num_hidden_layers) != before:
        # Fields such as `layer_types` have one entry for each layer.
        for name, entries in list(vars(changed).items()):
            if "layer" in name and name not in own and isinstance(entries, list) and len(entries) == before:
                setattr(changed, name, [entries[layer % before] for layer in range(after)])
    if derive:
        vars(changed).update(_following(config, changed, own))
    return changed


def field_names(config: Any) -> list[str]:
    """Of a config, or of the dataclass that is one. Those of a config or a dict within it have a dot."""
    if isinstance(config, dict):
        fields = {name: value for name, value in config.items() if isinstance(name, str) and name.isidentifier()}
        if "rope_type" in fields and "transformers" in sys.modules:  # Another type of rope has further ones.
            from transformers.modeling_rope_utils import RopeParameters

            fields = dict.fromkeys(RopeParameters.__annotations__) | fields
    elif is_transformers_config(type(config)):
        fields = {**vars(config), **dict.fromkeys(config.attribute_map), "label2id": None, "num_labels": None}
        fields = {name: value for name, value in fields.items() if not name.startswith("_")}
    elif dataclasses.is_dataclass(config):
        fields = {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config) if field.init}
    else:
        return []
    nested = (f"{name}.{inner}" for name, x in fields.items() if not isinstance(x, type) for inner in field_names(x))
    return [*fields, *nested]


def is_transformers_config(cls: type) -> bool:
    configs = sys.modules.get("transformers.configuration_utils")
    return configs is not None and issubclass(cls, configs.PreTrainedConfig)


def _outermost(fields: Mapping[str, Any], changes: Mapping[str, Any], *, derive: bool) -> dict[str, Any]:
    """`changes` without dots: a field whose own entries change is given whole."""
    own = {name: value for name, value in changes.items() if "." not in name}
    for part in dict.fromkeys(name.partition(".")[0] for name in changes if "." in name):
        inner = {name.partition(".")[2]: value for name, value in changes.items() if name.startswith(f"{part}.")}
        whole = own.get(part, fields.get(part)) or {}
        if isinstance(whole, dict):
            own[part] = whole | _outermost(whole, inner, derive=derive)
            if own[part].get("rope_type") == "default" and (unread := own[part].keys() - whole.keys()):
                raise DsccError(f"the default rope has no {min(unread)}", "set rope_type too, such as to yarn")
        else:
            change = changed_config if is_transformers_config(type(whole)) else changed_dataclass
            own[part] = change(whole, inner, derive=derive)
    return own


def require_few_layers(config: Any) -> None:
    if isinstance(layers := getattr(config, "num_hidden_layers", None), int) and layers > limits.LAYERS:
        raise DsccError(f"the model would have {layers:,} layers, and the limit is {limits.LAYERS:,}")


def _following(config: Any, changed: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The new values of the derived fields of `config`, when the others are as in `changed`."""
    cls, old, new = type(config), _public(config), _public(changed)
    independent = _independent(cls, old)
    if independent.keys() == old.keys():
        return {}
    with quietly():
        before = _built(cls, independent)
        after = _built(cls, {name: x for name, x in new.items() if name in independent or name in given})
    derived = (old.keys() & after.keys()) - given.keys()
    return {name: after[name] for name in derived if after[name] != before.get(name)}


def _independent(cls: type, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `fields` that `cls` must be given, to come out the same."""
    kept = dict(fields)
    with quietly(), suppress(Exception):  # A class may not take back what it has made of its arguments.
        whole = _built(cls, kept)
        for name in fields:
            rest = {key: value for key, value in kept.items() if key != name}
            with suppress(Exception):  # It is required, or the class rejects its own default.
                built = _built(cls, rest)
                if name in built and built == whole and built[name] == fields[name]:
                    kept = rest
    return kept


def _built(cls: type, fields: Mapping[str, Any]) -> dict[str, Any]:
    return _public(cls(**copy.deepcopy(dict(fields))))


def _public(config: Any) -> dict[str, Any]:
    names = vars(config) if hasattr(config, "__dict__") else [field.name for field in dataclasses.fields(config)]
    return {name: getattr(config, name) for name in names if not name.startswith("_")}


@contextmanager
def quietly() -> Iterator[None]:
    """Silences warnings and logs during a trial, as they would be about models that the user never asked for."""
    is_enabled = logging.Logger.isEnabledFor

    def only_if_critical(logger: logging.Logger, level: int) -> bool:
        return level > logging.ERROR and is_enabled(logger, level)

    with patched(logging.Logger, "isEnabledFor", only_if_critical), warnings.catch_warnings(action="ignore"):
        yield

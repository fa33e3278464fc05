"""Turn a DeepSpeed config into checked entries under dotted keys, and back."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from dscc.runtime.config.keys import OPEN_SECTIONS, RENAMED, RULES, SECTIONS, Ignored, Kept, Unsupported
from dscc.runtime.spec.errors import DsccError

AUTO = "auto"
_KINDS = {
    bool: "true or false",
    int: "a whole number, 0 or more",
    float: "a number, 0 or more",
    str: "a string",
    list: "a list",
    dict: "a section in braces",
}
_TEXT_FOR_A_FLAG = re.compile(r"(true|false)\s*($|[,}#/])", re.IGNORECASE)
_REMARK = re.compile(r"[_#/$]|(help|comments?|description|notes?)$", re.IGNORECASE)
_SWITCHES = ("enabled", "device", "deepcompile")


def flatten(config: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """The entries that training needs, each of the right type or "auto". What is dropped is added to `notes`."""
    entries: dict[str, Any] = {}
    for key, value in _leaves(config, "", notes):
        if key in entries:
            raise DsccError(f"the DeepSpeed config gives {key} twice, under its old name and its present one")
        if _is_kept(key, value, notes):
            entries[key] = checked(key, value)
    return entries


def nest(entries: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in entries.items():
        *path, name = key.split(".")
        section = config
        for part in path:
            section = section.setdefault(part, {})
        section[name] = value
    return config


def checked(key: str, value: Any) -> Any:
    """`value` as the type that `key` takes; 5e8 is a whole number."""
    _refuse_text_for_flags(key, value)
    rule = RULES.get(key, Kept())
    kind = object if isinstance(rule, Unsupported) else rule.kind
    if value == AUTO:
        return value
    if kind in (int, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**64
        if is_number and (kind is float or value == math.floor(value)):
            return kind(value)
    elif isinstance(value, kind):
        return value
    raise DsccError(f"{key} in the DeepSpeed config must be {_KINDS[kind]}, not {show(value)}")


def show(value: Any) -> str:
    """A value as the config would spell it, cut to fit in a message."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _leaves(section: Mapping[str, Any], prefix: str, notes: list[str]) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        key = prefix + name
        if key in RENAMED:
            notes.append(f"{key} is read as {RENAMED[key]}, its present name")
            key = RENAMED[key]
        if key == "zero_optimization" and isinstance(value, bool):
            notes.append(f"{key}: {show(value)} is read as stage {int(value)}")
            value = {"stage": int(value)}
        if value is None:
            continue
        if key not in SECTIONS:
            yield key, value
        elif isinstance(value, Mapping):
            yield from _leaves(value, f"{key}.", notes)
        else:
            raise DsccError(f"{key} in the DeepSpeed config must be {_KINDS[dict]}, not {show(value)}")


def _is_kept(key: str, value: Any, notes: list[str]) -> bool:
    match RULES.get(key):
        case Kept():
            return True
        case Ignored(why=why):
            checked(key, value)
            notes.append(f"{key} is ignored: {why}")
        case Unsupported(why=why, neutral=neutral):
            checked(key, value)
            if not (_is_off(value) if neutral is False else value in (neutral, AUTO)):
                way_out = "remove it" if neutral is False else f"remove it, or set it to {show(neutral)}"
                raise DsccError(f"{key} in the DeepSpeed config is not supported: {why}", way_out)
            notes.append(f"{key} is dropped, as it changes nothing")
        case None if key.rpartition(".")[0] in OPEN_SECTIONS:
            return True
        case None:
            if meant := _meant_key(key):
                raise DsccError(f"the DeepSpeed config has {key}, which DeepSpeed does not read", f"write {meant}")
            notes.append(f"{key} is ignored: it is not a key of DeepSpeed's")
    return False


def _is_off(value: Any) -> bool:
    if isinstance(value, Mapping):
        deciding = [value[switch] for switch in _SWITCHES if switch in value] or value.values()
        return all(map(_is_off, deciding))
    return not value or value in (AUTO, "none")


def _meant_key(key: str) -> str | None:
    """The real key of which `key` is a misspelling, or which it names in the wrong section."""
    section, _, name = key.rpartition(".")
    if _REMARK.match(name):
        return None
    real = [*RULES, *sorted(SECTIONS), *RENAMED]
    siblings = {other.rpartition(".")[2]: other for other in real if other.rpartition(".")[0] == section}
    close = get_close_matches(name.lower(), siblings, n=1, cutoff=0.8)
    close += [sibling for sibling in siblings if sorted(sibling) == sorted(name.lower())]
    misplaced = [other for other in (name, f"zero_optimization.{name}") if other in real]
    meant = [*(siblings[sibling] for sibling in close), *misplaced]
    return RENAMED.get(meant[0], meant[0]) if meant else None


def _refuse_text_for_flags(key: str, value: Any) -> None:
    if isinstance(value, Mapping):
        for name, item in value.items():
            _refuse_text_for_flags(f"{key}.{name}", item)
    elif isinstance(value, str) and (flag := _TEXT_FOR_A_FLAG.match(value)):
        raise DsccError(
            f"{key} in the DeepSpeed config is the text {show(flag[1])}, and to DeepSpeed any text means on",
            f"write {flag[1].lower()}, in lower case and without quotes",
        )

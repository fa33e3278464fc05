"""Read a DeepSpeed config, from a mapping or from a file as people keep them."""

import os
import re
from collections.abc import Mapping
from typing import Any

import hjson

from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.text_file import read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
_TOO_DEEP = f"the DeepSpeed config nests deeper than the limit of {MAX_DEPTH} levels"


def read_config(config: Mapping[str, Any] | str | os.PathLike[str] | None) -> dict[str, Any]:
    """A deep copy of `config`, or of the file that it names, as plain dicts and lists."""
    if config is None:
        return {}
    given = _parse(config) if isinstance(config, str | os.PathLike) else config
    if not isinstance(given, Mapping):
        raise DsccError(f"a DeepSpeed config is a mapping of keys to values, not a {type(given).__name__}")
    return dict(_copy(given, depth=0))


def _parse(path: str | os.PathLike[str]) -> Any:
    text = read_text(path, "DeepSpeed config", max_bytes=MAX_BYTES)
    name = os.fspath(path)
    try:
        return hjson.loads(text, object_pairs_hook=lambda pairs: _without_duplicates(pairs, name))
    except RecursionError:
        raise DsccError(_TOO_DEEP) from None
    except hjson.HjsonDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise DsccError(f"cannot read the DeepSpeed config {name}, {where}: {error.msg}", _hint(text)) from None
    except (IndexError, OverflowError, ValueError):
        # hjson raises these for an unclosed comment, and for numbers out of range.
        raise DsccError(f"cannot read the DeepSpeed config {name}: an unclosed comment, or a huge number") from None


def _hint(text: str) -> str | None:
    """To hjson a bare word is a string that runs to the end of the line, so the error is reported far from it."""
    word = re.search(r":\s*(True|False|None)\b", text)
    return f"{word[1]} is Python; JSON has true, false and null" if word else None


def _without_duplicates(pairs: list[tuple[str, Any]], name: str) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section:
            raise DsccError(f"the DeepSpeed config {name} gives {key} twice", "remove one of the two")
        section[key] = value
    return section


def _copy(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise DsccError(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key): _copy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item, depth + 1) for item in value]
    return value

"""Keeps credentials and this machine's paths out of the configs that go with a model."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

from dscc.runtime.spec.credentials import without_credentials

_PATH_NAME = re.compile(r"(^|_)(files?|paths?|dirs?|directory|folder|root|checkpoint|ckpt)$", re.IGNORECASE)
# Loaders take these for the place of a file, and find it by themselves without them.
_FOUND_AGAIN = re.compile(r"_?name_or_path|.*_file")
# These hold a model's words: a label may well be called "password".
_TEXT = ("id2label", "label2id", "chat_template", "added_tokens_decoder", "additional_special_tokens")


def without_paths(data: Any, name: str = "") -> Any:
    """JSON data, with each absolute local path cut to its last part."""
    if isinstance(data, dict):
        kept = (key for key, x in data.items() if not (_FOUND_AGAIN.fullmatch(str(key)) and _is_path(key, x)))
        return {key: without_paths(data[key], str(key)) for key in kept}
    if isinstance(data, list):
        return [without_paths(item, name) for item in data]
    return PurePosixPath(data).name if _is_path(name, data) else data


def _is_path(name: str, value: object) -> bool:
    """Tokens and labels may start with a slash too, as "/think" and "/m/09x0r" do."""
    if not isinstance(value, str):
        return False
    path = PurePosixPath(value.removeprefix("file://"))
    if not path.is_absolute():
        return False
    return bool(_PATH_NAME.search(name)) or (len(path.parts) > 2 and os.path.isdir(PurePosixPath(*path.parts[:2])))


def public(files: Mapping[str, bytes], *more: Callable[[Any], Any]) -> dict[str, bytes]:
    """`files`, whose configs have lost their credentials, and have gone through the functions `more`."""
    return {
        name: _changed(content, without_credentials, *more) if name.endswith("config.json") else content
        for name, content in files.items()
    }


def _changed(content: bytes, *changes: Callable[[Any], Any]) -> bytes:
    """A file that nothing changes in keeps its bytes."""
    try:
        before = after = json.loads(content)
    except ValueError:
        return content
    if not isinstance(before, dict):
        return content
    for change in changes:
        after = change(after) | {key: before[key] for key in _TEXT if key in before}
    return content if after == before else json.dumps(after, indent=2).encode() + b"\n"

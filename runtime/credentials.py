"""Tells credentials from settings, so that they stay out of all that is written or printed."""

import re
from typing import Any

_NAME = re.compile(
    r"(^|\W)(token|auth)$"
    r"|(api|access|secret|private|account|license|wandb|comet)[_-]?key(_id)?$"
    r"|(api|access|auth|bearer|hf|hub|refresh|secret|session)[_-]?token$"
    r"|(secret|password|passwd|passphrase|credentials?|authorization|cookie|connection_string)$",
    re.IGNORECASE,
)
# `pad_token` and `label_key` are settings, so under such a name the value decides.
_VAGUE_NAME, _RANDOM_TEXT = re.compile(r"(token|key)$", re.IGNORECASE), re.compile(r"(?=.*\d)[\w.~+/=-]{20,}")
_VALUE = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|^Bearer\s"
    r"|://[^/\s@:]*:[^/\s@]+@"  # A URL with a password, or a signed one.
    r"|[?&][\w-]{0,40}(token|key|sig|signature|secret|password)=",
    re.IGNORECASE,
)


def is_credential(name: str, value: object) -> bool:
    if not isinstance(value, str):
        return type(value) is int and bool(re.search(r"(password|passwd|api_?key)$", name, re.IGNORECASE))
    is_named_so = _NAME.search(name) or (_VAGUE_NAME.search(name) and _RANDOM_TEXT.fullmatch(value))
    return bool(value and (is_named_so or _VALUE.search(value)))


def without_credentials(data: Any, name: str = "") -> Any:
    """JSON data, with None for each credential. Libraries take that to mean the one in the environment."""
    if isinstance(data, dict):
        return {key: without_credentials(value, str(key)) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(without_credentials(item, name) for item in data)
    return None if is_credential(name, data) else data

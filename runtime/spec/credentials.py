"""Tells credentials from settings, so that they stay out of all that is written or printed."""

import re
from typing import Any

_NAME = re.compile(
    r"(^|[\W_])(auth|pass|pwd)$"
    r"|(api|access|secret|private|account|license|wandb|comet)[_-]?keys?(_id)?$"
    r"|(secret|password|passwd|passphrase|credential|authorization|cookie|connection_string)s?$",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"token$|(api|access|auth)[_-]?tokens$", re.IGNORECASE)
# A token may as well be one of a vocabulary, as in `pad_token="x"`, `image_token="<img>"` or `token="cls"`.
_SPECIAL = r"bos|eos|eot|pad|unk|cls|sep|mask|start|end|stop|first|last|mean|avg|max|none|auto"
_NAME_OF_A_WORD = re.compile(rf"(^|[\W_])({_SPECIAL})_token$", re.IGNORECASE)
_WORD = re.compile(rf"{_SPECIAL}|[<\[].*[>\]]|\W*", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w.~+/=-]{20,}")
_VALUE = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|\b(sk-|gh[opsu]_|github_pat_|glpat-|xox[bp]-)[\w-]{20,}|^Bearer\s"
    r"|https?://[^/\s@]+@|://[^/\s@:]*:[^/\s@]+@"  # A URL with a user or a password, or a signed one.
    r"|[?&][\w-]{0,40}(token|key|sig|signature|secret|password)=",
    re.IGNORECASE,
)


def is_credential(name: str, value: object) -> bool:
    """Whether `value` is a credential. Under a credential's name, a dict or a list is one as a whole."""
    if not value or isinstance(value, bool | float):
        return False
    if not isinstance(value, str):
        return bool(_NAME.search(name)) and (isinstance(value, dict | list | tuple) or len(str(value)) > 3)
    if _TOKEN.search(name) and not (_NAME_OF_A_WORD.search(name) or _WORD.fullmatch(value)):
        return True
    is_random_key = name.lower().endswith("key") and _RANDOM_TEXT.fullmatch(value)
    return bool(_NAME.search(name) or is_random_key or _VALUE.search(value))


def without_credentials(data: Any, name: str = "") -> Any:
    """JSON data, with None for each credential. Libraries take that to mean the one in the environment."""
    if is_credential(name, data):
        return None
    if isinstance(data, dict):
        return {key: without_credentials(value, str(key)) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(without_credentials(item, name) for item in data)
    return data

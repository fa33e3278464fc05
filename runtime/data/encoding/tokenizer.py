"""Finds and loads the tokenizer that a recipe names, and the chat template that a run names."""

import datetime
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.hub import Repo
from dscc.runtime.system.text_file import read_pieces

BYTES = "bytes"
"""In the place of a tokenizer's name: text is read as UTF-8 bytes."""
BYTE_VALUES = 256
_SPECIAL_TOKENS = 8
WAY_OUT = f"add --tokenizer with a hub name or a folder, or --tokenizer {BYTES} for UTF-8 bytes"


def today() -> str:
    return datetime.date.today().isoformat()


@dataclass(frozen=True)
class Templating:
    """How a run turns conversations into text."""

    template: str | None = None
    """Jinja source, in the place of the tokenizer's own."""
    date: str = field(default_factory=today)
    """The day that a template takes for today."""


def is_byte_vocabulary(vocab: int) -> bool:
    """Whether it has the values of a byte, and no more besides than a few special tokens."""
    return BYTE_VALUES <= vocab <= BYTE_VALUES + _SPECIAL_TOKENS


def pinned_tokenizer(text: str) -> str:
    """A spelling that names the same tokenizer from any working folder, and on any day."""
    if text == BYTES:
        return text
    path = Path(text).expanduser()
    if text and path.is_dir():
        return str(path.resolve())
    if not text or path.exists() or path.is_absolute() or text.startswith((".", "~")):
        raise DsccError(f"--tokenizer is {text!r}, which is no folder", "give the folder that its files were saved to")
    from huggingface_hub import resolve_revision

    repo = Repo.parse(text)
    try:
        return str(Repo(repo.name, resolve_revision(repo.name, revision=repo.revision).resolved))
    except Exception as error:  # The hub's client and its transport each have errors of their own.
        raise DsccError(f"cannot find the tokenizer {text}", _first_line(error), WAY_OUT) from error


def load_tokenizer(text: str) -> Any:
    """The tokenizer in a folder, or at `NAME@REVISION` on the hub, with its chat templates."""
    from transformers import AutoTokenizer

    repo = Repo.parse(text)
    try:
        tokenizer = AutoTokenizer.from_pretrained(repo.name, revision=repo.revision, trust_remote_code=False)
    except Exception as error:  # each tokenizer library has errors of its own, some of them a bare Exception
        raise DsccError(f"cannot load the tokenizer {text}", _first_line(error), WAY_OUT) from error
    # From a folder with a config and no tokenizer files, transformers builds a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise DsccError(f"{text} has no tokenizer files", WAY_OUT)
    return tokenizer


def template_source(text: str) -> str:
    """The Jinja source that `--chat-template` gives: itself, a file's, or that of a tokenizer's folder or hub name."""
    if _is_jinja(text):
        return text
    path = Path(text).expanduser()
    way_out = "give a file of Jinja, or the folder or the hub name of a tokenizer that has a chat template"
    if path.is_file():
        source = "".join(read_pieces(path, "chat template"))
        if not _is_jinja(source) or path.suffix.lower() == ".json":
            raise DsccError(f"{text} is no Jinja template", way_out)
        return source
    if not path.is_dir() and (text.count("/") != 1 or path.parent.exists() or path.suffix in (".jinja", ".j2")):
        raise DsccError(f"the chat template {text} does not exist", way_out)
    tokenizer = load_tokenizer(pinned_tokenizer(text))
    if not isinstance(tokenizer.chat_template, str):
        raise DsccError(f"{text} has {'more than one' if tokenizer.chat_template else 'no'} chat template", way_out)
    return tokenizer.chat_template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

"""Where the transformers models inside a module came from."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from dscc.compiler.loading.commits import Commits

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "*.model", "vocab.json", "vocab.txt")


def tokenizer_of(module: nn.Module, commits: Commits, *, by_learners: bool) -> str | None:
    """The tokenizer of the one model in `module` that takes tokens. None if there is none, or several that differ.

    With `by_learners`, that of a frozen one, such as a teacher, counts only if no other has one.
    """
    models = [(name, model) for name, model in _token_models(module) if _may_have_tokenizer(name)]
    learners = [(name, model) for name, model in models if any(x.requires_grad for x in model.parameters())]
    found = {commits.of_model(name) for name, _ in (learners if by_learners and learners else models)}
    return str(found.pop()) if len(found) == 1 else None


def commit_of(module: nn.Module, commits: Commits) -> str | None:
    """The hub's, if `module` itself came from there."""
    name = _name_or_path(module)
    return commits.of_model(name).revision if name and _is_hub_name(name) else None


def pin_adapters(module: nn.Module, commits: Commits) -> None:
    """peft records the name of an adapter's base, and its revision only if it is told."""
    if (peft := sys.modules.get("peft")) and isinstance(module, peft.PeftModel):
        for config in module.peft_config.values():
            config.revision = commit_of(module, commits) or config.revision


def _token_models(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    name, takes = _name_or_path(module), getattr(module, "main_input_name", None)
    if name and takes == "input_ids":
        yield name, module
    elif not (name and takes):  # The decoder of a speech or an image model is no reason to feed that model text.
        for child in module.children():
            yield from _token_models(child)


def _name_or_path(module: nn.Module) -> str | None:
    name: Any = getattr(getattr(module, "config", None), "name_or_path", None)
    return str(name) if name else None


def _may_have_tokenizer(name: str) -> bool:
    return _is_hub_name(name) or any(file for pattern in _TOKENIZER_FILES for file in Path(name).glob(pattern))


def _is_hub_name(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return not Path(name).is_dir()

"""Where a run's model and tokenizer come from. Their files are taken when the run starts, as they may change later."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from dscc.runtime.checkpoint.format.index import MODEL, Index
from dscc.runtime.checkpoint.model.tokenizer import local_folder, tokenizer_files, with_template
from dscc.runtime.program.compiled import CompiledProgram, example_like
from dscc.runtime.program.edits import is_edited, manifest_with_digests
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.hub import Repo

CONFIG, GENERATION, ADAPTER = "config.json", "generation_config.json", "adapter_config.json"
PROGRAM = "program"
"""The subfolder with the program that trained, where no other code computes the same."""
PARTS = "parts"
"""The subfolder with the files of each model of transformers or peft that a wrapper holds."""
PEFT_PREFIX = "base_model.model."
"""What peft puts before the names of the model that it wraps."""


def is_python_file(model: str) -> bool:
    """Whether an origin's `model` is one. The others are folders and hub names of transformers."""
    return model.endswith(".py") or model.rpartition(":")[0].endswith(".py")


def models_within(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost models of transformers and peft among the descendants of `module`, by their paths."""
    kinds = (("transformers", "PreTrainedModel"), ("peft", "PeftModel"))
    classes = tuple(getattr(sys.modules[package], name) for package, name in kinds if package in sys.modules)
    for name, child in module._modules.items():
        if isinstance(child, classes):
            yield prefix + name, child
        elif child is not None:
            yield from models_within(child, f"{prefix}{name}.")


def _names_in(model: Any) -> list[str]:
    named = (vars(part).get("name_or_path") for part in model.modules())
    return [name for name in named if name and isinstance(name, str)]


class Provenance:
    def __init__(self, program: CompiledProgram, read: Iterable[Path]) -> None:
        """The starting weights came from the files `read`."""
        self.program, self._recipe = program, program.manifest.recipe
        model, origin, tokenizer = self.model(), self._recipe.origin, self._recipe.tokenizer
        names = [] if model is None else _names_in(model)
        self.base = self.base_of(model) if names else None
        """What `from_pretrained` made the model from."""
        self.tokenizer = self._pinned(tokenizer) if tokenizer and tokenizer != "bytes" else None
        places = [*names, *map(str, read), *([self.tokenizer.name] if self.tokenizer else [])]
        places += [origin.model, origin.model.rpartition(":")[0]] if origin else []
        self.needs = {os.path.abspath(place) for place in places if os.path.exists(place)}
        """The files and folders that no export may replace."""
        self.tokenizer_files: dict[str, bytes] | None = None
        self.base_files: dict[str, bytes] | None = None
        """The base's processor; and its configs, if the model was opened by its name."""
        self._parts_files: dict[Repo, dict[str, bytes]] = {}
        self.fetch()
        for _, part in models_within(model) if len(set(names)) > 1 else ():
            self.files_of_part(part)

    def base_of(self, model: Any) -> Repo | None:
        """What `from_pretrained` made a model, or the first one within it, from."""
        return next(map(self._pinned, _names_in(model)), None)

    def files_of_part(self, part: Any) -> dict[str, bytes]:
        """The run's tokenizer with the processor of one of several models, or else that model's own tokenizer."""
        base, has_other = self.base_of(part), self._recipe.tokenizer is not None
        if base and base not in (self.base, self.tokenizer, *self._parts_files):
            with suppress(DsccError, OSError):
                self._parts_files[base] = tokenizer_files(base, processor_only=has_other)
        own = self.base_files if base == self.base else self._parts_files.get(base or Repo(""))
        own = {name: content for name, content in (own or {}).items() if name not in (CONFIG, GENERATION)}
        return own | (self.tokenizer_files or {}) if has_other or not own else own

    def model(self) -> Any:
        """A copy without weights, as it is now. None if the program leads to no model that can be copied."""
        with suppress(Exception):  # The user's attributes may refuse to be copied in any way.
            return self.program.model.module("")
        return None

    def fetch(self) -> None:
        """Take the files that are not here yet. A failure must not cost a checkpoint, so the export reports it."""
        base, tokenizer, origin = self.base, self.tokenizer, self._recipe.origin
        if tokenizer and self.tokenizer_files is None:
            with suppress(DsccError, OSError):
                self.tokenizer_files = with_template(tokenizer_files(tokenizer), self._recipe.chat_template)
        if base and self.base_files is None:
            with suppress(DsccError, OSError):
                # One that takes no tokens may have come with a tokenizer all the same, as Whisper does.
                has_other = self._recipe.tokenizer is not None
                files = {} if base == tokenizer else tokenizer_files(base, processor_only=has_other)
                if origin and not is_python_file(origin.model):
                    folder = local_folder(base, (CONFIG, GENERATION))
                    files |= {x: (folder / x).read_bytes() for x in (CONFIG, GENERATION) if (folder / x).is_file()}
                self.base_files = files

    def resume(self, checkpoint: Path, index: Index) -> None:
        """A run goes on needing what it needed, and keeps its tokenizer if that is nowhere else to be had."""
        self.needs.update(index.model.get("needs", ()))
        if self.tokenizer_files or self._recipe.tokenizer == "bytes":
            return
        names = (name.removeprefix(f"{MODEL}/") for name in index.contents.files if name.startswith(f"{MODEL}/"))
        kept = [name for name in names if name.partition("/")[0] not in (CONFIG, GENERATION, ADAPTER, PROGRAM, PARTS)]
        if kept and not index.model.get("lacks"):
            self.tokenizer_files = {name: (checkpoint / MODEL / name).read_bytes() for name in kept}

    @property
    def lacking(self) -> Repo | None:
        """The repository whose tokenizer or processor could not be fetched."""
        if self.tokenizer_files is not None:
            return None
        if self.tokenizer:
            return self.tokenizer
        is_by_name = self._recipe.origin and not is_python_file(self._recipe.origin.model)
        return self.base if is_by_name and self._recipe.tokenizer is None and self.base_files is None else None

    @cached_property
    def edited(self) -> list[str]:
        """The program's sources that a person has changed."""
        manifest = manifest_with_digests(self.program, self._again) if self._again else self.program.manifest
        codes = (*manifest.training, *manifest.evaluation)
        return sorted({code.file for code in codes if is_edited(code, self.program.sources[code.file])})

    @property
    def rewrites_graph(self) -> bool:
        """Whether the schedule rewrote the graph. Where nothing tells, a step that was a Python object may have."""
        recipe = self._again.manifest.recipe if self._again else self._recipe
        return recipe.steps is None if recipe.rewrites_graph is None else recipe.rewrites_graph

    @cached_property
    def _again(self) -> CompiledProgram | None:
        """A program of format 1 records neither edits nor its steps' effect, which compiling it again shows."""
        manifest = self.program.manifest
        if self._recipe.rewrites_graph is None:
            with suppress(DsccError):
                return self.program.model.compile_again(manifest, example_like(manifest.training[0]), manifest.dtype)
        return None

    def _pinned(self, text: str) -> Repo:
        """A folder by its absolute path, or a hub repository at the commit that the run read."""
        repo, origin = Repo.parse(text), self._recipe.origin
        if os.path.isdir(repo.name):
            return Repo(os.path.abspath(repo.name))
        known = [Repo(key.partition("@")[0], commit) for key, commit in origin.commits.items()] if origin else []
        known.append(Repo.parse(self._recipe.tokenizer or ""))
        return repo if repo.revision else next((other for other in known if other.name == repo.name), repo)

"""Holds all that transformers reads of a hub repository to one commit."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dscc.runtime.system.hub import Repo
from dscc.runtime.system.patches import current, patched

_WEIGHTS = (".safetensors", ".bin")


class Commits:
    """A revision stands for the commit that its first file came from, however the branch moves afterwards."""

    def __init__(self, recorded: Mapping[str, str]) -> None:
        self.pinned = dict(recorded)
        """By `NAME` or `NAME@REVISION`."""
        self._with_weights = set[Repo]()

    @contextmanager
    def pinning(self) -> Iterator[None]:
        from transformers.utils import hub

        fetch = current(hub, "cached_files")

        def fetch_pinned(path_or_repo_id: Any, filenames: list[str], **options: Any) -> Any:
            if os.path.exists(name := str(path_or_repo_id)):
                return fetch(path_or_repo_id, filenames, **options)
            key = _key(Repo(name, options.get("revision")))
            options["revision"] = self.pinned.get(key, options.get("revision"))
            files = fetch(name, filenames, **options)
            for file in map(Path, files or ()):
                commit = next(folder.name for folder in file.parents if folder.parent.name == "snapshots")
                self.pinned.setdefault(key, commit)
                if file.suffix in _WEIGHTS:
                    self._with_weights.add(Repo(name, commit))
            return files

        with patched(hub, "cached_files", fetch_pinned):
            yield

    def at(self, repo: Repo) -> Repo:
        """`repo` at its commit. A folder has none."""
        return Repo(repo.name, self.pinned.get(_key(repo)))

    def of_model(self, name: str) -> Repo:
        """Where a model with this `name_or_path` came from. It has no revision if several are possible."""
        if os.path.isdir(name):
            return Repo(os.path.realpath(name))
        loaded = {repo.revision for repo in self._with_weights if repo.name == name}
        read = {commit for key, commit in self.pinned.items() if key.partition("@")[0] == name}
        commits = loaded or read or _cached_with_weights(name)
        return Repo(name, commits.pop() if len(commits) == 1 else None)


def _key(repo: Repo) -> str:
    return repo.name if repo.revision == "main" else str(repo)


def _cached_with_weights(name: str) -> set[Any]:
    """For a model that was loaded before dscc saw it, as transformers leaves no commit on a model."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "snapshots")
    return {file.parent.name for file in snapshots.glob("*/*") if file.suffix in _WEIGHTS}

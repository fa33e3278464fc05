"""A data set on the Hugging Face hub, at one commit."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from dscc.runtime.spec.errors import DsccError

_SPELLING = re.compile(
    r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:@]+)(?=[:@]))?(:(?P<config>[\w.-]+))?(@(?P<last>[^:@]+))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class HubSet:
    """A data set on the hub. As text it is `NAME@COMMIT`, with an optional `:CONFIG` and `@SPLIT`."""

    name: str
    commit: str
    config: str | None
    split: str | None

    def __str__(self) -> str:
        config, split = self.config and f":{self.config}", self.split and f"@{self.split}"
        return f"{self.name}@{self.commit}{config or ''}{split or ''}"


def hub_name(spelling: str) -> str | None:
    """The `OWNER/NAME` in a spelling that has the form of a hub data set's."""
    parts = _SPELLING.fullmatch(spelling)
    return parts["name"] if parts else None


@cache
def pinned(spelling: str) -> HubSet:
    """What a spelling names now, and from now on in this process. A lone `@X` is a split, or else a revision."""
    parts = _SPELLING.fullmatch(spelling)
    assert parts
    name, revision, config, last = parts.group("name", "revision", "config", "last")
    if last and not revision and _COMMIT.fullmatch(last):
        return HubSet(name, last, config, None)
    with reading(f"the data set {name}"):
        found = HubSet(name, _commit(name, revision), config, last)
        if revision or not last or not (commit := _commit_if_any(name, last)):
            return found
        with builder_of(name, config, found.commit) as builder:
            is_split = last in (builder.config.data_files or ())
        return found if is_split else replace(found, commit=commit, split=None)


def _commit(name: str, revision: str | None) -> str:
    from huggingface_hub import resolve_revision

    return resolve_revision(name, repo_type="dataset", revision=revision).resolved


def _commit_if_any(name: str, revision: str) -> str | None:
    from huggingface_hub.errors import RevisionNotFoundError, RevisionResolutionError

    try:
        return _commit(name, revision)
    except (RevisionNotFoundError, RevisionResolutionError):
        return None


@contextmanager
def builder_of(name: str, config: str | None, commit: str | None, **options: Any) -> Iterator[Any]:
    """What `datasets` writes meanwhile is private, and goes afterwards. Nor can it serve an older copy from there."""
    import datasets

    with tempfile.TemporaryDirectory(prefix="dscc") as scratch:
        yield datasets.load_dataset_builder(name, config, revision=commit, cache_dir=scratch, **options)


@contextmanager
def reading(name: str) -> Iterator[Any]:
    """The `datasets` package, kept quiet. Whatever fails inside is a refusal."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield datasets
    except DsccError:
        raise
    except Exception as error:  # datasets, pyarrow, fsspec and the hub's client each have errors of their own
        raise DsccError(f"cannot read {name}", *str(error).strip().splitlines()[:3]) from error

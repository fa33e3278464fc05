"""Brings a saved program of an earlier format up to the present one, in memory.

A step is a pure function of the manifest's entries, as JSON has them, and of the sources by their files' names. It
keeps what a person has edited, and every line's number.
"""

from collections.abc import Callable
from typing import Any

Entries = dict[str, Any]
Sources = dict[str, str]
Step = Callable[[Entries, Sources], tuple[Entries, Sources]]


def migrated(entries: Entries, sources: Sources) -> tuple[Entries, Sources]:
    for version in range(entries["version"], len(_STEPS) + 1):
        entries, sources = _STEPS[version](entries, sources)
        entries = entries | {"version": version + 1}
    return entries, sources


def _from_format_1(entries: Entries, sources: Sources) -> tuple[Entries, Sources]:
    return entries, sources


_STEPS: dict[int, Step] = {1: _from_format_1}
"""By the version that each reads."""

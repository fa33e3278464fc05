"""Brings a saved program of an earlier format up to the present one, in memory.

A step is a pure function of the manifest's entries, as JSON has them, and of the sources by their files' names. It
keeps what a person has edited, and every line's number. One that rewrites a source with a digest gives it the
new digest only if it matched the old.
"""

import re
from collections.abc import Callable
from typing import Any

Entries = dict[str, Any]
Sources = dict[str, str]
Step = Callable[[Entries, Sources], tuple[Entries, Sources]]

UNLIKE_FORMAT_1 = re.compile(r"\b(self\.tp\.agree|count_in_bins|count_true|split_rows)\(")
"""What marks a class that format 1 wrote in another way, so that comparing the two cannot reveal an edit."""
_RENAMED_SINCE_FORMAT_1 = {
    "torch.ops.aten.histc.default": "dscc.runtime.moe_ops.count_in_bins",
    "F.scaled_dot_product_attention": "dscc.runtime.sdpa.scaled_dot_product_attention",
}


def migrated(entries: Entries, sources: Sources) -> tuple[Entries, Sources]:
    for version in range(entries["version"], len(_STEPS) + 1):
        entries, sources = _STEPS[version](entries, sources)
        entries = entries | {"version": version + 1}
    return entries, sources


def _from_format_1(entries: Entries, sources: Sources) -> tuple[Entries, Sources]:
    """It recorded neither the device nor its sources' digests, and called two ops that do not suit a GPU.

    Whether its model shifts labels was a guess, which only the model can put right.
    """
    if tokens := entries["recipe"]["tokens"]:
        entries = entries | {"recipe": entries["recipe"] | {"tokens": tokens | {"guessed": True}}}
    codes = {mode: [code | {"digest": None} for code in entries[mode]] for mode in ("training", "evaluation")}
    for old, new in _RENAMED_SINCE_FORMAT_1.items():
        if any(old in source for source in sources.values()):
            from dscc.runtime.source_edits import renamed  # Only now, as importing libcst takes long.

            sources = {file: renamed(source, old, new) for file, source in sources.items()}
    return entries | codes | {"device": None}, sources


_STEPS: dict[int, Step] = {1: _from_format_1}
"""By the version that each reads."""

"""Brings a saved program of an earlier format up to the present one, in memory.

A step is a pure function of the manifest's entries, as JSON has them, and of the sources by their files' names. It
keeps what a person has edited, and every line's number. One that rewrites a source with a digest gives it the
new digest only if it matched the old.
"""

from collections.abc import Callable
from functools import partial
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
    """It recorded neither the device nor its sources' digests, and counted with `histc` on floats."""
    codes = {mode: [code | {"digest": None} for code in entries[mode]] for mode in ("training", "evaluation")}
    renamed = partial(_renamed, old="torch.ops.aten.histc.default", module="dscc.runtime.moe_ops", new="count_in_bins")
    return entries | codes | {"device": None}, {file: renamed(source) for file, source in sources.items()}


def _renamed(source: str, *, old: str, module: str, new: str) -> str:
    """`source`, with `new` of `module` wherever it has the dotted name `old`."""
    if old not in source:
        return source
    import libcst as cst  # Only now, as it takes long and most programs need no rewriting.
    from libcst import matchers
    from libcst.helpers import get_full_name_for_node

    try:
        tree = cst.parse_module(source)
    except cst.ParserSyntaxError:  # Running it says where.
        return source
    is_old: Any = matchers.Attribute() & matchers.MatchIfTrue(lambda node: get_full_name_for_node(node) == old)
    tree = cst.ensure_type(matchers.replace(tree, is_old, cst.Name(new)), cst.Module)
    # The import shares the line of another, so that no line moves.
    imports = matchers.SimpleStatementLine([matchers.Import(), matchers.ZeroOrMore()])
    line: Any = next((line for line in tree.body if matchers.matches(line, imports)), None)
    if line is None:
        return source
    added = cst.ensure_type(cst.parse_statement(f"from {module} import {new}"), cst.SimpleStatementLine)
    return tree.with_deep_changes(line, body=[*line.body, *added.body]).code


_STEPS: dict[int, Step] = {1: _from_format_1}
"""By the version that each reads."""

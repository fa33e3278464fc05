"""Finds the modules that a path in a schedule means."""

import re
from collections.abc import Sequence

from dscc.runtime.spec.errors import nearest


def matching(path: str, modules: Sequence[str], under: str = "") -> list[str]:
    """The modules below `under` whose names end in the components of `path`, where `*` is any one component.

    After a leading dot, the path is the whole rest of the name.
    """
    parts = (r"[^.]+" if part == "*" else re.escape(part) for part in path.removeprefix(".").split("."))
    start = re.escape(f"{under}." if under else "") + ("" if path.startswith(".") else r"(.*\.)?")
    pattern = re.compile(start + r"\.".join(parts), re.DOTALL)
    return [module for module in modules if pattern.fullmatch(module)]


def alternatives(path: str, modules: Sequence[str], under: str = "") -> str | None:
    """What to tell someone whose `path` matched nothing."""
    if any(map(str.isdigit, path.split("."))):
        numbered = ".".join("*" if part.isdigit() else part for part in path.split("."))
        if found := matching(numbered, modules, under):
            return f"the model has {found[0]} to {found[-1]}"
    depth = path.count(".") + 1
    return nearest(path, (".".join(module.split(".")[-depth:]) for module in modules if module.startswith(under)))


def is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")

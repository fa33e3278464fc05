"""Whether a library's file still has, under a name, what its own statements put there."""

import ast
import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from torch import nn

_Definition = ast.FunctionDef | ast.ClassDef


def is_rebound(module: ModuleType, name: str, value: object, is_foreign: bool, *, assigns_freely: bool) -> bool:
    """`is_foreign` if `value` runs another package's code. A file that `assigns_freely` may assign it anything."""

    def explains(statement: ast.stmt) -> bool:
        if isinstance(statement, _Definition):
            return not is_foreign and (module.__name__, name) in _names(value)
        if isinstance(statement, ast.ImportFrom):
            return _imports(module, statement, name, value)
        mentioned = {getattr(node, key, None) for node in ast.walk(statement) for key in ("id", "attr")}
        return assigns_freely or (not is_foreign and any(own in mentioned for _, own in _names(value)))

    statements = _binders(module).get(name, [])
    return bool(statements) and not any(map(explains, statements))


def _imports(module: ModuleType, statement: ast.ImportFrom, name: str, value: object) -> bool:
    source = importlib.util.resolve_name("." * statement.level + (statement.module or ""), module.__package__)
    original = next(alias.name for alias in statement.names if name == (alias.asname or alias.name))
    return getattr(sys.modules.get(source), original, None) is value or (source, original) in _names(value)


def _names(value: Any) -> list[tuple[str, str]]:
    """The file and the name that it was defined with. `kernels` turns a function into a module that calls it."""
    inner = inspect.getclosurevars(type(value).forward).nonlocals.values() if isinstance(value, nn.Module) else ()
    return [(getattr(x, "__module__", ""), x.__name__) for x in (value, *inner) if hasattr(x, "__name__")]


@functools.cache
def _binders(module: ModuleType) -> dict[str, list[ast.stmt]]:
    binders: dict[str, list[ast.stmt]] = {}
    with suppress(OSError):  # It may be installed without its source.
        tree = ast.parse(inspect.getsource(module))
        for name, statement in _bindings(tree, is_global=True):
            binders.setdefault(name, []).append(statement)
    return binders


def _bindings(node: ast.AST, *, is_global: bool) -> Iterator[tuple[str, ast.stmt]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Global):
            yield from ((name, child) for name in child.names)
        elif is_global and isinstance(child, _Definition):
            yield child.name, child
        elif is_global and isinstance(child, ast.ImportFrom):
            yield from ((alias.asname or alias.name, child) for alias in child.names)
        elif is_global and isinstance(child, ast.Assign | ast.AnnAssign):
            names = (x for x in ast.walk(child) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))
            yield from ((x.id, child) for x in names)
        if not isinstance(child, ast.expr):
            yield from _bindings(child, is_global=is_global and not isinstance(child, _Definition))

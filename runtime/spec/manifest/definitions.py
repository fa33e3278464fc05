"""The top-level statements of an emitted source, with digests that ignore comments and layout."""

import ast
import copy
import hashlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Definition:
    first: int
    """The index of its first line."""
    end: int
    text: str
    digest: str
    is_import: bool = False


def digest_of(source: str) -> dict[str, str]:
    return {key: definition.digest for key, definition in definitions_in(source).items()}


def definitions_in(source: str) -> dict[str, Definition]:
    """The top-level definitions in order, by name. Each imported name counts as one. Raises `SyntaxError`."""
    lines, found = source.split("\n"), dict[str, Definition]()
    for statement in ast.parse(source).body:
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ()))) - 1
        end = statement.end_lineno or statement.lineno
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                single = copy.copy(statement)
                single.names = [alias]
                key = f"import {alias.asname or alias.name}"
                found[key] = Definition(first, end, ast.unparse(single), _digest(single), is_import=True)
        else:
            key = _name_of(statement) or _digest(statement)
            while key in found:
                key += " again"
            found[key] = Definition(first, end, "\n".join(lines[first:end]), _digest(statement))
    return found


def _name_of(statement: ast.stmt) -> str | None:
    match statement:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _digest(statement: ast.stmt) -> str:
    return hashlib.sha256(ascii(_plain(statement)).encode()).hexdigest()[:12]


def _plain(tree: object) -> object:
    """Unlike `ast.dump`, it leaves out the empty fields, which differ between releases of Python."""
    if isinstance(tree, ast.AST):
        fields = [(name, _plain(value)) for name, value in ast.iter_fields(tree) if value not in (None, [])]
        return type(tree).__name__, fields
    return [*map(_plain, tree)] if isinstance(tree, list) else tree

"""Reads a user's Python file and runs its statements as a module, beside its siblings."""

import __future__

import ast
import hashlib
import importlib
import linecache
import sys
import tokenize
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.util import module_from_spec, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from dscc.compiler.ir.frames import is_user_file

# The siblings that files imported. They are imported afresh, as they may have been edited or be another folder's.
_imported: set[str] = set()


class UserFile:
    """A Python file that need not be importable."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with tokenize.open(path) as file:
            self.text = file.read()
        self.tree = ast.parse(self.text, str(path))
        linecache.checkcache(str(path))
        packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
        if not packages and any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(self.tree)):
            packages = [path.parent]
        self._package = ".".join(folder.name for folder in reversed(packages))
        self._roots = [path.parent, *(folder.parent for folder in packages[-1:])]

    @cached_property
    def sources(self) -> list[Path]:
        """This file and the neighbours that it imports, however indirectly.

        They are read off the import statements, since what a run imports depends on what the process already has.
        """
        found = [self.path]
        for path in found:
            found += sorted({file for file in self._imports(path) if is_user_file(str(file))}.difference(found))
        return found

    def new_module(self) -> ModuleType:
        """An empty module for the file, registered so that `dataclasses`, `inspect` and `pickle` find it."""
        name = f"{self.path.stem.replace('.', '_')}_{hashlib.sha256(bytes(self.path)).hexdigest()[:8]}"
        spec = spec_from_file_location(f"{self._package}.{name}".lstrip("."), self.path)
        assert spec is not None
        module = sys.modules[spec.name] = module_from_spec(spec)
        tops = self._top_level_names()
        for stale in [name for name in _imported if name.partition(".")[0] in tops]:
            sys.modules.pop(stale, None)
        importlib.invalidate_caches()
        return module

    def run(self, statement: ast.stmt, module: ModuleType) -> None:
        """Runs one top-level statement in `module`, under its true file name and line numbers."""
        code = compile(ast.Module([statement], []), self.path, "exec", self._future_flags, dont_inherit=True)
        exec(code, vars(module))

    @contextmanager
    def siblings_first(self) -> Iterator[None]:
        """Puts the file's folder first on the import path. It then stays last, for imports made in `forward`."""
        roots = [str(root) for root in self._roots]
        before = set(sys.modules)
        sys.path[:0] = roots
        try:
            yield
        finally:
            for root in roots:
                sys.path.remove(root)
                if root not in sys.path:
                    sys.path.append(root)
            tops = self._top_level_names()
            _imported.update(name for name in set(sys.modules) - before if name.partition(".")[0] in tops)

    @cached_property
    def _future_flags(self) -> int:
        imports = [node for node in self.tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        return sum({getattr(__future__, alias.name).compiler_flag for node in imports for alias in node.names})

    def _top_level_names(self) -> set[str]:
        siblings = [(path, root) for path in self.sources[1:] for root in self._roots if path.is_relative_to(root)]
        return {path.relative_to(root).parts[0].removesuffix(".py") for path, root in siblings}

    def _imports(self, path: Path) -> Iterator[Path]:
        for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, prefix = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
                roots = path.parents[level - 1 : level] if level else self._roots
                for root in roots:
                    for alias in node.names:
                        yield from _files_along(root, f"{prefix}.{alias.name}".lstrip("."))


def _files_along(folder: Path, dotted: str) -> Iterator[Path]:
    """The files under `folder` that importing `dotted` runs."""
    for part in dotted.split("."):
        yield from filter(Path.is_file, (folder / f"{part}.py", folder / part / "__init__.py"))
        folder /= part

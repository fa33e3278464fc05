"""Finds where a model's code keeps the functions that it calls, so that a trace can put others there."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import nn

from dscc.compiler.ir.frames import is_installed, is_library_file
from dscc.runtime.system.patches import Owner, patched, unpatched


class References:
    """The globals, closures and attributes within reach of some modules and functions.

    Patching a function's own module is not enough, because `from ... import` and decorators keep it elsewhere.
    """

    def __init__(self, modules: Iterable[nn.Module], functions: Iterable[Any]) -> None:
        self._places = defaultdict[int, list[tuple[Owner, str]]](list)
        """Where each function is kept, by its `id`."""
        self._seen: set[int] = set()
        self._found: list[Any] = []
        """Kept alive, so that no other object takes an `id`."""
        self.enclosed_names: set[str] = set()
        """The strings that closures hold."""
        for module in modules:
            self._search_module(module, with_globals=True)
        for function in functions:
            self._search(function, with_globals=True)

    def add_namespace(self, names: dict[str, Any]) -> None:
        """Adds the entries of `names`, without what they lead to."""
        for name, value in list(names.items()):
            self._add_place(value, names, name)

    @contextmanager
    def replacing(self, replacements: Mapping[int, Any]) -> Iterator[None]:
        """Patches the references to functions, for this thread. `replacements` goes by the `id` of the original."""
        with ExitStack() as patches:
            for original, replacement in replacements.items():
                for owner, name in self._places.get(original, ()):
                    patches.enter_context(patched(owner, name, replacement))
            yield

    @contextmanager
    def patching(self, replacements: Mapping[tuple[ModuleType, str], Any]) -> Iterator[None]:
        """Patches functions in their own modules and in the references to them, for this thread."""
        by_original = {id(unpatched(getattr(*place))): replacement for place, replacement in replacements.items()}
        with ExitStack() as patches:
            for (module, name), replacement in replacements.items():
                patches.enter_context(patched(module, name, replacement))
            patches.enter_context(self.replacing(by_original))
            yield

    def _add_place(self, value: Any, owner: Owner, name: str) -> None:
        if callable(value):
            original = unpatched(value)
            self._found.append(original)
            self._places[id(original)].append((owner, name))

    def _is_new(self, item: Any) -> bool:
        known = id(item) in self._seen
        self._seen.add(id(item))
        return not known

    def _search_module(self, module: nn.Module, *, with_globals: bool) -> None:
        self._search_namespace(vars(module))
        for kind in filter(self._is_new, type(module).__mro__):
            for method in map(unpatched, list(vars(kind).values())):
                self._search(method.__func__ if type(method) is staticmethod else method, with_globals=with_globals)

    def _search_namespace(self, names: dict[str, Any]) -> None:
        if self._is_new(names):
            self.add_namespace(names)
            for value in list(names.values()):
                self._search(value, with_globals=False)

    def _search(self, item: Any, *, with_globals: bool) -> None:
        """The globals of an installed function are left out unless it is the model's, or all would be in reach."""
        item = unpatched(item)
        if issubclass(type(item), nn.Module):  # A decorator may make a module of a function.
            self._search_module(item, with_globals=False)
        if type(item) is not FunctionType:
            return
        inner = inspect.unwrap(item)
        for function in (x for x in (item, inner) if type(x) is FunctionType):
            file = function.__code__.co_filename
            if is_library_file(file):
                continue
            if with_globals or not is_installed(Path(file)):
                self._search_namespace(function.__globals__)
            for cell in filter(self._is_new, function.__closure__ or ()):
                self._search_cell(cell)

    def _search_cell(self, cell: CellType) -> None:
        with suppress(ValueError):  # It may be empty.
            value = cell.cell_contents
            if type(value) is str:
                self.enclosed_names.add(value)
            self._add_place(value, cell, "cell_contents")
            self._search(value, with_globals=False)

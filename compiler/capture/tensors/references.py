"""Finds where a model's code keeps the functions that it calls, so that a trace can put others there."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CellType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from dscc.compiler.ir.frames import is_installed, is_library_file

_STAND_INS = WeakKeyDictionary[Any, Any]()


def standing_for(real: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """A model that imports `function` while it is in the place of `real` keeps it, and means `real`."""
    _STAND_INS[function] = _real(real)
    return function


def _real(item: Any) -> Any:
    return _STAND_INS.get(item, item) if type(item) is FunctionType else item


class References:
    """The globals, closures and attributes within reach of some modules and functions.

    Patching a function's own module is not enough, because `from ... import` and decorators keep it elsewhere.
    """

    def __init__(self, modules: Iterable[nn.Module], functions: Iterable[Any]) -> None:
        self._places: list[tuple[Any, Callable[[Any], None]]] = []
        self._seen: set[int] = set()
        self.enclosed_names: set[str] = set()
        """The strings that closures hold."""
        for module in modules:
            self._search_module(module, with_globals=True)
        for function in functions:
            self._search(function, with_globals=True)

    def add_namespace(self, names: dict[str, Any]) -> None:
        """Only its own entries, without what they lead to."""
        self._places += ((x, partial(names.__setitem__, key)) for key, x in names.items() if callable(x))

    @contextmanager
    def replacing(self, replacements: Mapping[int, Any]) -> Iterator[None]:
        """`replacements` goes by the `id` of a function."""
        places = [(old, put) for old, put in self._places if id(_real(old)) in replacements]
        for old, put in places:
            put(replacements[id(_real(old))])
        try:
            yield
        finally:
            for old, put in places:
                put(old)

    def _is_new(self, item: Any) -> bool:
        known = id(item) in self._seen
        self._seen.add(id(item))
        return not known

    def _search_module(self, module: nn.Module, *, with_globals: bool) -> None:
        self._search_namespace(vars(module))
        for kind in filter(self._is_new, type(module).__mro__):
            for method in vars(kind).values():
                self._search(method.__func__ if type(method) is staticmethod else method, with_globals=with_globals)

    def _search_namespace(self, names: dict[str, Any]) -> None:
        if self._is_new(names):
            self.add_namespace(names)
            for value in list(names.values()):
                self._search(value, with_globals=False)

    def _search(self, item: Any, *, with_globals: bool) -> None:
        """The globals of an installed function are left out unless it is the model's, or all would be in reach."""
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
            self._places.append((value, partial(setattr, cell, "cell_contents")))
            self._search(value, with_globals=False)

"""What hand-written code can reach outside its modules: globals, closures, defaults and the attributes of classes."""

import dis
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from dscc.compiler.capture.state.snapshot import MISSING, Binding, Snapshot, attribute_binding
from dscc.compiler.ir.frames import cite_line, is_installed, is_library_file, is_user_file
from dscc.compiler.ir.graph import Line
from dscc.runtime.system.patches import unpatched

_PURE = {
    *("torch", "transformers", "einops", "dscc", "builtins", "math", "operator", "_operator", "functools"),
    *("collections", "contextlib", "copy", "dataclasses", "enum", "itertools", "typing", "warnings", "logging"),
}
"""The packages whose functions give the same answer on each run, as far as a graph can tell."""
_IDENTITY = {"id", "hash"}
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__annotate__", "__annotate_func__")


class Outside:
    """An installed package's globals are left out: they hold its loggers and registries, and no model's state."""

    def __init__(self, modules: Iterable[nn.Module], functions: Iterable[Any] = ()) -> None:
        self.bindings: list[Binding] = []
        self.may_vary = False
        """Whether the code calls something that may answer differently each time, such as a clock."""
        self.asks_identity = False
        self._functions: list[FunctionType] = []
        self._seen: set[Any] = set()
        for module in modules:
            self._search(module)
        for function in functions:
            self._search(function)

    def tells_apart(self) -> bool:
        """Whether the code might act differently for two modules that have equal attributes."""
        return self.asks_identity or self.may_vary or Snapshot(None, self.bindings).has_containers

    def line_of(self, name: str, ran: Collection[Line | None]) -> str | None:
        """Where the code sets `name`, or else uses it; in a function that has some line which `ran`, if possible."""
        found = []
        for code in (code for function in self._functions for code in _codes_in(function.__code__)):
            has_run = any(Line(code.co_filename, number) in ran for *_, number in code.co_lines() if number)
            for step in dis.get_instructions(code):
                if step.argval == name and step.positions and step.positions.lineno:
                    found.append((has_run, step.opname.startswith("STORE"), code.co_filename, step.positions.lineno))
        return cite_line(*max(found, key=lambda place: place[:2])[2:]) if found else None

    def _is_new(self, key: Any) -> bool:
        known = key in self._seen
        self._seen.add(key)
        return not known

    def _search(self, item: Any) -> None:
        if isinstance(item, str | int | float | None) or not self._is_new(id(item)):
            return
        if isinstance(item, MethodType | staticmethod | classmethod):
            self._search(item.__func__)
        elif isinstance(item, property):
            self._search(item.fget)
        elif isinstance(item, partial):
            for part in (item.func, *item.args, *item.keywords.values()):
                self._search(part)
        elif isinstance(item, FunctionType):
            self._search_function(item)
        elif isinstance(item, type):
            for kind in filter(_is_hand_written, item.__mro__):
                self._search_class(kind)
        elif isinstance(item, dict | list | tuple):
            parts = item.values() if isinstance(item, dict) else item
            for part in parts:
                self._search(part)
        elif isinstance(item, nn.Module) or _is_hand_written(type(item)):
            self._search(type(item))
            for name, value in getattr(item, "__dict__", {}).items():
                if name not in ("_modules", "_parameters", "_buffers"):
                    self._search(value)

    def _search_class(self, kind: type) -> None:
        if not self._is_new((id(kind), "class")):
            return
        for name, value in vars(kind).items():
            if name in _CONSTRUCTORS or name == "_abc_impl" or (name.startswith("__") and not callable(value)):
                continue
            self.bindings.append(attribute_binding(kind, name))
            self._search(unpatched(value))

    def _search_function(self, function: FunctionType) -> None:
        self._search(getattr(function, "__wrapped__", None))
        if not _is_own_file(function.__code__.co_filename):
            return
        self._functions.append(function)
        names = {name for code in _codes_in(function.__code__) for name in code.co_names}
        variables = {name for code in _codes_in(function.__code__) for name in _globals_of(code)}
        self.asks_identity |= not _IDENTITY.isdisjoint(variables)
        self.may_vary |= "open" in variables
        for name in sorted(variables):
            self._search_global(function.__globals__, name, names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._follow(Binding(name, partial(_content_of, cell), partial(setattr, cell, "cell_contents")), names)
        for default in (
            *(function.__defaults__ or ()),
            *(function.__kwdefaults__ or {}).values(),
            vars(function) or None,
        ):
            self._follow(Binding(function.__name__, partial(_itself, default)), names)

    def _search_global(self, namespace: dict[str, Any], name: str, names: set[str]) -> None:
        def put(value: Any) -> None:
            namespace.pop(name) if value is MISSING else namespace.update({name: value})

        if self._is_new((id(namespace), name)) or isinstance(namespace.get(name), ModuleType):
            self._follow(Binding(name, partial(namespace.get, name, MISSING), put), names)

    def _follow(self, binding: Binding, names: set[str]) -> None:
        """`names` are the attributes that the code may take of a module which it finds there."""
        self.bindings.append(binding)
        value = binding.read()
        if not isinstance(value, ModuleType):
            foreign = callable(value) and not isinstance(value, nn.Module) and not _is_hand_written(value)
            self.may_vary |= foreign and _package_of(value) not in _PURE
            self._search(value)
        elif not _is_own_file(getattr(value, "__file__", None) or __file__):
            self.may_vary |= value.__name__.partition(".")[0] not in _PURE
        elif self._is_new((id(value), frozenset(names))):
            for name in sorted(names & vars(value).keys()):
                self._search_global(vars(value), name, names)


def _itself(value: Any) -> Any:
    return value


def _content_of(cell: CellType) -> Any:
    with suppress(ValueError):  # It may be empty.
        return cell.cell_contents
    return MISSING


def _package_of(function: Any) -> str:
    return str(getattr(function, "__module__", None) or type(getattr(function, "__self__", None)).__module__).split(
        "."
    )[0]


@cache
def _is_own_file(path: str) -> bool:
    """Code that was typed at a prompt has no file."""
    if path.startswith("<"):
        return not path.startswith("<frozen")
    return is_user_file(path) and not is_installed(Path(path)) and not is_library_file(path)


def _is_hand_written(item: Any) -> bool:
    """For a function, or for a class by its methods. One without any is the user's unless a package has made it."""
    if isinstance(item, FunctionType):
        return _is_own_file(item.__code__.co_filename)
    if not isinstance(item, type):
        return isinstance(item, partial | MethodType) or _is_hand_written(type(item))
    methods = [x for x in vars(item).values() if isinstance(x, FunctionType) and x.__code__.co_filename[0] != "<"]
    if methods:
        return any(map(_is_hand_written, methods))
    module = sys.modules.get(item.__module__)
    return (
        module is None or module.__name__ == "__main__" or _is_own_file(getattr(module, "__file__", None) or __file__)
    )


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes_in(inner)


@cache
def _globals_of(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))

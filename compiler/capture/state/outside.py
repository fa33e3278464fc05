"""What hand-written code can reach outside its modules: globals, closures, defaults and the attributes of classes."""

import dis
import inspect
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from dscc.compiler.capture.state.authorship import is_callback, is_hand_written, is_own_file
from dscc.compiler.capture.state.bindings import MISSING, Binding, Namespace, Place, attribute_binding, entry_binding
from dscc.compiler.capture.state.native import parts_of
from dscc.compiler.capture.state.snapshot import Snapshot
from dscc.compiler.ir.frames import cite_line
from dscc.compiler.ir.graph import Line
from dscc.runtime.system.patches import unpatched

_PURE = {
    *("torch", "transformers", "einops", "dscc", "builtins", "math", "operator", "_operator", "functools"),
    *("collections", "contextlib", "copy", "dataclasses", "enum", "itertools", "typing", "warnings", "logging"),
}
"""The packages whose functions give the same answer on each run, as far as a graph can tell."""
_IDENTITY = {"id", "hash"}
_BY_NAME = {"setattr", "vars", "__dict__"}
"""The ways to set an attribute whose name is not in the code."""
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__annotate__", "__annotate_func__")


class Outside:
    """An installed package's globals are left out: they hold its loggers and registries, and no model's state."""

    def __init__(self, modules: Iterable[nn.Module], functions: Iterable[Any] = ()) -> None:
        self.places: list[Place] = []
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
        return self.asks_identity or self.may_vary or Snapshot(None, self.places).has_containers

    def line_of(self, name: str, ran: Collection[Line | None]) -> str | None:
        """Where the code sets `name`, or else uses it; in a function that has some line which `ran`, if possible."""
        uses = [*self._uses_of(name, ran)]
        return cite_line(*max(uses, key=lambda use: use[:2])[2:]) if uses else None

    def has_used(self, name: str, ran: Collection[Line | None]) -> bool:
        """Whether a function that has some line which `ran` uses `name`."""
        return any(has_run for has_run, *_ in self._uses_of(name, ran))

    def _uses_of(self, name: str, ran: Collection[Line | None]) -> Iterator[tuple[bool, bool, str, int]]:
        """For each: whether its function has run, whether it sets the name, and its file and line."""
        for code in (code for function in self._functions for code in _codes_in(function.__code__)):
            has_run = any(Line(code.co_filename, number) in ran for *_, number in code.co_lines() if number)
            for step in dis.get_instructions(code):
                if step.argval == name and step.positions and step.positions.lineno:
                    yield has_run, step.opname.startswith("STORE"), code.co_filename, step.positions.lineno

    def _is_new(self, key: Any) -> bool:
        known = key in self._seen
        self._seen.add(key)
        return not known

    def _search(self, item: Any) -> None:
        if isinstance(item, str | int | float | None) or not self._is_new(id(item)):
            return
        if is_callback(item):
            self._search_callback(item.__func__, item.__self__)
        elif isinstance(item, MethodType | staticmethod | classmethod):
            self._search(item.__func__)
        elif isinstance(item, property):
            self._search(item.fget)
        elif isinstance(item, partial):
            for part in (item.func, *item.args, *item.keywords.values()):
                self._search(part)
        elif isinstance(item, FunctionType):
            self._search_function(item)
        elif isinstance(item, type):
            for kind in filter(is_hand_written, item.__mro__):
                self._search_class(kind)
        elif isinstance(item, dict | list | tuple):
            parts = item.values() if isinstance(item, dict) else item
            for part in parts:
                self._search(part)
        elif isinstance(item, nn.Module | SimpleNamespace) or is_hand_written(type(item)):
            self._search(type(item))
            for name, value in getattr(item, "__dict__", {}).items():
                if name not in ("_modules", "_parameters", "_buffers"):
                    self._search(value)
        elif isinstance(item, Iterator):  # A generator's parts include its function.
            for part in parts_of(item):
                self._search(part)

    def _search_callback(self, method: FunctionType, owner: object) -> None:
        """Follows the attributes of `owner` that `method` names, and those that the methods among them do."""
        self._search(method)
        names = _names_of(getattr(inspect.unwrap(method), "__code__", method.__code__))
        for name in sorted(names):
            if not self._is_new((id(vars(owner)), name)):
                continue
            self._follow(entry_binding(vars(owner), name), names)
            member = inspect.getattr_static(type(owner), name, None)
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, FunctionType):
                self._search_callback(function, owner)

    def _search_class(self, kind: type) -> None:
        if not self._is_new((id(kind), "class")):
            return
        self.places.append(Namespace(kind))
        for name, value in vars(kind).items():
            if name in _CONSTRUCTORS or name == "_abc_impl" or (name.startswith("__") and not callable(value)):
                continue
            self.places.append(attribute_binding(kind, name))
            self._search(unpatched(value))

    def _search_function(self, function: FunctionType) -> None:
        self._search(getattr(function, "__wrapped__", None))
        if not is_own_file(function.__code__.co_filename):
            return
        self._functions.append(function)
        names = _names_of(function.__code__)
        variables = {name for code in _codes_in(function.__code__) for name in _globals_of(code)}
        self.asks_identity |= not _IDENTITY.isdisjoint(variables)
        self.may_vary |= "open" in variables
        if "globals" in variables:
            variables |= _strings_of(function.__code__)
            self._watch_globals(function.__globals__)
        for name in sorted(variables):
            self._search_global(function.__globals__, name, names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._follow(Binding(name, partial(_content_of, cell), partial(setattr, cell, "cell_contents")), names)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._follow(Binding(function.__name__, partial(_itself, default)), names)
        attributes = Namespace(vars(function))
        self.places.append(attributes)
        for name in attributes.entries():
            self._follow(attributes.binding(name), names)

    def _search_global(self, namespace: dict[str, Any], name: str, names: set[str]) -> None:
        if self._is_new((id(namespace), name)) or isinstance(namespace.get(name), ModuleType):
            self._follow(entry_binding(namespace, name), names)

    def _watch_globals(self, namespace: dict[str, Any]) -> None:
        """For code that may set any of them, by a name that it computes."""
        if self._is_new((id(namespace), Namespace)):
            self.places.append(Namespace(namespace, is_global=True))

    def _follow(self, binding: Binding, names: set[str]) -> None:
        """`names` are the attributes that the code may take of a module which it finds there."""
        self.places.append(binding)
        value = binding.read()
        if not isinstance(value, ModuleType):
            foreign = callable(value) and not isinstance(value, nn.Module) and not is_hand_written(value)
            self.may_vary |= foreign and _package_of(value) not in _PURE
            self._search(value)
        elif not is_own_file(getattr(value, "__file__", None) or __file__):
            self.may_vary |= value.__name__.partition(".")[0] not in _PURE
        elif self._is_new((id(value), frozenset(names))):
            if not _BY_NAME.isdisjoint(names):
                self._watch_globals(vars(value))
            for name in sorted(names):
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


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes_in(inner)


def _names_of(code: CodeType) -> set[str]:
    return {name for inner in _codes_in(code) for name in inner.co_names}


def _strings_of(code: CodeType) -> set[str]:
    return {constant for inner in _codes_in(code) for constant in inner.co_consts if isinstance(constant, str)}


@cache
def _globals_of(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))

"""The places for a value that are no entry of a container."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from dscc.runtime.system.patches import unpatched

MISSING: Any = object()


@dataclass(frozen=True)
class Binding:
    """A place for one value: a global, a class's attribute, a generator's state."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], None] = lambda value: None
    """What puts a value back, if that can be done."""

    def read(self) -> Any:
        """The value. A patch, which may be another thread's, is no change to it."""
        return unpatched(self.get())


class Namespace:
    """The attributes of a class or a function, or a file's globals, to which code may add any name."""

    def __init__(self, holder: type | dict[str, Any], *, is_global: bool = False) -> None:
        self._holder, self.is_global = holder, is_global
        self._first_names = frozenset(self.entries())

    def entries(self) -> dict[str, Any]:
        """Those that can be a model's state, which Python's own and imported modules are not."""
        holder = self._holder
        entries = (vars(holder) if isinstance(holder, type) else holder).copy()
        return {
            name: unpatched(value)
            for name, value in entries.items()
            if not (name.startswith("__") or issubclass(type(value), ModuleType))
        }

    def binding(self, name: str) -> Binding:
        holder = self._holder
        return attribute_binding(holder, name) if isinstance(holder, type) else entry_binding(holder, name)

    def added(self) -> Iterator[Binding]:
        """The bindings of the names that it has gained."""
        return (self.binding(name) for name in self.entries() if name not in self._first_names)


Place = Binding | Namespace


def attribute_binding(holder: object, name: str) -> Binding:
    def get() -> Any:
        return vars(holder).get(name, MISSING) if isinstance(holder, type) else getattr(holder, name, MISSING)

    def put(value: Any) -> None:
        delattr(holder, name) if value is MISSING else setattr(holder, name, value)

    return Binding(name, get, put)


def entry_binding(variables: dict[str, Any], name: str) -> Binding:
    def put(value: Any) -> None:
        variables.pop(name) if value is MISSING else variables.update({name: value})

    return Binding(name, partial(variables.get, name, MISSING), put)


def bindings_of(place: Place) -> Iterator[Binding]:
    return place.added() if isinstance(place, Namespace) else iter((place,))

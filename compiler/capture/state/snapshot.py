"""The Python state that can be reached from a model, to notice what has changed it and to put it back."""

import operator
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import repeat
from logging import Logger
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import nn

from dscc.compiler.capture.state.bindings import MISSING, Binding, Namespace, Place, attribute_binding, bindings_of
from dscc.compiler.capture.state.native import Position, is_unreadable, parts_of, state_of

_LEAVES = (str, bytes, int, float, type(None), torch.Tensor, type, ModuleType, FunctionType, Enum, Logger)
_PLAIN = frozenset((str, bool, int, float, type(None)))
"""The most common leaves, which are quicker to tell by their exact type."""
_CONTAINERS = frozenset((dict, OrderedDict, set))
_MUTABLE = (dict, list, deque, set)
_COLLECTIONS = (*_MUTABLE, tuple, frozenset)
_BUILT_IN = frozenset((*_COLLECTIONS, OrderedDict))
"""The collections that are taken to have no attributes."""


@dataclass(frozen=True)
class Change:
    name: str
    """Of the attribute or the variable, or of the one that leads to the container."""
    owner: object
    """The nearest object with that attribute; None for a variable."""
    old: Any
    new: Any
    holder: Any = None
    """The dict or the list that has changed, or None for a binding."""
    key: Any = MISSING


class Snapshot:
    def __init__(self, root: object, places: Iterable[Place] = ()) -> None:
        self._saved: list[tuple[Any, Any, str | None, object]] = []
        """Each container with a copy of it, and the name and the owner that lead to it. Attributes have no name."""
        self._bound: list[tuple[Binding, Any, object]] = []
        self._namespaces: list[tuple[Namespace, dict[str, Any]]] = []
        self.unreadable: list[tuple[str, object]] = []
        """The name and the owner of each object with a state that it cannot see, such as an extension's iterator."""
        self._seen = set[int]()
        self._pending: list[tuple[Any, str, object]] = [(root, "", None)]
        for place in places:
            if isinstance(place, Namespace):
                self._namespaces.append((place, place.entries()))
            for binding in bindings_of(place):
                self._bind(binding, None)
        while self._pending:
            item, name, owner = self._pending.pop()
            is_leaf = type(item) not in _CONTAINERS and isinstance(item, _LEAVES)
            if not is_leaf and (key := id(item)) not in self._seen:
                self._seen.add(key)
                self._enter(item, name, owner)

    def reaches(self, item: object) -> bool:
        return id(item) in self._seen

    @property
    def has_containers(self) -> bool:
        return bool(self._saved or self.unreadable) or any(type(old) is Position for _, old, _ in self._bound)

    def changed(self) -> bool:
        return any(_differs(now, before) for now, before, *_ in self._saved) or any(self._rebound())

    def changes(self) -> Iterator[Change]:
        """One for each entry of a mapping, for each other container as a whole, and for each binding."""
        for now, before, name, owner in self._saved:
            if not _differs(now, before):
                continue
            if not isinstance(now, dict):
                yield Change(name or "", owner, before, list(now), now)
                continue
            for key in {**before, **now}:
                old, new = before.get(key, MISSING), now.get(key, MISSING)
                if old is not new:
                    yield Change(str(key) if name in _BY_KEY else name or "", owner, old, new, now, key)
        yield from self._rebound()

    def restore(self) -> None:
        for now, before, *_ in self._saved:
            if _differs(now, before):
                now.clear()
                (now.update if isinstance(now, dict | set) else now.extend)(before)
        for binding, old, _ in self._bindings():
            if not _is_kept(old, binding.read()):
                binding.put(old)

    def moved(self) -> Iterator[Change]:
        """The changes that cannot be undone, such as an iterator's."""
        for binding, old, owner in self._bound:
            if type(old) is Position and old != (new := binding.read()):
                yield Change(binding.name, owner, old, new)

    def _bindings(self) -> Iterator[tuple[Binding, Any, object]]:
        """Each binding with its old value and its owner. Those of a namespace are made for the names that differ."""
        yield from self._bound
        for namespace, before in self._namespaces:
            now = namespace.entries()
            if _differs(now, before):
                yield from ((namespace.binding(name), before.get(name, MISSING), None) for name in {**before, **now})

    def _rebound(self) -> Iterator[Change]:
        for binding, old, owner in self._bindings():
            if not _is_kept(old, new := binding.read()):
                yield Change(binding.name, owner, old, new)

    def _enter(self, item: Any, name: str, owner: object) -> None:
        if isinstance(item, _MUTABLE):
            self._saved.append((item, dict(item) if isinstance(item, dict) else list(item), name, owner))
        if isinstance(item, _COLLECTIONS):
            if item:  # Most are a module's empty tables of hooks.
                inside = (*item, *item.values()) if isinstance(item, dict) else item
                self._pending += [(x, name, owner) for x in inside if type(x) not in _PLAIN]
            if type(item) in _BUILT_IN:
                return
        elif not issubclass(type(item), nn.Module):
            self._enter_native(item, name, owner)
        if isinstance(attributes := getattr(item, "__dict__", None), dict) and attributes is not item:
            self._saved.append((attributes, dict(attributes), None, item))
            self._pending += [(x, key, item) for key, x in attributes.items() if type(x) not in _PLAIN]
        for slot in _slots_of(type(item)):
            self._bind(attribute_binding(item, slot), item)

    def _enter_native(self, item: Any, name: str, owner: object) -> None:
        if binding := state_of(item, name):
            self._bound.append((binding, binding.read(), owner))
        elif is_unreadable(item):
            self.unreadable.append((name, owner))
        self._pending += [(part, name, owner) for part in parts_of(item)]

    def _bind(self, binding: Binding, owner: object) -> None:
        self._bound.append((binding, value := binding.read(), owner))
        self._pending.append((value, binding.name, owner))


_BY_KEY = (None, "_parameters", "_buffers", "_modules")
"""The names of the mappings whose keys are attributes."""


def _slots_of(kind: type) -> list[str]:
    with_slots = (
        base for base in kind.__mro__ if "__slots__" in vars(base) and not base.__module__.startswith("torch")
    )
    return [name for base in with_slots for name, x in vars(base).items() if isinstance(x, MemberDescriptorType)]


def _is_kept(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (bytes, int, Position) and old == new)


def _differs(now: Any, before: Any) -> bool:
    """Whether a container holds other objects than its copy. A trace asks this some 100,000 times."""
    if not before:
        return bool(now)
    if len(now) != len(before):
        return True
    if isinstance(now, dict):
        values = map(now.get, before, repeat(MISSING))
        return any(map(operator.is_not, values, before.values()))
    return any(map(operator.is_not, now, before))

"""The Python state that can be reached from a model, to notice what has changed it and to put it back."""

import operator
import pickle
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import repeat
from logging import Logger
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from dscc.runtime.system.patches import unpatched

_LEAVES = (str, int, float, type(None), torch.Tensor, type, ModuleType, FunctionType, MethodType, Enum, Logger)
_PLAIN = frozenset((str, bool, int, float, type(None)))
"""The most common leaves, which are quicker to tell by their exact type."""
_CONTAINERS = frozenset((dict, OrderedDict, set))
_MUTABLE = (dict, list, deque, set)
_COLLECTIONS = (*_MUTABLE, tuple, frozenset)
_LARGE_ARRAY = 2**24
"""The bytes from which an array is taken for a table, and is not copied."""
MISSING: Any = object()


@dataclass(frozen=True)
class Binding:
    """A place for one value that is no entry of a container: a global, a class's attribute, a generator's state."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], None] = lambda value: None
    """What puts a value back, if that can be done."""

    def read(self) -> Any:
        """The value. A patch, which may be another thread's, is no change to it."""
        return unpatched(self.get())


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
    def __init__(self, root: object, bindings: Iterable[Binding] = ()) -> None:
        self._saved: list[tuple[Any, Any, str | None, object]] = []
        """Each container with a copy of it, and the name and the owner that lead to it. Attributes have no name."""
        self._bound: list[tuple[Binding, Any, object]] = []
        self.has_unreadable = False
        """Whether it has met an object that may have a state which it cannot see, such as an iterator."""
        self._seen = set[int]()
        self._pending: list[tuple[Any, str, object]] = [(root, "", None)]
        for binding in bindings:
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
        return bool(self._saved) or self.has_unreadable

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
        for binding, old, _ in self._bound:
            if not _is_kept(old, binding.read()):
                binding.put(old)

    def _rebound(self) -> Iterator[Change]:
        for binding, old, owner in self._bound:
            if not _is_kept(old, new := binding.read()):
                yield Change(binding.name, owner, old, new)

    def _enter(self, item: Any, name: str, owner: object) -> None:
        if isinstance(item, _MUTABLE):
            self._saved.append((item, dict(item) if isinstance(item, dict) else list(item), name, owner))
        if isinstance(item, _COLLECTIONS):
            if item:  # Most are a module's empty tables of hooks.
                inside = (*item, *item.values()) if isinstance(item, dict) else item
                self._pending += [(x, name, owner) for x in inside if type(x) not in _PLAIN]
        elif binding := _state_of(item, name):
            self._bind(binding, owner)
        else:
            self.has_unreadable |= isinstance(item, Iterator | random.SystemRandom)
            if isinstance(attributes := getattr(item, "__dict__", None), dict):
                self._saved.append((attributes, dict(attributes), None, item))
                self._pending += [(x, key, item) for key, x in attributes.items() if type(x) not in _PLAIN]
            for slot in _slots_of(type(item)):
                self._bind(attribute_binding(item, slot), item)

    def _bind(self, binding: Binding, owner: object) -> None:
        self._bound.append((binding, value := binding.read(), owner))
        self._pending.append((value, binding.name, owner))


_BY_KEY = (None, "_parameters", "_buffers", "_modules")
"""The names of the mappings whose keys are attributes."""


def attribute_binding(holder: object, name: str) -> Binding:
    def get() -> Any:
        return vars(holder).get(name, MISSING) if isinstance(holder, type) else getattr(holder, name, MISSING)

    def put(value: Any) -> None:
        delattr(holder, name) if value is MISSING else setattr(holder, name, value)

    return Binding(name, get, put)


def _slots_of(kind: type) -> list[str]:
    with_slots = (
        base for base in kind.__mro__ if "__slots__" in vars(base) and not base.__module__.startswith("torch")
    )
    return [name for base in with_slots for name, x in vars(base).items() if isinstance(x, MemberDescriptorType)]


def _state_of(item: Any, name: str) -> Binding | None:
    """For the objects whose state lies outside Python's containers. It is read as bytes."""
    if isinstance(item, np.ndarray) and not item.dtype.hasobject and item.nbytes < _LARGE_ARRAY:
        return Binding(name, item.tobytes, lambda x: np.copyto(item, np.frombuffer(x, item.dtype).reshape(item.shape)))
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        get, put = item.getstate, item.setstate
    elif isinstance(item, np.random.RandomState):
        get, put = item.get_state, item.set_state  # type: ignore[assignment]
    elif isinstance(item, np.random.Generator):
        get, put = partial(getattr, item.bit_generator, "state"), partial(setattr, item.bit_generator, "state")
    else:
        return None
    return Binding(name, lambda: pickle.dumps(get()), lambda state: put(pickle.loads(state)))


def _is_kept(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (bytes, int) and old == new)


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

"""Patches of other packages' code that only the patching thread sees.

A model may be compiled in mid-run, beside a data loader's or a tracker's thread. So a patch does not put its
replacement in the original's place. It puts a *switch* there, which leads each thread to that thread's replacement,
or to the original if it has none. The original is back when the last thread's patch ends.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

T = TypeVar("T")
Owner = type | ModuleType | dict[str, Any] | CellType
"""What holds a function under a name. A closure's cell has it as `cell_contents`."""
Place = tuple[int, str]
"""The `id` of a class, a namespace or a cell, and a name there."""

_INHERITED: Any = object()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.replacements: dict[Place, Any] = {}


_thread = _Thread()
_lock = threading.RLock()
_patch_counts = Counter[Place]()
_removers: dict[Place, Callable[[], None]] = {}


def patched(owner: Owner, name: str, replacement: Any) -> AbstractContextManager[None]:
    """Replaces any member of a class, or else a function, for this thread.

    A replacement that calls the function which it replaces must get that from `current`.
    """
    if isinstance(owner, type):
        return _patch((id(owner), name), replacement, partial(_switch_member, owner))
    holder = vars(owner) if isinstance(owner, ModuleType) else owner
    return _patch((id(holder), name), replacement, partial(_switch_function, owner))


def patched_value(module: ModuleType, name: str, value: Any) -> AbstractContextManager[None]:
    """Replaces an attribute of a module that is no function, for this thread. The module's own code sees no change."""
    return _patch((id(module), name), value, partial(_switch_value, module))


def current(module: ModuleType, name: str) -> Any:
    """The function that a call of `module.name` in this thread reaches now, without the switch before it."""
    return _thread.replacements.get((id(vars(module)), name)) or unpatched(getattr(module, name))


def unpatched(item: Any) -> Any:
    """The original that a switch stands for, as after a `from ... import` during a patch. Anything else as it is."""
    while (type(item) is FunctionType and item.__code__ is _SWITCH_CODE) or type(item) is _MemberSwitch:
        item = vars(item)["__wrapped__"]
    return item


def caller() -> FrameType:
    """In a replacement, the frame that has called it."""
    frame = sys._getframe(2)
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return frame


def with_my_patches(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, to run in a helper thread while this one waits for it."""
    replacements = dict(_thread.replacements)

    def run(*args: Any) -> T:
        own, _thread.replacements = _thread.replacements, dict(replacements)
        try:
            return function(*args)
        finally:
            _thread.replacements = own

    return run


@contextmanager
def _patch(place: Place, replacement: Any, install: Callable[[Place], Callable[[], None]]) -> Iterator[None]:
    """`install` puts a switch in `place`, and returns what removes it."""
    with _lock:
        if place not in _removers:
            _removers[place] = install(place)
        _patch_counts[place] += 1
    replacements = _thread.replacements
    outer = replacements.get(place)
    replacements[place] = replacement
    try:
        yield
    finally:
        if outer is None:
            del replacements[place]
        else:
            replacements[place] = outer
        with _lock:
            _patch_counts[place] -= 1
            if not _patch_counts[place]:
                del _patch_counts[place]
                _removers.pop(place)()


def _switch_function(owner: ModuleType | dict[str, Any] | CellType, place: Place) -> Callable[[], None]:
    _, name = place
    if isinstance(owner, CellType):
        original = owner.cell_contents
        owner.cell_contents = _function_switch(place, original)
        return partial(setattr, owner, name, original)
    namespace = owner if isinstance(owner, dict) else vars(owner)
    is_own = name in namespace  # A module may give it through `__getattr__` instead.
    original = namespace[name] if is_own else getattr(owner, name)
    namespace[name] = _function_switch(place, original)
    return partial(namespace.__setitem__, name, original) if is_own else partial(namespace.__delitem__, name)


def _function_switch(place: Place, original: Any) -> Any:
    @wraps(original)
    def switch(*args: Any, **kwargs: Any) -> Any:
        return _thread.replacements.get(place, original)(*args, **kwargs)

    return switch


_SWITCH_CODE = _function_switch((0, ""), print).__code__


def _switch_member(owner: type, place: Place) -> Callable[[], None]:
    _, name = place
    original = vars(owner).get(name, _INHERITED)
    if original is _INHERITED and not hasattr(owner, name):
        raise AttributeError(f"{owner.__name__} has no {name} to patch")
    setattr(owner, name, _MemberSwitch(owner, place, original))
    return partial(delattr, owner, name) if original is _INHERITED else partial(setattr, owner, name, original)


class _MemberSwitch:
    """A descriptor that binds the thread's own method, property, `classmethod` or `staticmethod`."""

    def __init__(self, owner: type, place: Place, original: Any) -> None:
        self._owner, self._place, self.__wrapped__ = owner, place, original

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        member = _thread.replacements.get(self._place, self.__wrapped__)
        if member is _INHERITED:
            return getattr(super(self._owner, kind if instance is None else instance), self._place[1])
        return member.__get__(instance, kind) if hasattr(member, "__get__") else member


def _switch_value(module: ModuleType, place: Place) -> Callable[[], None]:
    """The switch is a property, so the module has a class of its own meanwhile."""
    _, name = place

    def read(_: ModuleType) -> Any:
        return _thread.replacements.get(place, vars(module)[name])

    def write(_: ModuleType, value: Any) -> None:
        if place in _thread.replacements:
            _thread.replacements[place] = value
        else:
            vars(module)[name] = value

    def remove() -> None:
        delattr(kind, name)
        if not any(isinstance(member, property) for member in vars(kind).values()):
            module.__class__ = kind.__bases__[0]

    if not getattr(type(module), "has_switches", False):
        module.__class__ = type(type(module).__name__, (type(module),), {"has_switches": True})
    kind = type(module)
    setattr(kind, name, property(read, write))
    return remove

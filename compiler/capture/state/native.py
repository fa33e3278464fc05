"""The state of objects that are written in C, which is in no attribute and in none of Python's containers."""

import ctypes
import gc
import operator
import pickle
import random
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from io import IOBase
from mmap import mmap
from queue import SimpleQueue
from types import BuiltinMethodType, CellType, MappingProxyType, MethodType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import numpy as np

from dscc.compiler.capture.state.authorship import is_callback
from dscc.compiler.capture.state.bindings import MISSING, Binding

_LARGE_ARRAY = 2**24
"""The bytes from which an array is taken for a table, and is not copied."""
_C_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes.Union)
_SELF_CONTAINED = ("builtins", "itertools", "collections", "_collections")
"""The modules whose iterators have all of their state in their own struct, and in the objects that it refers to."""
_COMPILER = "dscc.compiler."
_WRAPPERS = (partial, MethodType)
"""They have only parts. Each module has some while it is traced, so they are told first."""


@dataclass(frozen=True, eq=False)
class Position:
    """How far an iterator, a stream or a queue has come. It can be compared, and cannot be put back."""

    mark: object
    parts: Sequence[Any] = ()
    """The objects that it holds, such as a generator's local variables."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Position) or self.mark != other.mark or len(self.parts) != len(other.parts):
            return False
        return all(map(operator.is_, self.parts, other.parts))


def state_of(item: Any, name: str) -> Binding | None:
    """The binding of such state, whose value is bytes or a `Position`. None if `item` has none that can be read."""
    if type(item) in _WRAPPERS:
        return None
    if memory := _memory_of(item):
        return Binding(name, *memory)
    if rng := _rng_of(item):
        get, put = rng
        return Binding(name, lambda: pickle.dumps(get()), lambda state: put(pickle.loads(state)))
    if _position_of(item) is not None:
        return Binding(name, partial(_position_of, item))
    return None


def is_unreadable(item: Any) -> bool:
    """Whether an object without a `state_of` gives another value on each use, with nothing to show for it."""
    if type(item) in _WRAPPERS:
        return False
    if isinstance(item, IOBase):
        return _is_input(item)
    return isinstance(item, random.SystemRandom) or _c_iterator_class(item) is not None


def parts_of(item: Any) -> Sequence[Any]:
    """The objects through which `item` may change something, and which are not its attributes.

    A callback's object is left to `Outside`, and a list that can only be appended to is no state.
    """
    if isinstance(item, partial):
        if _is_tracers(item.func):
            return ()
        return item.func, *item.args, *item.keywords.values()
    if isinstance(item, MethodType | MethodWrapperType | BuiltinMethodType):
        is_log = type(item.__self__) is list and item.__name__ in ("append", "extend")
        return () if _is_tracers(item) or is_log or is_callback(item) else (item.__self__,)
    if isinstance(item, weakref.ref):
        return (item(),)
    if isinstance(item, CellType | MappingProxyType):
        return gc.get_referents(item)
    if isinstance(item, memoryview):
        with suppress(ValueError):  # It is released.
            return (item.obj,)
    position = _position_of(item)
    return position.parts if position else ()


def _is_tracers(function: Any) -> bool:
    """Whether it is one of the methods that a trace puts on a model. Their objects are no part of it."""
    return type(function) is MethodType and type(function.__self__).__module__.startswith(_COMPILER)


def _memory_of(item: Any) -> tuple[Callable[[], bytes], Callable[[bytes], Any]] | None:
    """What reads the bytes of an array, and what writes them."""
    if isinstance(item, np.ndarray) and not item.dtype.hasobject and item.nbytes < _LARGE_ARRAY:
        return item.tobytes, lambda x: np.copyto(item, np.frombuffer(x, item.dtype).reshape(item.shape))
    if isinstance(item, bytearray) and len(item) < _LARGE_ARRAY:
        return partial(bytes, item), partial(item.__setitem__, slice(None))
    if isinstance(item, array) and len(item) * item.itemsize < _LARGE_ARRAY:
        return item.tobytes, lambda x: item.__setitem__(slice(None), array(item.typecode, x))
    if isinstance(item, _C_DATA) and ctypes.sizeof(item) < _LARGE_ARRAY:
        return partial(bytes, item), lambda x: ctypes.memmove(ctypes.addressof(item), x, len(x))
    return None


def _rng_of(item: Any) -> tuple[Callable[[], Any], Callable[[Any], None]] | None:
    """What reads the state of a random generator, and what writes it."""
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return item.getstate, item.setstate
    if isinstance(item, np.random.RandomState):
        return item.get_state, item.set_state
    bits = item.bit_generator if isinstance(item, np.random.Generator) else item
    if isinstance(bits, np.random.BitGenerator):
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    return None


def _position_of(item: Any) -> Position | None:
    if isinstance(item, IOBase):
        with suppress(OSError):  # A pipe cannot tell, nor can a text file that `next` has read from.
            return Position(item.tell()) if _is_input(item) else None
        return None
    if isinstance(item, mmap) and not item.closed:
        return Position((item.tell(), item[:] if len(item) < _LARGE_ARRAY else None))
    if isinstance(item, np.ndarray) and item.dtype == object:
        return Position(item.shape, [*item.flat])
    if isinstance(item, ContextVar):
        return Position(None, [item.get(MISSING)])
    if isinstance(item, SimpleQueue):
        return Position(item.qsize())
    kind = _c_iterator_class(item)
    if kind is None or kind.__module__ not in _SELF_CONTAINED:
        return None
    # Python has no other way to ask: generators cannot be pickled, nor from 3.14 on can those of itertools.
    header = object.__basicsize__
    fields = ctypes.string_at(id(item) + header, kind.__basicsize__ - header)
    return Position(fields, gc.get_referents(item))


def _c_iterator_class(item: Any) -> type | None:
    """The class that has its `__next__`, if that is written in C. One in Python keeps its state in attributes."""
    advance = getattr(type(item), "__next__", None) if isinstance(item, Iterator) else None
    return advance.__objclass__ if isinstance(advance, WrapperDescriptorType) else None


def _is_input(stream: IOBase) -> bool:
    with suppress(ValueError):  # It is closed, or detached.
        return not stream.closed and stream.readable()
    return False

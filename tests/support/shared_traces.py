"""Lets tests that compile the same model for different plans share its trace, which is most of a compile's time.

A trace is shared only if it depends on nothing but its arguments: the model comes from a top-level function or class,
or from a partial of one with plain values. conftest.py says which tests share.
"""

import inspect
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

import dscc
from dscc.schedules.schedule import History, Schedule

_histories = {}
_is_sharing = False


class _Unshareable(Exception):
    """An argument that may be different the next time, such as a closure, a path or a module."""


@contextmanager
def sharing():
    global _is_sharing
    _is_sharing = True
    try:
        yield
    finally:
        _is_sharing = False


def create_schedule(build, example, **options):
    """`dscc.create_schedule`. Under `sharing`, it is a new schedule that may have an earlier one's trace."""
    key = _key(build, example, options) if _is_sharing else None
    if key is None:
        return dscc.create_schedule(build, example=example, **options)
    history = _histories.get(key)
    if history is None or history.traced.watch.changes():
        history = _histories[key] = dscc.create_schedule(build, example=example, **options).history
    return Schedule(History(history.original, replace(history.traced, example=dict(example))))


def _key(build, example, options):
    """All that the trace depends on, or None if that is not known."""
    is_plain_batch = isinstance(example, dict) and all(_has_rows(value) for value in example.values())
    if not (callable(build) and is_plain_batch):
        return None
    inputs = tuple((name, value.shape, value.dtype) for name, value in example.items())
    given = {name: value for name, value in options.items() if value is not None}
    try:
        return _hashable(build), inputs, _hashable(given)
    except _Unshareable:
        return None


def _has_rows(value):
    """dscc traces an example of one row as one of two."""
    return isinstance(value, torch.Tensor) and value.ndim > 0 and len(value) > 1


def _hashable(value):
    match value:
        case None | int() | float() | str() | torch.dtype():
            return type(value), value
        case tuple() | list():
            return type(value), *map(_hashable, value)
        case dict():
            return dict, *map(_hashable, value.items())
        case partial():
            return partial, _hashable((value.func, value.args, value.keywords))
    is_definition = inspect.isfunction(value) or inspect.isclass(value)
    if is_definition and "<locals>" not in value.__qualname__:
        return value
    raise _Unshareable

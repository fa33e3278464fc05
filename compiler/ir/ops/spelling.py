"""The ways in which Python writes an op. `emit/syntax.py` turns them into source.

Where a node's arguments do not fit the spelling, as with the `alpha` of an addition, it is called by its ATen name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


@dataclass(frozen=True)
class Function:
    """`name(x, y)`, with the ATen op's arguments."""

    name: str | Callable[..., Any]
    """A dotted name, or a function of `runtime/emitted.py`."""
    keywords_from: str | None = None
    """The first parameter that reads better with its name."""


@dataclass(frozen=True)
class Method:
    """`x.op(y)`, with the ATen op's arguments."""

    name: str | None = None
    """By default, the op's own."""
    keywords_from: str | None = None


@dataclass(frozen=True)
class Rearranged:
    """`name(y, x)`, for a function whose parameters are not the ATen op's. Any others must have their defaults."""

    name: str
    takes: tuple[str, ...]
    ignores: tuple[str, ...] = ()


@dataclass(frozen=True)
class Operator:
    """`x + y`, or `-x` for an op with one argument."""

    symbol: str


class Form(Enum):
    SPREAD = auto()
    """`x.op(a, b)`, with the items of the list that the op takes."""
    SLICE = auto()
    """`x[:, start:end:step]`"""
    ITEM = auto()
    """`x[index]`"""
    OPERAND = auto()
    """`x`"""


Spelling = Function | Method | Rearranged | Operator | Form

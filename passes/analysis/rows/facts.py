"""What the proof knows of a value: which rows of the batch its elements depend on."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import lru_cache

import sympy
from torch.fx import Node

from dscc.compiler.ir.graph import Size, settle, shape


@dataclass(frozen=True)
class Axis:
    """Which row each index of a dim belongs to. The dim is a flattened `(repeats, count, rest)`."""

    items: Hashable
    """What is counted: None for the rows themselves, else a sorting or a selection of their elements."""
    count: Size = field(compare=False)
    repeats: Size = 1
    source: Node | None = field(default=None, compare=False)
    """The value that decided the sorting or the selection."""


@dataclass(frozen=True)
class Pointer:
    """Each element is an index into a dim of `size` with this `axis`, and leads to an element of its own row."""

    axis: Axis | None
    """None for an `arange`, which points to its own index under whatever axis it is used."""
    size: Size
    permutes: bool = False
    column: int | None = None
    """For the result of `nonzero`: the one column that points."""


@dataclass(frozen=True)
class Owned:
    """Each index of `dim` belongs to one row, and depends on no other. Only a pointer depends on the row's position."""

    dim: int
    axis: Axis | None
    """None if nothing changes along the dim, so that any axis fits."""
    pointer: Pointer | None = None

    def under(self, axis: Axis | None) -> "Owned":
        """This fact with `axis` wherever any would fit."""
        pointer = self.pointer and replace(self.pointer, axis=self.pointer.axis or axis)
        return Owned(self.dim, self.axis or axis, pointer)


class Rowless(Enum):
    SHARED = auto()
    """The same in every micro-batch of a step."""
    POOLED = auto()
    """Made of several rows."""


class Failure(Enum):
    MIXES = auto()
    """The op gives a row something of another."""
    UNKNOWN = auto()


@dataclass(frozen=True)
class Op:
    """One result of an op, as a rule sees it."""

    node: Node
    result: Node
    """`node` itself, or the `getitem` of one of its results."""
    dim: int
    """The one dim of the result that grows with the batch."""
    owned: Mapping[Node, Owned]
    """Of the operands that have rows."""
    rows: Axis
    """That of a dim which has the rows in their order."""

    @property
    def size(self) -> Size:
        return shape(self.result)[self.dim]

    def size_of(self, x: Node) -> Size:
        return shape(x)[self.owned[x].dim]


def are_aligned(facts: Collection[Owned]) -> bool:
    """Whether an op that sums over the rows pairs each element with ones of its own row."""
    return len({fact.axis for fact in facts} - {None}) <= 1 and not any(fact.pointer for fact in facts)


def common(*axes: Axis | None) -> Axis | None:
    """The axis that they agree on."""
    distinct = [*dict.fromkeys(filter(None, axes))]
    if len(distinct) > 1:
        raise Unproven
    return distinct[0] if distinct else None


class Unproven(Exception):
    """A rule does not cover this use of its op."""


@lru_cache(maxsize=4096)
def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is an integer at all sizes of the batch."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    result = sympy.cancel(sympy.sympify(size) / divisor)
    return settle(result) if result.is_integer else None

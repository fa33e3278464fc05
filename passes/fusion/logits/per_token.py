"""Builds the values that have one entry for each token, and moves them as the logits were moved."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import first_operand
from dscc.compiler.ir.graph import Ambient, Shape, Target, aten, form, info, insert, shape

_PUT_BACK = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


@dataclass(frozen=True)
class Move:
    """An op that only chooses or rearranges tokens. Its sizes leave out the last dim, which may be any."""

    op: Any
    options: tuple[Any, ...]
    before: Shape
    after: Shape

    @classmethod
    def of(cls, node: Node) -> Self:
        options = () if node.target is aten.reshape.default else node.args[1:]
        return cls(node.target, options, tuple(shape(first_operand(node))[:-1]), tuple(shape(node)[:-1]))

    @property
    def takes_each_once(self) -> bool:
        """Whether no token can appear twice in its result."""
        if self.op is not aten.index.Tensor:
            return True
        (mask, *others), *_ = self.options
        return not others and info(mask).dtype is torch.bool


class Builder:
    """Adds ops ahead of `anchor`, each only once. Floats that it makes have the dtype `wide`."""

    def __init__(self, anchor: Node, wide: torch.dtype) -> None:
        self.anchor, self.wide = anchor, wide
        self._made: dict[Hashable, Node] = {}
        self._factors: dict[Node, int] = {}

    def call(
        self, op: Target, *args: Any, sizes: Shape | None = None, dtype: torch.dtype | None = None, kwargs: Any = None
    ) -> Node:
        """By default, the result is a float in the shape to which the operands broadcast."""
        sizes = _broadcast(x for x in args if isinstance(x, Node)) if sizes is None else tuple(sizes)
        node = insert(self.anchor, op, *args, kwargs=kwargs, shape=sizes, dtype=dtype or self.wide)
        made = self._made.setdefault(form(node, id), node)
        if made is not node:
            node.graph.erase_node(node)
        return made

    def keeping_dtype(self, op: Target, x: Node, *args: Any, sizes: Shape | None = None) -> Node:
        return self.call(op, x, *args, sizes=sizes, dtype=info(x).dtype)

    def cast(self, x: Node, dtype: torch.dtype | None) -> Node:
        return x if info(x).dtype is dtype else self.call(aten.to.dtype, x, dtype, dtype=dtype)

    def reshaped(self, x: Node, sizes: Shape) -> Node:
        source = first_operand(x) if x.target is aten.reshape.default else x
        if tuple(shape(source)) == tuple(sizes):
            return source
        return self.keeping_dtype(aten.reshape.default, source, list(sizes), sizes=sizes)

    def expanded(self, x: Node, sizes: Shape) -> Node:
        is_full = tuple(shape(x)) == tuple(sizes)
        return x if is_full else self.keeping_dtype(aten.expand.default, x, list(sizes), sizes=sizes)

    def filled(self, sizes: Shape, value: Any, dtype: torch.dtype | None) -> Node:
        options = {"dtype": dtype, "device": Ambient.DEVICE}
        return self.call(aten.full.default, list(sizes), value, sizes=sizes, dtype=dtype, kwargs=options)

    def plus(self, x: Any, y: Any, sign: int = 1) -> Any:
        """`x + sign * y`, of nodes or numbers."""
        if not isinstance(y, Node):
            return x if y == 0 else self.call(aten.add.Tensor, x, sign * y) if isinstance(x, Node) else x + sign * y
        if not isinstance(x, Node):
            return self.plus(self.times(y, sign), x)
        return self.call(aten.add.Tensor if sign == 1 else aten.sub.Tensor, x, y)

    def times(self, x: Any, y: Any) -> Any:
        """The product of nodes or numbers."""
        if not isinstance(x, Node):
            return self.times(y, x) if isinstance(y, Node) else x * y
        if isinstance(y, float) and (earlier := self._factors.get(x)) and math.isclose(earlier * y, 1, rel_tol=1e-15):
            return first_operand(x)  # As where a mean has become a sum, and is one again.
        if not isinstance(y, Node) and y in (1, -1):
            return x if y == 1 else self.call(aten.neg.default, self.cast(x, self.wide))
        product = self.call(aten.mul.Tensor, x if isinstance(y, Node) and is_float(y) else self.cast(x, self.wide), y)
        if isinstance(y, int):
            self._factors[product] = y
        return product

    def moved(self, x: Node, moves: Iterable[Move]) -> Node:
        for move in moves:
            sizes = (*move.after, shape(x)[-1])
            if move.op is aten.reshape.default:
                x = self.reshaped(x, sizes)
            else:
                x = self.keeping_dtype(move.op, x, *move.options, sizes=sizes)
        return x

    def moved_back(self, index: Node, moves: Iterable[Move]) -> Node:
        """Each token's indices at the place that it had before `moves`. The tokens that those drop get zeros."""
        for move in reversed([*moves]):
            sizes = (*move.before, shape(index)[-1])
            if move.op in (aten.reshape.default, aten.unsqueeze.default):
                index = self.reshaped(index, sizes)
            elif move.op is aten.transpose.int:
                index = self.keeping_dtype(move.op, index, *move.options, sizes=sizes)
            elif move.op is aten.index.Tensor:
                zeros = self.filled(sizes, 0, info(index).dtype)
                index = self.keeping_dtype(aten.index_put.default, zeros, *move.options, index, False, sizes=sizes)
            else:
                zeros = self.filled(sizes, 0, info(index).dtype)
                index = self.keeping_dtype(_PUT_BACK[move.op], zeros, index, *move.options, sizes=sizes)
        return index


def is_float(x: Node) -> bool:
    dtype = info(x).dtype
    return dtype is not None and dtype.is_floating_point


def _broadcast(operands: Iterable[Node]) -> Shape:
    dims = zip_longest(*(shape(x)[::-1] for x in operands), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in dims)[::-1]

"""Proves that a mask is the causal one at every length, by running its ops on abstract tensors."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.dataflow import Dataflow
from dscc.compiler.ir.graph import Trace, arguments, aten, info, number, shape, symbols
from dscc.compiler.ir.ops.queries import is_pointwise
from dscc.runtime.ops.attention.masked import HIDDEN


@dataclass(frozen=True)
class Uniform:
    value: Any


@dataclass(frozen=True)
class Ramp:
    """Each element is its index along `dim`, counted from the last dim as -1, plus `offset`."""

    dim: int
    offset: Any = 0


@dataclass(frozen=True)
class Slope:
    """Each element is `sign * (column - row) + offset`."""

    sign: int
    offset: int


@dataclass(frozen=True)
class Triangle:
    """`past` on and below the diagonal of the last two dims, and `future` above it."""

    past: Any
    future: Any


Abstract = Uniform | Ramp | Slope | Triangle | None
COMPARISONS = {aten.le: operator.le, aten.lt: operator.lt, aten.ge: operator.ge, aten.gt: operator.gt}


class Causality:
    def __init__(self, trace: Trace, flow: Dataflow) -> None:
        self._trace, self._flow = trace, flow
        self._known: dict[Node, Abstract] = {}

    def is_causal(self, mask: Node) -> bool:
        """Whether a boolean mask is true on and below the diagonal alone; likewise for an additive one."""
        value = self.value(mask)
        if not isinstance(value, Triangle):
            return False
        shows_past = value.past is True or (value.past is not False and value.past == 0)
        if not shows_past or not (value.future is False or value.future <= HIDDEN):
            return False
        self._trace.assumed.update(self._buffers(mask))
        return True

    def _buffers(self, node: Node) -> set[str]:
        own = {str(node.target)} if node.op == "get_attr" else set()
        return own.union(*map(self._buffers, node.all_input_nodes))

    def value(self, x: Any) -> Abstract:
        if not isinstance(x, Node):
            return None if number(x) is None else Uniform(x)
        if x not in self._known:
            value = None if x.op == "placeholder" or x in self._flow.volatile else self._evaluate(x)
            single = isinstance(value, Ramp) and shape(x)[value.dim] == 1
            self._known[x] = Uniform(value.offset) if isinstance(value, Ramp) and single else value
        return self._known[x]

    def _evaluate(self, node: Node) -> Abstract:
        if node.op == "get_attr":
            return _classify(self._trace.stored[str(node.target)].value)
        if node.target is aten.full.default:
            fill = argument(node, "fill_value")
            return None if symbols(fill) else Uniform(torch.tensor(fill, dtype=info(node).dtype).item())
        if node.target in (aten.arange.default, aten.arange.start) and info(node).dtype in (torch.int64, torch.int32):
            return Ramp(-1, argument(node, "start") if node.target is aten.arange.start else 0)
        if is_pointwise(node):
            return self._pointwise(node)
        value = self.value(node.args[0]) if node.args else None
        if node.target in (aten.reshape.default, aten.unsqueeze.default, aten.expand.default, aten.slice.Tensor):
            return _moved(node, value)
        if isinstance(value, Ramp):
            return self._of_ramp(node, value)
        return _of_uniform(node, value) if isinstance(value, Uniform) else None

    def _of_ramp(self, node: Node, ramp: Ramp) -> Abstract:
        if node.target is aten.diff.default:
            order, dim, prepend, append = arguments_named(node, "n", "dim", "prepend", "append")
            is_plain = (order, dim, ramp.dim, append) == (1, -1, -1, None)
            return Uniform(1) if is_plain and self.value(prepend) == Uniform(ramp.offset - 1) else None
        if node.target is aten.index.Tensor:
            x, indices = arguments(node)
            if len(indices) != len(shape(x)) or None in indices:
                return None
            index = self.value(indices[ramp.dim])
            return Ramp(index.dim, ramp.offset) if isinstance(index, Ramp) and index.offset == 0 else None
        return None

    def _pointwise(self, node: Node) -> Abstract:
        values = {x: self.value(x) for x in node.all_input_nodes}
        if None in values.values() or symbols(node.args):
            return None
        if any(isinstance(value, Ramp | Slope) for value in values.values()):
            return self._ramps(node)
        if any(isinstance(value, Triangle) and shape(x)[-2:] != shape(node)[-2:] for x, value in values.items()):
            return None

        def sample(x: Node) -> torch.Tensor:
            value: Any = values[x]
            pair = [value.value] * 2 if isinstance(value, Uniform) else [value.past, value.future]
            return torch.tensor(pair, dtype=info(x).dtype)

        op: Any = node.target
        past, future = op(*map_arg(node.args, sample), **node.kwargs).tolist()
        return Uniform(past) if past == future else Triangle(past, future)

    def _ramps(self, node: Node) -> Abstract:
        if len(node.args) != 2 or node.kwargs:
            return None
        left, right = map(self.value, node.args)
        kind = getattr(node.target, "overloadpacket", None)
        if kind in (aten.add, aten.sub) and isinstance(left, Ramp) and isinstance(right, Uniform):
            return Ramp(left.dim, left.offset + (right.value if kind is aten.add else -right.value))
        if not (sides := _as_slope(left, right)):
            return None
        slope, limit = sides
        if kind in COMPARISONS:
            # It is monotonic, so the diagonal and the element right of it decide the rest.
            past, future = (COMPARISONS[kind](slope.offset + step * slope.sign, limit.value) for step in (0, 1))
            return Triangle(past, future) if past != future else None
        return slope if kind is aten.sub and isinstance(left, Ramp) else None


def half_plane(node: Node, left: Abstract, right: Abstract) -> tuple[int, int] | None:
    """For a comparison of these that holds where `sign * (column - row) <= bound`: the sign and the bound."""
    kind = getattr(node.target, "overloadpacket", None)
    if not (sides := _as_slope(left, right)):
        return None
    slope, limit = sides
    if not isinstance(bound := limit.value - slope.offset, int):
        return None
    if kind in (aten.le, aten.lt):
        return slope.sign, bound - (kind is aten.lt)
    return -slope.sign, -bound - (kind is aten.gt)


def _as_slope(left: Abstract, right: Abstract) -> tuple[Slope, Uniform] | None:
    """The two sides of a comparison, with all that changes on the left."""
    if isinstance(left, Ramp) and isinstance(right, Ramp) and {left.dim, right.dim} == {-1, -2}:
        lead = number(left.offset - right.offset)
        return None if lead is None else (Slope(1 if left.dim == -1 else -1, lead), Uniform(0))
    return (left, right) if isinstance(left, Slope) and isinstance(right, Uniform) else None


def _of_uniform(node: Node, uniform: Uniform) -> Abstract:
    value = uniform.value
    if node.target is aten.index.Tensor or (node.target is aten.cumsum.default and not value):
        return uniform
    if node.target is aten.tril.default and argument(node, "diagonal") == 0:
        return Triangle(value, type(value)(0))
    if node.target is aten.triu.default and argument(node, "diagonal") == 1:
        return Triangle(type(value)(0), value)
    return None


def _moved(node: Node, value: Abstract) -> Abstract:
    """The result of an op that adds or repeats dims, or keeps the start of one."""
    before, after = shape(first_operand(node)), shape(node)
    if isinstance(value, Uniform):
        return value
    if node.target is aten.slice.Tensor:
        return value if arguments_named(node, "start", "step") == (0, 1) else None
    if isinstance(value, Triangle | Slope):
        return value if before[-2:] == after[-2:] else None
    if isinstance(value, Ramp):
        if node.target is aten.expand.default:
            return value
        old, new = ([dim for dim in range(-len(sizes), 0) if sizes[dim] != 1] for sizes in (before, after))
        if [before[dim] for dim in old] == [after[dim] for dim in new]:
            return Ramp(new[old.index(value.dim)], value.offset)
    return None


def _classify(tensor: torch.Tensor | None) -> Abstract:
    if tensor is None or tensor.is_meta or tensor.ndim < 2 or min(tensor.shape[-2:]) < 2 or not tensor.numel():
        return None
    past, future = tensor.flatten()[:2]
    above = torch.ones(tensor.shape[-2:], dtype=torch.bool, device=tensor.device).triu_(1)
    return Triangle(past.item(), future.item()) if (tensor == torch.where(above, future, past)).all() else None

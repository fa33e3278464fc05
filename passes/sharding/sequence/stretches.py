"""Finds the ops between regions that treat each token by itself, by following the sequence from each region's exit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache

import sympy
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, first_operand
from dscc.compiler.ir.dataflow import analyse
from dscc.compiler.ir.graph import ROWS, Shape, Size, Trace, aten, info, operands, settle, shape, symbols
from dscc.compiler.ir.ops.labels import UNSHARDED
from dscc.compiler.ir.ops.queries import has_effect, is_pointwise, labels, projection
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.sharding.derive import weight_of
from dscc.runtime.ops.parallel.tensor import TensorGroup

_VIEWS = (aten.reshape.default, aten.transpose.int, aten.permute.default, aten.unsqueeze.default)


@dataclass(frozen=True)
class Along:
    """Where the sequence lies in a value: `dim` holds `blocks` sequences of `length` tokens."""

    dim: int
    length: Size
    blocks: Size = 1


@dataclass(frozen=True)
class Sliced:
    """One op as it runs on a slice."""

    gives: Along
    takes: tuple[Along | None, ...]
    """For each of the op's `operands`; None for one that all tokens share."""


@dataclass
class Stretches:
    ops: dict[Node, Sliced] = field(default_factory=dict)
    exits: dict[Node, Along] = field(default_factory=dict)
    """The sums of which each rank needs a slice only."""

    def along(self, node: Node) -> Along | None:
        """Where the sequence lies in the node's value, or None if that stays replicated."""
        return self.ops[node].gives if node in self.ops else self.exits.get(node)


def find_stretches(trace: Trace) -> Stretches:
    """The ops that sp runs on slices: those that lead from an exit to an entry.

    Anywhere else, slicing would add collectives.
    """
    search, found = _Search(trace), Stretches()
    for node in trace.graph.find_nodes(op="call_function", target=TensorGroup.sum):
        if node not in search.seen and (along := search.sequence_of(node)):
            stretch = search.spread(node, along)
            if any(is_entry(user) for x in (*stretch.ops, *stretch.exits) for user in x.users):
                found.ops |= stretch.ops
                found.exits |= stretch.exits
    # Views of a value that is wanted unsliced can share one gather.
    for node in reversed(trace.graph.nodes):
        if node.target in _VIEWS and not any(user in found.ops or is_entry(user) for user in node.users):
            found.ops.pop(node, None)
    return found


def is_entry(node: Node) -> bool:
    return node.target is TensorGroup.sum_grad


@cache
def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, or None unless that is an integer for every batch."""
    ratio = sympy.cancel(sympy.sympify(size) / divisor)
    return settle(ratio) if ratio.is_integer else None


class _Search:
    def __init__(self, trace: Trace) -> None:
        flow = analyse(trace)
        self._activations, self._sizes = flow.from_batch & flow.from_weights, trace.known_sizes
        self.seen = set[Node]()

    def sequence_of(self, total: Node) -> Along | None:
        """Among the dims of a projection's or a lookup's result, that which is neither the rows nor the channels."""
        term, sizes = argument(total, "partial"), shape(total)
        while is_pointwise(term):  # The terms of several projections share this sum.
            term = next(x for x in term.all_input_nodes if info(x).held is not None)
        found = projection(term)
        if total not in self._activations or not (found or term.target is TensorGroup.embed):
            return None
        channel = found.channel if found else len(sizes) - 1
        rows = {size for size in self._sizes if size.name == ROWS}
        dims = [dim for dim, size in enumerate(sizes) if dim != channel and symbols(size) <= self._sizes - rows]
        # An image has a fixed number of patches. Without rows beside it, a fixed dim is more likely one of experts.
        fixed = [dim for dim in dims if isinstance(sizes[dim], int) and sizes[dim] > 1 and rows & set(sizes)]
        dims = [dim for dim in dims if symbols(sizes[dim])] or sorted(fixed, key=lambda dim: -sizes[dim])
        return Along(dims[0], sizes[dims[0]]) if dims else None

    def spread(self, start: Node, along: Along) -> Stretches:
        """Forwards and backwards, so that the first block starts on a slice as all others do."""
        stretch, pending = Stretches(), [(start, along)]
        while pending:
            value, along = pending.pop()
            if value in self.seen or value not in self._activations:
                continue
            self.seen.add(value)
            if value.target is TensorGroup.sum:
                stretch.exits[value] = along
            elif sliced := self._sliced(value, along):
                stretch.ops[value] = sliced
                pending += ((x, taken) for x, taken in zip(operands(value), sliced.takes, strict=True) if taken)
            pending += self._onwards(value, along)
        return stretch

    def _onwards(self, x: Node, along: Along) -> Iterator[tuple[Node, Along]]:
        for user in x.users:
            if user.target is aten.reshape.default:
                gives = self._reshaped(along, shape(x), shape(user))
            elif known := labels(user):
                label = known.inputs[operands(user).index(x)][along.dim]
                gives = replace(along, dim=known.output.index(label)) if label in known.output else None
            else:
                gives = None
            if gives and (sliced := self._sliced(user, gives)) and along in sliced.takes:
                yield user, gives

    def _sliced(self, node: Node, gives: Along) -> Sliced | None:
        """None if it cannot run on a slice. Projections do not: their large gradients would have to be summed."""
        if info(node).held is not None or weight_of(node) or op_info(node).convolution or has_effect(node):
            return None
        if node.target is aten.reshape.default:
            taken = self._reshaped(gives, shape(node), shape(first_operand(node)))
            return Sliced(gives, (taken,)) if taken else None
        if not (known := labels(node)) or (label := known.output[gives.dim]) == UNSHARDED:
            return None
        takes = tuple(
            replace(gives, dim=term.index(label)) if label in term and shape(x)[term.index(label)] != 1 else None
            for term, x in zip(known.inputs, operands(node), strict=True)
        )
        return Sliced(gives, takes) if any(takes) else None

    def _reshaped(self, along: Along, old: Shape, new: Shape) -> Along | None:
        """A reshape keeps the number of sequences that come before one another."""
        if not symbols((old, new)) <= self._sizes or not all(isinstance(x, int | sympy.Expr) for x in (*old, *new)):
            return None
        count = math.prod(old[: along.dim]) * along.blocks
        for dim, size in enumerate(new):
            if (blocks := quotient(count, math.prod(new[:dim]))) and quotient(size, blocks * along.length):
                return Along(dim, along.length, blocks)
        return None

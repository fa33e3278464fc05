"""Sharding labels: how the dims of an op's operands and result correspond, written as for `einsum`.

A label that an operand shares with the result can be sharded. `_` marks a dim that cannot.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from dscc.compiler.ir.arguments import dim_argument, first_operand
from dscc.compiler.ir.graph import operands, shape

Term = tuple[Hashable, ...]
UNSHARDED = "_"
HEADS, GROUPS = "h", "groups of heads"
"""In a kernel's labels: a dim that can be sharded, and one with an index for each equal run of it."""


@dataclass(frozen=True)
class Labels:
    inputs: tuple[Term, ...]
    """A term for each of the node's `operands`."""
    output: Term


Labeller = Callable[[Node], Labels | None]
"""It gives None for a call that it does not cover."""


def einsum(equation: str) -> Labeller:
    """A term for each tensor operand, and one for the result. Optional operands come last."""
    inputs, _, output = equation.replace(" ", "").partition("->")

    def label(node: Node) -> Labels | None:
        tensors = [*operands(node), node]
        written = [*inputs.split(",")[: len(tensors) - 1], output]
        if len(written) != len(tensors):
            return None
        terms = [_term(letters, len(shape(x))) for letters, x in zip(written, tensors, strict=True)]
        if any(len(term) != len(shape(x)) for term, x in zip(terms, tensors, strict=True)):
            return None
        return Labels(tuple(terms[:-1]), terms[-1])

    return label


def _term(letters: str, rank: int) -> Term:
    """The dims that `...` stands for are numbered from the last, as broadcasting aligns them."""
    head, dots, tail = letters.partition("...")
    spare = rank - len(head) - len(tail) if dots else 0
    return (*head, *range(-spare, 0), *tail)


def mixing(node: Node, dims: Iterable[int] = ()) -> Labels:
    """The labels of a node that mixes elements along `dims`, and treats all other dims alike, with broadcasting."""
    rank = len(shape(node))
    mixed = {dim % rank for dim in dims} if rank else set()
    output = tuple(UNSHARDED if dim in mixed else dim for dim in range(rank))
    inputs = tuple(output[rank - len(shape(x)) :] for x in operands(node))
    return Labels(inputs, output)


def along(dims: Callable[[Node], Iterable[int]]) -> Labeller:
    return lambda node: mixing(node, dims(node))


def along_last(count: int) -> Labeller:
    return along(lambda node: last(count))


def along_dim(node: Node) -> Labels:
    return mixing(node, dim_argument(node) or ())


def last(count: int) -> range:
    return range(-count, 0)


def reduction(node: Node) -> Labels | None:
    """An op that reduces its operand along `dim`, or else to a single number."""
    source, dims = tuple(range(len(shape(first_operand(node))))), dim_argument(node)
    if not dims or not source:
        return None if shape(node) else Labels((source,), ())
    reduced = {dim % len(source) for dim in dims}
    if len(shape(node)) == len(source):
        return Labels((source,), tuple(UNSHARDED if dim in reduced else dim for dim in source))
    return Labels((source,), tuple(dim for dim in source if dim not in reduced))


def rearranged(order: Callable[[Node, list[int]], Sequence[Hashable]]) -> Labeller:
    """An op whose result has the dims `order(node, dims)` of its operand's `dims`."""

    def label(node: Node) -> Labels:
        dims = list(range(len(shape(first_operand(node)))))
        return Labels((tuple(dims),), tuple(order(node, dims)))

    return label


def mixes_dim(node: Node, x: Node) -> list[int] | None:
    """A record's `mixes`, for an op that works along its `dim`. None if it is given none."""
    dims = dim_argument(node)
    return None if dims is None else [dim % len(shape(x)) for dim in dims]

"""For each op: given what the ranks need of its result, what they compute and what they need of its operands."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from torch.fx import Node

from dscc.compiler.ir.arguments import first_operand
from dscc.compiler.ir.graph import arguments, aten, operands, shape
from dscc.compiler.ir.ops.labels import GROUPS, HEADS, UNSHARDED, Labels
from dscc.compiler.ir.ops.queries import labels
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.analysis.attention_trial import OnAllHeads
from dscc.passes.sharding.needs import Need, assigned, everything, through_reshape, with_dim
from dscc.runtime.spec.layout import Assignment


@dataclass(frozen=True)
class Local:
    """One op as a rank runs it."""

    gives: Need
    takes: tuple[Need, ...]
    """For each of the op's `operands`."""


def localise(node: Node, need: Need, ranks: int) -> Local:
    """An op without a rule is replicated, which is always right."""
    if rule := _RULES.get(node.target):
        return rule(node, need, ranks)
    if op_info(node).attention:
        return _attention(node, need, ranks)
    if (known := labels(node)) is None:
        return replicated(node)
    if any(GROUPS in term for term in known.inputs):
        return _grouped_heads(node, known, need)
    shardable = {label for term, x in zip(known.inputs, operands(node), strict=True) for label in _spanned(term, x)}
    if node.target is aten.expand.default:  # A rank makes only its own copies.
        shardable |= set(known.output) - {UNSHARDED}
    wanted = zip(known.output, need, strict=True)
    return by_labels(node, known, {label: assignment for label, assignment in wanted if label in shardable})


def replicated(node: Node) -> Local:
    """The op as every rank runs all of it."""
    return Local(everything(shape(node)), tuple(everything(shape(x)) for x in operands(node)))


def by_labels(node: Node, known: Labels, assignments: Mapping[Hashable, Assignment | None]) -> Local:
    """The op with some of its labels sharded. A dim of size 1 is broadcast, and every rank has it."""
    takes = tuple(
        tuple(None if size == 1 else assignments.get(label) for label, size in zip(term, shape(x), strict=True))
        for term, x in zip(known.inputs, operands(node), strict=True)
    )
    return Local(tuple(assignments.get(label) for label in known.output), takes)


def _spanned(term: tuple[Hashable, ...], x: Node) -> list[Hashable]:
    return [label for label, size in zip(term, shape(x), strict=True) if label != UNSHARDED and size != 1]


def _reshape(node: Node, need: Need, ranks: int) -> Local:
    gives, takes = through_reshape(shape(first_operand(node)), shape(node), need, ranks)
    return Local(gives, (takes,))


def is_static_pick(node: Node) -> bool:
    """Whether a slice or a select picks constant indices. Taking just those of its input then does all its work."""
    if node.target not in (aten.slice.Tensor, aten.select.int):
        return False
    x, dim, *bounds = arguments(node)
    return all(type(value) is int for value in (shape(x)[dim], *bounds)) and 0 not in shape(node)


def _slice(node: Node, need: Need, ranks: int) -> Local:
    x, dim, *bounds = arguments(node)
    if not is_static_pick(node):
        return Local(with_dim(need, dim, None), (with_dim(need, dim, None),))
    return Local(need, (with_dim(need, dim, _placed(need[dim], range(*bounds), shape(x)[dim], ranks)),))


def _select(node: Node, need: Need, ranks: int) -> Local:
    x, dim, index = arguments(node)
    picked = _placed(None, range(index, index + 1), shape(x)[dim], ranks) if is_static_pick(node) else None
    return Local(need, ((*need[:dim], picked, *need[dim:]),))


@cache
def _placed(assignment: Assignment | None, positions: range, size: int, ranks: int) -> Assignment | None:
    mask = np.zeros((ranks, size), dtype=np.bool_)
    mask[:, positions.start : positions.stop : positions.step] = assignment.mask if assignment else True
    return assigned(mask)


def _cat(node: Node, need: Need, ranks: int) -> Local:
    parts, dim = arguments(node)
    assignment, sizes = need[dim], tuple(shape(part)[dim] for part in parts)
    pieces = _pieces(assignment, sizes) if assignment and all(isinstance(size, int) for size in sizes) else None
    takes = tuple(with_dim(need, dim, piece) for piece in pieces or [None] * len(parts))
    return Local(need if pieces else with_dim(need, dim, None), takes)


@cache
def _pieces(assignment: Assignment, sizes: tuple[int, ...]) -> list[Assignment | None] | None:
    """None if a rank would have nothing of some part: kernels do not all take empty tensors."""
    masks = [assignment.mask[:, start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
    return [assigned(mask) for mask in masks] if all(mask.any(axis=1).all() for mask in masks) else None


def _repeat(node: Node, need: Need, ranks: int) -> Local:
    """A rank repeats its own indices as often as the model does, so it computes them in every copy."""
    x, counts = arguments(node)
    new, gives, takes = len(counts) - len(shape(x)), list(everything(shape(node))), list(everything(shape(x)))
    for dim, size in enumerate(shape(x)):
        assignment = need[new + dim]
        if assignment and counts[new + dim] == 1:
            gives[new + dim] = takes[dim] = assignment
        elif assignment and isinstance(size, int):
            gives[new + dim], takes[dim] = _copies(assignment, size)
    return Local(tuple(gives), (tuple(takes),))


@cache
def _copies(assignment: Assignment, size: int) -> tuple[Assignment | None, Assignment | None]:
    wanted = np.asarray(assignment.mask.reshape(len(assignment.runs), -1, size).any(axis=1))
    return assigned(np.tile(wanted, assignment.size // size)), assigned(wanted)


def _attention(node: Node, need: Need, ranks: int) -> Local:
    """Rows and heads are independent. A query head needs the key and value head of its group."""
    query, key, value, *_ = arguments(node)
    if isinstance(node.kwargs.get("kernel"), OnAllHeads):
        return replicated(node)
    if len(need) < 3 or shape(key)[:-2] != shape(value)[:-2] or shape(query)[:-2] != shape(node)[:-2]:
        return replicated(node)
    heads = few = need[-3]
    if heads and shape(key)[-3] != shape(query)[-3]:
        static = isinstance(shape(query)[-3], int)
        heads, few = _head_groups(heads, shape(query)[-3] // shape(key)[-3]) if static else (None, None)
    gives = (*need[:-3], heads, None, None)

    def take(position: int, x: Node) -> Need:
        is_key_or_value = position in (1, 2)
        unbroadcast = with_dim(gives, len(gives) - 3, few) if is_key_or_value else gives
        assignments = unbroadcast[len(gives) - len(shape(x)) :]
        return tuple(None if size == 1 else assignment for size, assignment in zip(shape(x), assignments, strict=True))

    return Local(gives, tuple(take(position, x) for position, x in enumerate(operands(node))))


def _grouped_heads(node: Node, known: Labels, need: Need) -> Local:
    """A kernel whose heads share some operands, as query heads share keys."""
    dim = known.output.index(HEADS)
    terms = zip(known.inputs, operands(node), strict=True)
    groups = next(shape(x)[term.index(GROUPS)] for term, x in terms if GROUPS in term)
    if need[dim] is None or not isinstance(shape(node)[dim], int):
        return replicated(node)
    heads, few = _head_groups(need[dim], shape(node)[dim] // groups)
    return by_labels(node, known, {HEADS: heads, GROUPS: few})


@cache
def _head_groups(heads: Assignment, repeats: int) -> tuple[Assignment | None, Assignment | None]:
    """The kernel assigns a rank's query heads evenly to its key heads, so a rank with uneven groups fills them up."""
    grid = heads.mask.reshape(len(heads.runs), -1, repeats)
    groups = np.asarray(grid.any(axis=2))
    for own, used in zip(grid, groups, strict=True):
        if len(set(own[used].sum(axis=1))) > 1:
            own[used] = True
    return assigned(grid.reshape(len(grid), -1)), assigned(groups)


_RULES: dict[Any, Callable[[Node, Need, int], Local]] = {
    aten.reshape.default: _reshape,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.cat.default: _cat,
    aten.repeat.default: _repeat,
}

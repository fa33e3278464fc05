"""The rules for ops that pick, sort and put back elements along the rows' dim, as routers and masked losses do.

They keep rows apart if every index into that dim is a `Pointer`.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand, result_index
from dscc.compiler.ir.graph import Size, arguments, aten, info, operands, settle, shape, symbols
from dscc.compiler.ir.ops.queries import is_view
from dscc.passes.analysis.rows.facts import Axis, Failure, Op, Owned, Pointer, Unproven, common, quotient
from dscc.runtime.ops.experts.dispatch import join_rows, split_rows
from dscc.runtime.ops.portable import grouped_linear

Indices = Sequence[Node | None]
TAKE_COUNTS = (grouped_linear, split_rows)
"""Their last operand counts the rows of each group, which tells a row nothing but its own group."""
_SAME_ELEMENTS = (aten.to.dtype, aten.one_hot.default, aten.sort.default, aten.sort.stable, operator.getitem)


@dataclass(frozen=True)
class _Selection:
    """Two selections in one order that are equally long in every batch have equally much of each row."""

    of: Axis


@dataclass(frozen=True)
class _Sorting:
    key: Node
    descending: bool


@dataclass(frozen=True)
class _Group:
    of: Axis
    counts: Node
    number: int | None


def are_selections(facts: Iterable[Owned]) -> bool:
    return all(fact.axis is None or isinstance(fact.axis.items, _Selection) for fact in facts)


def arange(op: Op) -> Owned:
    if op.node.args not in ((op.size,), (0, op.size), (0, op.size, 1)):
        raise Unproven
    return Owned(0, None, Pointer(None, op.size, permutes=True))


def divided(op: Op, x: Node, divisor: Size) -> Owned:
    """The rule for a pointer's quotient or remainder.

    With `k` entries a token, entry `i` is that of token `i // k`, and its `i % k` tells nothing of the row.
    """
    fact = op.owned[x].under(op.rows)
    pointer = _pointer(fact)
    size, axis = quotient(pointer.size, divisor), pointer.axis or op.rows
    if not size or not quotient(size, settle(axis.count * axis.repeats)):
        raise Unproven
    is_remainder = getattr(op.node.target, "overloadpacket", None) is aten.remainder
    return Owned(op.dim, fact.axis, None if is_remainder else Pointer(axis, size))


def sort(op: Op) -> Owned | Failure:
    ((x, fact),) = op.owned.items()
    fact = fact.under(op.rows)
    if len(shape(x)) > 1:
        return Failure.MIXES
    descending = bool(argument(op.node, "descending"))
    if fact.pointer and (descending or not fact.pointer.permutes):
        raise Unproven
    # Sorting a permutation undoes it.
    axis = fact.pointer.axis if fact.pointer else Axis(_Sorting(x, descending), op.size, source=x)
    gives_indices = op.result is op.node or result_index(op.result) == 1
    return Owned(0, axis, Pointer(fact.axis, op.size, permutes=True) if gives_indices else fact.pointer)


def gather(op: Op) -> Owned | Failure:
    x, dim, index = arguments(op.node)
    return _read(op, x, [None] * (dim % len(shape(x))) + [index])


def scatter(op: Op) -> Owned | Failure:
    """The rule for `scatter`, and for `index_add` and `index_copy`, which take their arguments in the same order."""
    base, dim, index, values, *_ = arguments(op.node)
    return _written(op, base, [None] * (dim % len(shape(base))) + [index], values)


def _read(op: Op, x: Node, indices: Indices) -> Owned | Failure:
    if x not in op.owned:
        return Owned(op.dim, _plain_axis(op, indices))
    fact = op.owned[x]
    if (index := _covering(indices, fact.dim)) is None:
        return Failure.MIXES if any(each in op.owned for each in indices) else replace(fact, dim=op.dim)
    others = [each for each in indices if each is not index]
    if info(index).dtype is torch.bool:
        if _plain_axis(op, others):
            raise Unproven
        fact = fact.under(common(fact.axis, _plain_axis(op, [index])) or op.rows)
        axis: Axis | None = _selected(op, index, fact.axis)
    elif index in op.owned and op.owned[index].pointer:
        used = op.owned[index].under(common(op.owned[index].axis, _plain_axis(op, others)) or fact.axis)
        fact, axis = fact.under(_pointed(op, used, x)), used.axis
    else:
        return Failure.MIXES
    return Owned(op.dim, axis, fact.pointer and replace(fact.pointer, permutes=False))


def _written(op: Op, base: Node, indices: Indices, values: Any) -> Owned | Failure:
    if base not in op.owned or op.owned[base].pointer:
        raise Unproven
    fact, given = op.owned[base], op.owned.get(values)
    if (index := _covering(indices, fact.dim)) is None:
        if any(each in op.owned for each in indices):
            return Failure.MIXES
        return Owned(op.dim, _plain_axis(op, [base, values]))
    others = [each for each in indices if each is not index]
    if info(index).dtype is torch.bool:
        axis = _plain_axis(op, [base, index]) or op.rows
        common(_selected(op, index, axis), _plain_axis(op, [values, *others]))
        return Owned(op.dim, axis)
    if index not in op.owned or not op.owned[index].pointer:
        return Failure.MIXES
    among = common(op.owned[index].axis, _plain_axis(op, others), given.axis if given else None)
    used = op.owned[index].under(among or fact.axis)
    pointer = given.under(used.axis).pointer if given else None
    if pointer and not _pointer(used).permutes:  # Some of the base would be left, and point nowhere.
        raise Unproven
    return Owned(op.dim, _pointed(op, used, base), pointer)


def _covering(indices: Indices, dim: int) -> Node | None:
    """The index that `dim` is indexed by. A mask stands for as many dims as it has."""
    spans = (len(shape(x)) if x and info(x).dtype is torch.bool else 1 for x in indices)
    by_dim = [index for index, span in zip(indices, spans, strict=True) for _ in range(span)]
    return by_dim[dim] if dim < len(by_dim) else None


def _plain_axis(op: Op, values: Iterable[Any]) -> Axis | None:
    facts = [op.owned[x] for x in values if isinstance(x, Node) and x in op.owned]
    if any(fact.pointer for fact in facts):
        raise Unproven
    return common(*(fact.axis for fact in facts))


def _pointer(fact: Owned) -> Pointer:
    if fact.pointer is None or fact.pointer.column is not None:
        raise Unproven
    return fact.pointer


def _pointed(op: Op, index: Owned, x: Node) -> Axis | None:
    """The axis of `x`, which `index` must point into."""
    if _pointer(index).size != op.size_of(x):
        raise Unproven
    return common(_pointer(index).axis, op.owned[x].axis)


def _selected(op: Op, mask: Node, axis: Axis | None) -> Axis:
    axis, before = axis or op.rows, math.prod(shape(mask)[: op.owned[mask].dim])
    return Axis(_Selection(replace(axis, repeats=settle(before * axis.repeats))), op.size, source=mask)


def _nonzero(op: Op) -> Owned:
    (mask,) = op.owned
    axis, dim = _plain_axis(op, [mask]) or op.rows, op.owned[mask].dim
    if op.result is op.node:
        return Owned(0, _selected(op, mask, axis), Pointer(axis, op.size_of(mask), column=dim))
    pointer = Pointer(axis, op.size_of(mask)) if result_index(op.result) == dim else None
    return Owned(0, _selected(op, mask, axis), pointer)


def _masked_select(op: Op) -> Owned | Failure:
    x, mask = arguments(op.node)
    if shape(x) != shape(mask):
        raise Unproven
    return _read(op, x, [mask])


def _sorted_rows(op: Op) -> Axis:
    """The axis of the first operand, which is sorted by the very values that the last one counts."""
    x, *_, counts = operands(op.node)
    axis = _plain_axis(op, op.owned)
    if [*op.owned] != [x] or axis is None or not isinstance(axis.items, _Sorting) or axis.repeats != 1:
        raise Unproven
    counted, pending = set[Node](), [counts]
    while pending:
        if symbols(shape(node := pending.pop())):
            counted.add(_origin(node))
        else:
            pending += node.all_input_nodes
    if axis.items.descending or _origin(axis.items.key) not in counted:
        raise Unproven
    return axis


def _origin(node: Node) -> Node:
    """The value whose elements `node` has, in some order or form."""
    is_index = result_index(node) not in (None, 0)
    has_same_elements = is_view(node) or node.target in _SAME_ELEMENTS
    return _origin(first_operand(node)) if has_same_elements and not is_index else node


def _split(op: Op) -> Owned:
    axis = _sorted_rows(op)
    group = _Group(axis, argument(op.node, "counts"), result_index(op.result))
    return Owned(0, Axis(group, op.size, source=axis.source))


def _join(op: Op) -> Owned:
    axes = [_plain_axis(op, [part]) for part in argument(op.node, "parts")]
    groups = [axis.items if axis else None for axis in axes]
    first = groups[0]
    if not isinstance(first, _Group) or groups != [replace(first, number=n) for n in range(len(groups))]:
        raise Unproven
    return Owned(0, first.of)


RULES: dict[Any, Callable[[Op], Owned | Failure]] = {
    aten.index.Tensor: lambda op: _read(op, *arguments(op.node)),
    aten.index_select.default: gather,
    aten.masked_select.default: _masked_select,
    aten.index_put.default: lambda op: _written(op, *arguments_named(op.node, "self", "indices", "values")),
    **dict.fromkeys((aten.index_add.default, aten.index_copy.default), scatter),
    **dict.fromkeys((aten.nonzero.default, aten.nonzero_numpy.default, aten.where.default), _nonzero),
    grouped_linear: lambda op: Owned(0, _sorted_rows(op)),
    split_rows: _split,
    join_rows: _join,
}

"""For each op that has rows in its operands and in its result: whether it keeps them apart, and where they end up."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, dim_argument
from dscc.compiler.ir.graph import arguments, aten, is_data_dependent, operands, settle, shape, symbols
from dscc.compiler.ir.ops.queries import is_pointwise, is_view, mixed_dims
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.analysis.rows import indexing
from dscc.passes.analysis.rows.facts import Failure, Op, Owned, Unproven, common, quotient
from dscc.runtime.ops.attention.masked import attend

Rule = Callable[[Op], Owned | Failure]

_UNIQUES = (aten._unique2, aten._unique, aten.unique_dim, aten.unique_consecutive)


def followed(op: Op) -> Owned | Failure:
    packet = getattr(op.node.target, "overloadpacket", None)
    rule = _RULES.get(op.node.target) or _RULES.get(packet) or _kept
    try:
        return rule(op) if op.owned else _created(op)
    except Unproven:
        return Failure.UNKNOWN


def read_operands(node: Node) -> list[Node]:
    """The operands that the result depends on. What `attend` is told of its mask only picks a kernel."""
    if node.target is not attend:
        return node.all_input_nodes
    return [x for x in arguments_named(node, "query", "key", "value", "mask") if x is not None]


def _created(op: Op) -> Owned | Failure:
    """A dim of the batch's size, from operands that have none."""
    packet = getattr(op.node.target, "overloadpacket", None)
    if packet in (aten.full, aten.expand) or op_info(op.node).elementwise_draws:
        return Owned(op.dim, None)
    if packet is aten.randint:
        *bounds, _size = op.node.args
        return Failure.MIXES if symbols(bounds) else Owned(op.dim, None)
    if packet is aten.repeat and quotient(op.size, op.rows.count):
        return Owned(op.dim, op.rows)
    if packet is aten.arange:
        return indexing.arange(op)
    return Failure.MIXES if packet in (aten.randperm, aten.slice) else Failure.UNKNOWN


def _kept(op: Op) -> Owned | Failure:
    """An op that works on each index of the rows' dim alone."""
    node = op.node
    for x, fact in op.owned.items():
        if (mixed := mixed_dims(node, x)) is None:
            raise Unproven
        if fact.dim in mixed:
            return Failure.MIXES
    if not is_view(node) and not symbols((node.args, node.kwargs)).isdisjoint(symbols(op.rows.count)):
        return Failure.MIXES if is_pointwise(node) else Failure.UNKNOWN
    if is_pointwise(node) and any(map(is_data_dependent, symbols(node.args))):  # It counts what all rows selected.
        return Failure.MIXES
    pointers = [fact.pointer for fact in op.owned.values() if fact.pointer]
    if any(op.size_of(x) != op.size for x in op.owned) and not indexing.are_selections(op.owned.values()):
        raise Unproven
    keeps_values = is_view(node) or node.target in (aten.to.dtype, aten.detach.default)
    if pointers and (not keeps_values or pointers[0].column is not None):
        raise Unproven
    return Owned(op.dim, common(*(fact.axis for fact in op.owned.values())), *pointers[:1])


def _on_rows(rule: Rule) -> Rule:
    """`rule` is for an op whose `dim` is that of its first operand's rows."""

    def either(op: Op) -> Owned | Failure:
        x = operands(op.node)[0]
        dims = dim_argument(op.node) or []
        return rule(op) if x in op.owned and [op.owned[x].dim] == [dim % len(shape(x)) for dim in dims] else _kept(op)

    return either


def _reshape(op: Op) -> Owned | Failure:
    """The elements before a row's first stay as many as they were."""
    ((x, fact),) = op.owned.items()
    before, after = (settle(math.prod(sizes)) for sizes in (shape(x)[: fact.dim], shape(op.result)[: op.dim]))
    if fact.pointer and fact.pointer.column is not None:
        raise Unproven
    if before == after and op.size == op.size_of(x):
        return replace(fact, dim=op.dim)
    fact = fact.under(op.rows)
    axis = fact.axis or op.rows
    repeats = quotient(settle(before * axis.repeats), after)
    if not repeats or not quotient(op.size, settle(axis.count * repeats)):
        raise Unproven
    return Owned(op.dim, replace(axis, repeats=repeats), fact.pointer and replace(fact.pointer, permutes=False))


def _slice(op: Op) -> Owned | Failure:
    """Entire repeats may be taken, as when two inputs have gone through a layer one below the other."""
    x, _, start, stop, step = arguments(op.node)
    fact = op.owned[x]
    if fact.axis is None and not fact.pointer:
        return fact
    axis = fact.axis or op.rows
    if step != 1 or not (block := quotient(op.size_of(x), axis.repeats)):
        raise Unproven
    first, last = quotient(start, block), quotient(stop, block)
    if first is None or last is None or fact.pointer:
        return Failure.MIXES
    return Owned(op.dim, replace(axis, repeats=settle(last - first)))


def _cat(op: Op) -> Owned | Failure:
    parts = argument(op.node, "tensors")
    if any(x not in op.owned or op.owned[x].pointer for x in parts):
        raise Unproven
    axes = [op.owned[x].axis or op.rows for x in parts]
    if len({(axis.items, quotient(op.size_of(x), axis.repeats)) for x, axis in zip(parts, axes, strict=True)}) > 1:
        raise Unproven
    return Owned(op.dim, replace(axes[0], repeats=settle(sum(axis.repeats for axis in axes))))


def _repeat(op: Op) -> Owned | Failure:
    ((x, fact),) = op.owned.items()
    if not (times := quotient(op.size, op.size_of(x))) or fact.pointer:
        raise Unproven
    return Owned(op.dim, fact.axis and replace(fact.axis, repeats=settle(fact.axis.repeats * times)))


def _select(op: Op) -> Owned | Failure:
    ((_, fact),) = op.owned.items()
    if fact.pointer is None or fact.pointer.column is None:
        return _kept(op)
    points = argument(op.node, "index") == fact.pointer.column
    return Owned(op.dim, fact.axis, replace(fact.pointer, column=None) if points else None)


def _division(op: Op) -> Owned | Failure:
    x, divisor = arguments(op.node)
    floors = op.node.target is not aten.div.Tensor_mode or op.node.kwargs["rounding_mode"]
    points = x in op.owned and op.owned[x].pointer and floors and not isinstance(divisor, Node | float)
    return indexing.divided(op, x, divisor) if points else _kept(op)


_RULES: dict[Any, Rule] = {
    aten.reshape.default: _reshape,
    aten.slice.Tensor: _on_rows(_slice),
    aten.select.int: _select,
    aten.cat.default: _on_rows(_cat),
    aten.repeat.default: _repeat,
    **dict.fromkeys((aten.floor_divide, aten.div.Tensor_mode, aten.remainder), _division),
    **dict.fromkeys((aten.sort, aten.argsort), _on_rows(indexing.sort)),
    aten.gather.default: _on_rows(indexing.gather),
    **dict.fromkeys((aten.scatter, aten.scatter_add, aten.scatter_reduce), _on_rows(indexing.scatter)),
    **dict.fromkeys(_UNIQUES, lambda op: Failure.MIXES),
    **indexing.RULES,
}

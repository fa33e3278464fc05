"""For each op that has rows in its operands and in its result: whether it keeps them apart, and where they end up."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch.fx import Node

from dscc.compiler.ir.canonical import is_pointwise, positional
from dscc.compiler.ir.dataflow import VIEWS
from dscc.compiler.ir.graph import Opaque, arguments, aten, operands, settle, shape, symbols
from dscc.compiler.ir.ops.labels import WHOLE, labels
from dscc.passes.analysis.rows import indexing
from dscc.passes.analysis.rows.facts import Failure, Op, Owned, Unproven, common, quotient
from dscc.runtime.ops.attention.masked import attend
from dscc.runtime.ops.device_kernels import Kernel

Rule = Callable[[Op], Owned | Failure]

_KEEP_VALUES = (*VIEWS, aten.to.dtype, aten.detach.default)
_ATTENTION = (aten.scaled_dot_product_attention.default, attend)
_CLASS_LOSSES = (aten.cross_entropy_loss.default, aten.nll_loss_nd.default)
_ALONG_THEIR_DIM = frozenset(
    getattr(aten, name)
    for name in (
        "slice select cat topk sort argsort argmax argmin max min any all prod gather take_along_dim scatter "
        "scatter_add scatter_reduce cummax cummin logcumsumexp diff var_mean median kthvalue count_nonzero"
    ).split()
)
_RANDOM = (
    *(aten.rand, aten.randn, aten.rand_like, aten.randn_like, aten.randint_like),
    *(aten.bernoulli, aten.uniform, aten.normal_functional, aten.exponential, aten.poisson),
)
_UNIQUES = (aten._unique2, aten._unique, aten.unique_dim, aten.unique_consecutive)


def followed(op: Op) -> Owned | Failure:
    packet = getattr(op.node.target, "overloadpacket", None)
    rule = _RULES.get(op.node.target) or _RULES.get(packet) or _kept
    try:
        return rule(op) if op.owned else _created(op)
    except Unproven:
        return Failure.UNKNOWN


def read_operands(node: Node) -> list[Node]:
    """Those that the result depends on. What `attend` is told of its mask only picks a kernel."""
    return [x for x in node.args[:4] if isinstance(x, Node)] if node.target is attend else node.all_input_nodes


def _created(op: Op) -> Owned | Failure:
    """A dim of the batch's size, from operands that have none."""
    packet = getattr(op.node.target, "overloadpacket", None)
    if packet in (aten.full, aten.expand, *_RANDOM):
        return Owned(op.dim, None)
    if packet is aten.randint and not symbols(op.node.args[:-1]):
        return Owned(op.dim, None)
    if packet is aten.repeat and quotient(op.size, op.rows.count):
        return Owned(op.dim, op.rows)
    if packet is aten.arange:
        return indexing.arange(op)
    return Failure.MIXES if packet in (aten.randperm, aten.randint, aten.slice) else Failure.UNKNOWN


def _kept(op: Op) -> Owned | Failure:
    """An op that works on each index of the rows' dim alone."""
    node = op.node
    if any(fact.dim in _mixed_dims(node, x) for x, fact in op.owned.items()):
        return Failure.MIXES
    if node.target not in VIEWS and not symbols((node.args, node.kwargs)).isdisjoint(symbols(op.rows.count)):
        return Failure.MIXES if is_pointwise(node) else Failure.UNKNOWN
    pointers = [fact.pointer for fact in op.owned.values() if fact.pointer]
    if any(op.size_of(x) != op.size for x in op.owned) and not indexing.are_selections(op.owned.values()):
        raise Unproven
    if pointers and (node.target not in _KEEP_VALUES or pointers[0].column is not None):
        raise Unproven
    return Owned(op.dim, common(*(fact.axis for fact in op.owned.values())), *pointers[:1])


def _mixed_dims(node: Node, x: Node) -> Iterable[int]:
    """The dims of the operand `x` along which an element of the result reads other indices than its own."""
    rank, packet = len(shape(x)), getattr(node.target, "overloadpacket", None)
    if is_pointwise(node) or packet in (aten.one_hot, *_RANDOM):
        return ()
    if isinstance(node.target, Opaque) and issubclass(node.target.function, Kernel):
        return range(1, rank)
    if packet is aten.multinomial:
        return (rank - 1,)
    if node.target in _ATTENTION:
        return range(rank - 2, rank)
    if node.target in _CLASS_LOSSES:
        return (1,) if shape(x) == shape(arguments(node)[0]) else ()
    if node.target is aten.batch_norm.default:
        return range(rank) if node.args[5] else (1,)
    if node.target is aten.pad.default:
        return [rank - 1 - index // 2 for index, width in enumerate(arguments(node)[1]) if width != 0]
    if packet in _ALONG_THEIR_DIM and (dims := _dim_argument(node)) is not None:
        return [dim % rank for dim in dims]
    if known := labels(node):
        terms = (term for operand, term in zip(operands(node), known.inputs, strict=True) if operand is x)
        return [dim for term in terms for dim, label in enumerate(term) if label == WHOLE or label not in known.output]
    raise Unproven


def _dim_argument(node: Node) -> list[int] | None:
    names = [name for name, _ in positional(node.target)]
    default = -1 if getattr(node.target, "overloadpacket", None) in (aten.sort, aten.argsort) else None
    dims: Any = node.args[names.index("dim")] if "dim" in names else node.kwargs.get("dim", default)
    return [dims] if isinstance(dims, int) else dims or None


def _on_rows(rule: Rule) -> Rule:
    """`rule` is for an op whose `dim` is that of its first operand's rows."""

    def either(op: Op) -> Owned | Failure:
        x = operands(op.node)[0]
        dims = _dim_argument(op.node) or []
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
    """Whole repeats may be taken, as when two inputs have gone through a layer one below the other."""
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
    parts = arguments(op.node)[0]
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
    points = arguments(op.node)[2] == fact.pointer.column
    return Owned(op.dim, fact.axis, replace(fact.pointer, column=None) if points else None)


def _division(op: Op) -> Owned | Failure:
    x, divisor = arguments(op.node)[:2]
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

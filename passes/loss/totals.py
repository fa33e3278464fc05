"""Counts of the batch, such as `mask.sum()` and `labels.numel()`, become *totals*: sums over the whole step."""

import math
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, first_operand, set_argument
from dscc.compiler.ir.dataflow import analyse, ancestors
from dscc.compiler.ir.graph import (
    Ambient,
    Trace,
    aten,
    cast,
    info,
    insert,
    operands,
    set_operands,
    settle,
    shape,
    substitute,
    symbols,
    wrap,
)
from dscc.passes.analysis.batch_counts import rows_of, spans_rows, total, total_of

SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.count_nonzero.default)
MEANS = (aten.mean.default, aten.mean.dim)
SCALINGS = (aten.mul.Tensor, aten.div.Tensor)
_ON_TENSORS = {
    "Add": aten.add.Tensor,
    "Mul": aten.mul.Tensor,
    "Pow": aten.pow.Tensor_Tensor,
    "Max": aten.maximum.default,
    "Min": aten.minimum.default,
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), aten.div.Tensor),
    "ToFloat": None,
}


def make_totals(trace: Trace) -> None:
    _total_reductions(trace)
    _total_sizes(trace)


def within_micro_batch(value: Node) -> Node:
    """`value` with the micro-batch's own counts in place of the totals, for what is taken over that alone."""
    copies: dict[Node, Node] = {}
    totals = value.graph.find_nodes(op="call_function", target=total)
    follows_a_total = bool(totals) and min(totals) <= value
    sources = sorted(ancestors([value])) if follows_a_total else []
    for node in sources:
        if node.target is total and isinstance(count := argument(node, "count"), Node):
            copies[node] = cast(node, count, torch.float32)
        elif node.target is total:
            options = {"dtype": torch.float32, "device": Ambient.DEVICE}
            copies[node] = insert(node, aten.full.default, [], argument(node, "count"), kwargs=options)
        elif not copies.keys().isdisjoint(node.all_input_nodes):
            copies[node] = insert(node, node.target, *node.args, kwargs=node.kwargs)  # type: ignore[arg-type]
            set_operands(copies[node], [copies.get(x, x) for x in operands(node)])
    return copies.get(value, value)


def _total_reductions(trace: Trace) -> None:
    """The prelude runs once, so a count cannot be made from another total."""
    flow, late = analyse(trace), set[Node]()
    for node in list(trace.graph.nodes):
        if not late.isdisjoint(node.all_input_nodes):
            late.add(node)
        elif node.target in (*SUMS, *MEANS) and flow.is_fixed(node) and not shape(node):
            late.update(filter(None, [_total_reduction(trace, node)]))


def _total_reduction(trace: Trace, node: Node) -> Node | None:
    """Put the whole batch's sum or mean in the place of a micro-batch's, if `node` is one."""
    source, dtype = first_operand(node), info(node).dtype
    while node.target in SUMS and source.target in (*SUMS, aten.to.dtype) and not spans_rows(trace, source):
        source = first_operand(source)
    if not spans_rows(trace, source) or (node.target in MEANS and symbols(shape(source)) - trace.hints.keys()):
        return None
    summed = wrap(node, total, node, dtype=torch.float32)
    if node.target in MEANS:
        node.target = SUMS[MEANS.index(node.target)]
        return wrap(summed, aten.div.Tensor, summed, total_of(summed, settle(math.prod(shape(source)))))
    return summed if dtype and dtype.is_floating_point else wrap(summed, aten.to.dtype, summed, dtype, dtype=dtype)


def _total_sizes(trace: Trace) -> None:
    """Where the number of rows enters the arithmetic, as a factor or as a scalar tensor."""
    rows = rows_of(trace)
    for node in list(trace.graph.nodes):
        dtype = info(node).dtype
        scalar = node.target is aten.full.default and not shape(node)
        factor = node.target in SCALINGS and dtype is not None and dtype.is_floating_point
        if not scalar and not factor:
            continue
        size = argument(node, "fill_value" if scalar else "other")
        if rows in symbols(size) and (over_step := _over_the_step(node, size, rows)):
            if scalar:
                substitute(node, cast(node, over_step, dtype))
            else:
                set_argument(node, "other", over_step)


def _over_the_step(anchor: Node, size: Any, rows: sympy.Symbol) -> Node | None:
    """An expression of the rows as a tensor, with each part that is proportional to them made a total."""
    if rows not in symbols(size):
        options = {"dtype": torch.float32, "device": Ambient.DEVICE}
        value = float(size) if size.is_number else size
        return insert(anchor, aten.full.default, [], value, kwargs=options, shape=(), dtype=torch.float32)
    if rows not in symbols(sympy.cancel(size / rows)):
        return total_of(anchor, size)
    kind = type(size).__name__
    parts = [_over_the_step(anchor, part, rows) for part in size.args] if kind in _ON_TENSORS else [None]
    if None in parts:
        return None
    return reduce(lambda left, right: insert(anchor, _ON_TENSORS[kind], left, right, like=left), parts)

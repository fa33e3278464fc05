"""Makes each scalar that the model returns beside its loss the one that it would return on the whole batch.

A metric needs no gradient, so its last ops can wait until the step is over. Each micro-batch reports the *terms* in
which it loses the batch's dim, which are sums and extrema, and the host applies the rest as a formula.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, first_operand, parameters, producer, result_index, set_argument
from dscc.compiler.ir.dataflow import analyse, ancestors
from dscc.compiler.ir.graph import Trace, aten, cast, info, insert, number, settle, shape, symbols, wrap
from dscc.compiler.ir.ops.queries import is_view
from dscc.passes.analysis.batch_counts import rows_of, spans_rows, total
from dscc.passes.loss.additive import Terms
from dscc.passes.loss.totals import MEANS, SUMS, within_micro_batch
from dscc.runtime.rank.block import Block
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.formula import MAX, MIN, NUMBER, SUM, Formula

_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "pow", "square", "sqrt", "rsqrt", "abs", "where"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sigmoid", "log_sigmoid", "tanh", "relu"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "nan_to_num", "gt", "ge", "lt", "le", "eq", "ne"),
}
_SAME_VALUE = {"detach", "alias", "clone", "reshape", "unsqueeze", "squeeze", "contiguous"}
_EXTREMA = {"max": MAX, "amax": MAX, "largest": MAX, "min": MIN, "amin": MIN}


class _Inexact(Exception):
    """No terms give the metric's value on the whole batch."""


def metric_reports(trace: Trace) -> list[Node]:
    return list(trace.graph.find_nodes(op="call_function", target=Block.report_metric))


def mask_hits(trace: Trace) -> None:
    """Spells out that `scores.argmax(-1) == labels` is false at an ignored label, so that its place is not needed."""
    comparisons = trace.graph.find_nodes(op="call_function", target=aten.eq.Tensor)
    if not (comparisons and metric_reports(trace)):
        return
    flow, of_loss = analyse(trace), ancestors([trace.loss])
    for hits in (node for node in comparisons if node not in of_loss and len(node.all_input_nodes) == 2):
        guesses, labels = sorted(hits.all_input_nodes, key=flow.is_fixed)
        while is_view(guesses):
            guesses = first_operand(guesses)
        is_index = guesses.target is aten.argmax.default or (
            producer(guesses).target is aten.max.dim and result_index(guesses) == 1
        )
        if is_index and flow.is_fixed(labels) and shape(labels) == shape(hits):
            possible = insert(hits, aten.ge.Scalar, labels, 0)
            wrap(hits, aten.__and__.Tensor, hits, possible)


def split_metrics(trace: Trace, terms: Terms, mixes_rows: Callable[[Node], bool]) -> None:
    """Has each report give its metric's terms, and leaves the formulas in the trace.

    The loss's `terms` are reused, so that a mean which is both a metric and a part of the loss is summed once.
    """
    reports = metric_reports(trace)
    batchless = set(trace.graph.nodes) - analyse(trace).from_batch if reports else set()
    for report in reports:
        name, (value,) = argument(report, "name"), argument(report, "terms")
        splitter = _Splitter(trace, terms, report, batchless)
        try:
            if mixes_rows(value):
                raise _Inexact
            formula = splitter.formula(value)
        except _Inexact:
            splitter.leaves.clear()
            formula = splitter.averaged(within_micro_batch(value))
            if not trace.pools:  # Else the user has been told so of the whole result.
                trace.note(f"the metric {name} is taken over each micro-batch, and then averaged")
        set_argument(report, "terms", [term for _, term in splitter.leaves])
        trace.metrics = {**trace.metrics, name: formula}


class _Splitter:
    def __init__(self, trace: Trace, terms: Terms, report: Node, batchless: set[Node]) -> None:
        self._trace, self._terms, self._report, self._batchless = trace, terms, report, batchless
        self.leaves: list[tuple[str, Any]] = []

    def formula(self, node: Node) -> Formula:
        if (constant := number(node)) is not None:
            return NUMBER, constant
        if node.target is total:
            return self._leaf(SUM, argument(node, "count"))
        if node in self._batchless or node.op == "placeholder":
            return self.averaged(node)
        if any(spans_rows(self._trace, x) for x in node.all_input_nodes):
            return self._over_rows(node)
        is_scalar = all(math.prod(shape(x)) == 1 and info(x).dtype for x in node.all_input_nodes)
        if not is_scalar or symbols(node.args) or self._trace.rows_escaped:
            return self._linear(node)
        name, dtype = _name(node), info(node).dtype
        if name in _SAME_VALUE:
            return self.formula(first_operand(node))
        if name == "to" and dtype:
            operand = self.formula(first_operand(node))
            return ("ne", operand, 0) if dtype is torch.bool else ("mul", operand, 1.0)
        if name in _ARITHMETIC and not node.kwargs:
            return name, *(self.formula(x) if isinstance(x, Node) else x for x in node.args)
        return self._linear(node)

    def averaged(self, node: Node) -> Formula:
        """The mean of its values in the micro-batches, by their rows."""
        rows, wide = rows_of(self._trace), cast(self._report, node, _at_least_fp32(node))
        weighed = insert(self._report, aten.mul.Tensor, wide, rows, like=wide)
        mean = "div", self._leaf(SUM, weighed), self._leaf(SUM, rows)
        return ("ne", mean, 0) if info(node).dtype is torch.bool else mean

    def _over_rows(self, node: Node) -> Formula:
        name = _name(node)
        if summed := self._terms.summed(node):
            return self._leaf(SUM, node) if summed is node else self.formula(summed)
        if not info(node).dtype or len(node.all_input_nodes) > 1:
            raise _Inexact
        x = first_operand(node)
        if name in _EXTREMA:
            return self._leaf(_EXTREMA[name], node)
        if name == "any":
            return "ne", self._leaf(SUM, node), 0
        if name == "all":
            return "ne", self._leaf(MIN, node), 0
        if node.target in MEANS:  # Of as many elements as some values select.
            return "div", self._sum(node, x), self._count(x)
        if name in ("var", "std"):
            variance = self._variance(node, x)
            return variance if name == "var" else ("sqrt", variance)
        raise _Inexact

    def _variance(self, node: Node, x: Node) -> Formula:
        """From the first two moments, which in fp64 keep enough digits when they cancel."""
        correction = argument(node, "correction" if "correction" in parameters(node.target) else "unbiased")
        wide = cast(node, x, torch.float64)
        squares = insert(node, aten.mul.Tensor, wide, wide, like=wide)
        count, first = self._count(x), self._sum(node, wide)
        deviations = "sub", self._sum(node, squares), ("div", ("square", first), count)
        return "div", ("relu", deviations), ("sub", count, 1 if correction is None else float(correction))

    def _linear(self, node: Node) -> Formula:
        """As the loss is made additive, but what keeps a metric from that says nothing of the loss."""
        scratch = replace(self._trace, notes=[], pools=False, mixing=None)
        try:
            (term,) = self._terms.of_another(scratch).additive_terms([node])
        except DsccError as error:
            raise _Inexact from error
        if scratch.pools:
            raise _Inexact
        return self._leaf(SUM, term)

    def _sum(self, anchor: Node, x: Node) -> Formula:
        dtype = _at_least_fp32(x)
        return self._leaf(SUM, insert(anchor, SUMS[0], x, kwargs={"dtype": dtype}, shape=(), dtype=dtype))

    def _count(self, x: Node) -> Formula:
        return self._leaf(SUM, settle(math.prod(shape(x))))

    def _leaf(self, kind: str, term: Any) -> Formula:
        if (kind, term) not in self.leaves:
            self.leaves.append((kind, term))
        return kind, self.leaves.index((kind, term))


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _at_least_fp32(node: Node) -> torch.dtype:
    return torch.promote_types(info(node).dtype or torch.float32, torch.float32)

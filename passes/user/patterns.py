"""Finds the subgraphs that compute what a small function does, and replaces them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.capture.functions import splice, trace_function
from dscc.compiler.ir.dataflow import remove_dead
from dscc.compiler.ir.frames import cite
from dscc.compiler.ir.graph import Info, Trace, annotate, aten, common_scope, form, info, operands, shape
from dscc.passes.cleanup.simplify import simplify
from dscc.runtime.spec.errors import DsccError

Function = Callable[..., Any]
Binding = dict[Node, Node]

MOST_INPUTS = 6
_TRIAL_FORMS = (*(Info((4,) * rank, torch.float32) for rank in (3, 2, 1, 4)), Info((4, 4), torch.bool))
_COMMUTE = (aten.add.Tensor, aten.mul.Tensor)


@dataclass(frozen=True)
class Subgraph:
    inputs: tuple[Node, ...]
    nodes: tuple[Node, ...]
    """In order, with the result last."""


def find_subgraphs(trace: Trace, pattern: Function) -> list[Subgraph]:
    """The separate places where `trace` runs the ops of `pattern`, with only its result used elsewhere.

    Which ops a function runs is learned on made-up tensors. Their arguments depend on the shapes, so each candidate
    is then compared with the function traced on that candidate's own.
    """

    @cache
    def traced(forms: tuple[Info, ...]) -> Trace:
        result = trace_function(pattern, forms, trace)
        simplify(result)
        return result

    sketch, taken, found = traced(_trial_inputs(pattern)), set[Node](), list[Subgraph]()
    if sketch.loss.op != "call_function" or not all(x.users for x in sketch.graph.find_nodes(op="placeholder")):
        return []
    for node in trace.graph.find_nodes(op="call_function", target=sketch.loss.target):
        for rough in _bindings(sketch.loss, node, {}, exact=False):
            forms = tuple(Info(shape(x), info(x).dtype) for x in _subgraph(sketch, rough).inputs)
            with suppress(DsccError):
                exact = traced(forms)
                options = (_subgraph(exact, binding) for binding in _bindings(exact.loss, node, {}, exact=True))
                if match := next((x for x in options if _is_closed(x) and taken.isdisjoint(x.nodes)), None):
                    taken.update(match.nodes)
                    found.append(match)
                    break
    return found


def replace_subgraphs(trace: Trace, subgraphs: list[Subgraph], function: Function) -> None:
    moved: Binding = {}
    for subgraph in subgraphs:
        old = annotate(subgraph.nodes[-1], scope=common_scope(subgraph.nodes))
        new = moved[old] = splice(trace, old, function, [moved.get(x, x) for x in subgraph.inputs])
        if (shape(new), info(new).dtype) != (shape(old), info(old).dtype):
            raise DsccError(
                f"{getattr(function, '__name__', 'the replacement')} returns {info(new).dtype}{list(shape(new))} "
                f"in place of {info(old).dtype}{list(shape(old))} at {info(old).line}"
            )
        old.replace_all_uses_with(new)
    remove_dead(trace.graph)


def _trial_inputs(pattern: Function) -> tuple[Info, ...]:
    """The first forms of tensor on which the function runs."""
    parameters = inspect.signature(pattern).parameters.values()
    count, code = sum(p.default is p.empty for p in parameters), getattr(pattern, "__code__", None)
    where = code and cite(code.co_filename, code.co_firstlineno, None)
    if not 1 <= count <= MOST_INPUTS:
        raise DsccError(f"a pattern takes 1 to {MOST_INPUTS} tensors, not {count}", where)
    failure: Exception | None = None
    for forms in product(_TRIAL_FORMS, repeat=count):
        try:
            with torch.random.fork_rng([]):
                pattern(*(torch.ones(x.shape, dtype=x.dtype) for x in forms))
        except Exception as error:
            failure = failure or error
        else:
            return forms
    raise DsccError(f"the pattern runs on no small tensors: {failure}", where, "take its sizes from its inputs")


def _bindings(wanted: Node, node: Node, bound: Binding, *, exact: bool) -> Iterator[Binding]:
    """Each way to extend `bound` so that `node` is the pattern's `wanted`."""
    if wanted in bound or wanted.op == "placeholder":
        if bound.get(wanted, node) is node and info(node).dtype:
            yield bound | {wanted: node}
        return
    if (wanted.op, wanted.target) != (node.op, node.target) or (exact and form(wanted, type) != form(node, type)):
        return
    theirs, ours = operands(wanted), operands(node)
    if len(ours) != len(theirs):
        return
    commutes = node.target in _COMMUTE and not node.kwargs
    orders = [ours, ours[::-1]] if commutes else [ours]
    for order in orders:
        options = [bound | {wanted: node}]
        for left, right in zip(theirs, order, strict=True):
            options = [more for option in options for more in _bindings(left, right, option, exact=exact)]
        yield from options


def _subgraph(pattern: Trace, binding: Binding) -> Subgraph:
    inputs = (binding[x] for x in pattern.graph.find_nodes(op="placeholder"))
    return Subgraph(tuple(inputs), tuple(sorted({binding[x] for x in binding if x.op == "call_function"})))


def _is_closed(subgraph: Subgraph) -> bool:
    return all(user in subgraph.nodes for node in subgraph.nodes[:-1] for user in node.users)

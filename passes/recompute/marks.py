"""Chooses parts of the graph to recompute in backward, or to hand to `torch.compile`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from torch.fx import Node

from dscc.compiler.ir.enclosing import enclose, mark_call
from dscc.compiler.ir.graph import Call, Mode, Trace, common_scope, info
from dscc.compiler.ir.ops.queries import written
from dscc.runtime.spec.errors import DsccError


def mark_modules(trace: Trace, chosen: Callable[[str], bool], mode: Mode) -> int:
    """Mark each outermost call whose path is `chosen`, and return how many there are."""
    calls = defaultdict[Call, list[Node]](list)
    for node in trace.graph.nodes:
        if call := next((call for call in info(node).scope if chosen(call.path) and not call.invented), None):
            calls[call].append(node)
    for call, nodes in calls.items():
        _require_repeatable(nodes, mode)
        if call.mode is None:
            mark_call(nodes, call, mode)
        elif call.mode is not mode:
            scope = info(nodes[0]).scope
            _enclose(trace, [nodes], mode, scope[: scope.index(call) + 1])
    return len(calls)


def mark_subgraphs(trace: Trace, subgraphs: Iterable[Sequence[Node]], mode: Mode, *, tile: int | None = None) -> None:
    groups = list(subgraphs)
    for nodes in groups:
        _require_repeatable(nodes, mode)
    _enclose(trace, groups, mode, tile=tile)


def _enclose(
    trace: Trace,
    groups: list[Sequence[Node]],
    mode: Mode,
    outer: tuple[Call, ...] | None = None,
    *,
    tile: int | None = None,
) -> None:
    """New modules are numbered within their parent's call, so that blocks that were alike stay alike."""
    scopes = {info(node).scope for node in trace.graph.nodes}
    invented = {scope[: depth + 1] for scope in scopes for depth, call in enumerate(scope) if call.invented}
    counts = Counter(scope[:-1] for scope in invented)
    for nodes in groups:
        parent = common_scope(nodes) if outer is None else outer
        enclose(nodes, mode, f"{mode.value}_{counts[parent]}", parent, tile=tile)
        counts[parent] += 1


def _require_repeatable(nodes: Sequence[Node], mode: Mode) -> None:
    if mode not in (Mode.RECOMPUTED, Mode.OFFLOADED):
        return
    for node in nodes:
        if written(node):
            raise DsccError(
                f"cannot checkpoint {info(node).path}: it updates a buffer, and would do so twice ({info(node).line})",
                "checkpoint the modules around it one by one",
            )

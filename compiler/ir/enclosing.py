"""Marks some nodes of a graph as one call that is run in a special way: recomputed, tiled or compiled."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from torch.fx import Graph, Node

from dscc.compiler.ir.graph import Call, Mode, annotate, common_scope, info


def mark_call(nodes: Sequence[Node], call: Call, mode: Mode) -> None:
    """`nodes` are all those of a module's `call`."""
    marked = replace(call, mode=mode)
    for node in nodes:
        annotate(node, scope=tuple(marked if other == call else other for other in info(node).scope))


def enclose(
    nodes: Sequence[Node], mode: Mode, name: str, outer: tuple[Call, ...] | None = None, *, tile: int | None = None
) -> None:
    """Put `nodes` in a call of a new module `name`, inside `outer`: by default, the calls that they share."""
    outer = common_scope(nodes) if outer is None else outer
    path, turn = (f"{outer[-1].path}.{name}", outer[-1].turn) if outer else (name, 0)
    call = Call(path, turn, mode.value.title(), info(nodes[0]).line, mode, invented=True, tile=tile)
    for node in nodes:
        annotate(node, scope=(*outer, call, *info(node).scope[len(outer) :]))


def lift_modes(graph: Graph) -> None:
    """A module that does nothing but call an invented one takes that one's mode, and its place."""
    children = defaultdict[tuple[Call, ...], set[Call | None]](set)
    for scope in {info(node).scope for node in graph.nodes}:
        for depth in range(1, len(scope) + 1):
            children[scope[:depth]].add(scope[depth] if depth < len(scope) else None)

    @cache
    def lifted(scope: tuple[Call, ...]) -> int | None:
        only = (d for d, call in enumerate(scope) if d and call.invented and children[scope[:d]] == {call})
        return next((depth for depth in only if scope[depth - 1].mode is None), None)

    for node in graph.nodes:
        if at := lifted(scope := info(node).scope):
            annotate(node, scope=(*scope[: at - 1], replace(scope[at - 1], mode=scope[at].mode), *scope[at + 1 :]))

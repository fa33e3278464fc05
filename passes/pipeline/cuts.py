"""Chooses where a pipeline is cut: after layers or inside them, so that the slowest stage is as quick as it can be."""

from collections.abc import Sequence
from itertools import accumulate, combinations
from typing import NamedTuple

from torch.fx import Node

from dscc.compiler.ir.dataflow import Dataflow, analyse
from dscc.compiler.ir.graph import Call, Trace, info
from dscc.passes.analysis.cost import Cost
from dscc.passes.pipeline.sub_blocks import sub_block_ends
from dscc.runtime.spec.errors import DsccError

CLEAR_GAIN = 0.03
"""The share of its load that cuts inside layers must take off the busiest stage."""


class _Balance(NamedTuple):
    """Some stages, and how evenly they are loaded. The best sorts first."""

    busiest: int
    squares: int
    """The sum of the squared loads, which breaks ties."""
    stops: tuple[int, ...]


def balanced_cuts(trace: Trace, stages: int, given: Sequence[Call] = (), *, inner: bool = True) -> list[Call]:
    """The calls to cut after, in order: those `given`, and as many more as `stages` takes.

    With `inner`, those may end a sub-block of a layer.
    """
    cost, nodes, flow = Cost(trace), list(trace.graph.nodes), analyse(trace)
    loads = [_load(node, flow, cost) for node in nodes]
    done = list(accumulate(loads, initial=0))
    ends = {call: index + 1 for index, node in enumerate(nodes) if loads[index] for call in info(node).scope}
    layers = _layers(trace, flow, cost)
    has_free_cuts = len(given) < stages - 1
    if has_free_cuts:
        _require_enough_layers(trace, stages, layers)
    _require_load_between(given, ends)

    last_matmul = max((index for index, node in enumerate(nodes) if cost.flops(node)), default=0)
    candidates = [call for call in layers if ends[call] <= last_matmul]
    places = {ends[call]: call for call in (*candidates, *given)}
    required = {ends[call] for call in given}
    best = _balance(done, sorted(places), required, stages, limit=done[-1])
    assert best is not None, "all layers but the last are places, so there are enough"

    limit = (1 - CLEAR_GAIN) * best.busiest
    if inner and has_free_cuts and limit * stages >= done[-1]:
        places = {ends[call]: call for call in sub_block_ends(trace, layers, flow, cost)} | places
        best = _balance(done, sorted(places), required, stages, limit) or best
    return [places[stop] for stop in best.stops[:-1]]


def layers_of(trace: Trace) -> list[Call]:
    """The calls that a pipeline may be cut after, and that `--recompute` repeats."""
    return _layers(trace, analyse(trace), Cost(trace))


def _load(node: Node, flow: Dataflow, cost: Cost) -> int:
    """Its FLOPs, forwards and backwards. Other ops than matmuls count a little, so that any model can be cut."""
    if flow.is_fixed(node) or not node.args:
        return 0
    flops = cost.flops(node) + cost.backward_flops(node, flow.differentiable)
    return int(flops + (3 if node in flow.differentiable else 1) * cost.elements(node))


def _layers(trace: Trace, flow: Dataflow, cost: Cost) -> list[Call]:
    """The outermost items of module lists that hold a matmul; without such, the outermost modules that do."""
    matmuls = [node for node in trace.graph.nodes if cost.flops(node) and not flow.is_fixed(node)]
    scopes = [info(node).scope for node in matmuls if info(node).scope]
    items = (next((call for call in scope if call.in_list), None) for scope in scopes)
    listed = list(dict.fromkeys(item for item in items if item))
    if len(listed) > 1:
        return listed
    for depth in range(1, max(map(len, scopes), default=0) + 1):
        level = list(dict.fromkeys(scope[:depth][-1] for scope in scopes))
        if len(level) > 1:
            return level
    return listed


def _require_enough_layers(trace: Trace, stages: int, layers: Sequence[Call]) -> None:
    if stages > len(layers):
        span = f" ({layers[0].path} to {layers[-1].path})" if layers else ""
        raise DsccError(
            f"pp{stages} has more stages than {trace.name} has layers: it has {len(layers)}{span}",
            f"use pp{max(len(layers), 1)} or less, or name every cut with cut_pipeline",
        )


def _require_load_between(given: Sequence[Call], ends: dict[Call, int]) -> None:
    for call in given:
        if call not in ends:
            raise DsccError(f"cannot cut after {call.path}: it computes nothing from a weight", "cut after a layer")
    for left, right in combinations(given, 2):
        if ends[left] == ends[right]:
            raise DsccError(f"the cuts after {left.path} and {right.path} leave a stage empty", "keep one of them")


def _balance(done: list[int], places: list[int], required: set[int], stages: int, limit: float) -> _Balance | None:
    """The best stages that end at `places`, all `required` among them; None if one must have more load than `limit`.

    `done[place]` is the load of all that comes before a place.
    """
    points = [0, *places, len(done) - 1]
    best = {0: _Balance(0, 0, ())}
    for _ in range(stages):
        reached: dict[int, _Balance] = {}
        for start, so_far in best.items():
            for stop in points[points.index(start) + 1 :]:
                load = done[stop] - done[start]
                if load > limit:
                    break
                option = _Balance(max(so_far.busiest, load), so_far.squares + load * load, (*so_far.stops, stop))
                reached[stop] = min(reached.get(stop, option), option)
                if stop in required:
                    break
        best = reached
    return best.get(points[-1])

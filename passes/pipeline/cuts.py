"""Chooses where a pipeline is cut: after layers or inside them, so that the slowest stage is as quick as it can be."""

from collections.abc import Sequence
from itertools import accumulate, combinations

from torch.fx import Node

from dscc.compiler.ir.dataflow import analyse
from dscc.compiler.ir.graph import Call, Trace, info
from dscc.passes.analysis.cost import Cost
from dscc.passes.pipeline.sub_blocks import sub_block_ends
from dscc.runtime.spec.errors import DsccError

CLEAR_GAIN = 0.03
"""The share of its work that cuts inside layers must take off the busiest stage."""


def balanced_cuts(trace: Trace, stages: int, given: Sequence[Call] = (), *, inner: bool = True) -> list[Call]:
    """The calls to cut after, in order: those `given`, and as many more as `stages` takes.

    With `inner`, those may end a sub-block of a layer.
    """
    cost, nodes, flow = Cost(trace), list(trace.graph.nodes), analyse(trace)
    # Ops that are no matrix product count a little, so that a model without any can be cut too.
    work = [0 if flow.is_fixed(node) else cost.flops(node) + cost.elements(node) * bool(node.args) for node in nodes]
    done = list(accumulate(work, initial=0))
    ends = {call: index + 1 for index, node in enumerate(nodes) if work[index] for call in info(node).scope}
    layers = _layers([node for node in nodes if cost.flops(node) and not flow.is_fixed(node)])
    if stages > len(layers) and len(given) < stages - 1:
        span = f" ({layers[0].path} to {layers[-1].path})" if layers else ""
        raise DsccError(
            f"pp{stages} has more stages than {trace.name} has layers: it has {len(layers)}{span}",
            f"use pp{max(len(layers), 1)} or less, or name every cut with cut_pipeline",
        )
    for call in given:
        if call not in ends:
            raise DsccError(f"cannot cut after {call.path}: it computes nothing from a weight", "cut after a layer")
    for left, right in combinations(given, 2):
        if ends[left] == ends[right]:
            raise DsccError(f"the cuts after {left.path} and {right.path} leave a stage empty", "keep one of them")
    last_matmul = max((index for index, node in enumerate(nodes) if cost.flops(node)), default=0)
    places = {ends[call]: call for call in (*(call for call in layers if ends[call] <= last_matmul), *given)}
    required = {ends[call] for call in given}
    busiest, chosen = _partition(done, sorted(places), required, stages, done[-1])
    if inner and len(given) < stages - 1 and (limit := (1 - CLEAR_GAIN) * busiest) * stages >= done[-1]:
        places = {ends[call]: call for call in sub_block_ends(trace, layers, flow, cost)} | places
        chosen = _partition(done, sorted(places), required, stages, limit)[1] or chosen
    return [places[end] for end in chosen]


def layers_of(trace: Trace) -> list[Call]:
    """The calls that a pipeline may be cut after, and that `--recompute` repeats."""
    cost, flow = Cost(trace), analyse(trace)
    return _layers([node for node in trace.graph.nodes if cost.flops(node) and not flow.is_fixed(node)])


def _layers(products: list[Node]) -> list[Call]:
    """The outermost items of module lists that hold a matrix product; without such, the outermost modules that do."""
    scopes = [info(node).scope for node in products]
    listed = list(dict.fromkeys(filter(None, (next((c for c in scope if c.in_list), None) for scope in scopes))))
    levels = (
        list(dict.fromkeys(s[:depth][-1] for s in scopes if s))
        for depth in range(1, max(map(len, scopes), default=0) + 1)
    )
    return listed if len(listed) > 1 else next((level for level in levels if len(level) > 1), listed)


def _partition(
    done: list[int], places: list[int], required: set[int], stages: int, limit: float
) -> tuple[int, list[int]]:
    """The least work in the busiest stage, and the `stages - 1` places for that, all `required` among them.

    There are no places if some stage would have more than `limit`.
    """
    points = [0, *places, len(done) - 1]
    best: dict[int, tuple[tuple[int, int], list[int]]] = {0: ((0, 0), [])}
    for _ in range(stages):
        reached: dict[int, tuple[tuple[int, int], list[int]]] = {}
        for start, ((busiest, squares), path) in best.items():
            for stop in points[points.index(start) + 1 :]:
                if (work := done[stop] - done[start]) > limit:
                    break
                option = (max(busiest, work), squares + work * work), [*path, stop]
                reached[stop] = min(reached.get(stop, option), option)
                if stop in required:
                    break
        best = reached
    (busiest, _), path = best.get(points[-1], ((0, 0), []))
    return busiest, path[:-1]

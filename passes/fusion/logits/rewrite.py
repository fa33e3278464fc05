"""Replaces each head whose logits are only reduced over the vocabulary by one `reduce_logits`."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument
from dscc.compiler.ir.dataflow import Dataflow, analyse, ancestors, remove_dead
from dscc.compiler.ir.graph import Shape, Size, Trace, annotate, aten, common_scope, info, insert, shape, substitute
from dscc.compiler.ir.ops.queries import has_effect, written
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.cleanup.simplify import simplify
from dscc.passes.fusion.logits.algebra import Algebra, Head, Irreducible, Logits, Wanted, takes_first_classes
from dscc.passes.fusion.logits.per_token import Builder, Move
from dscc.passes.fusion.logits.reductions import Reductions, is_reduction
from dscc.runtime.ops.logits import ARGMAX, Scaling, reduce_logits


@dataclass
class _Uses:
    """Heads whose logits meet, all that is computed from those, and the reductions in which that ends."""

    heads: set[Node]
    values: set[Node] = field(default_factory=set)
    reductions: set[Node] = field(default_factory=set)
    classes: set[Size] = field(default_factory=set)
    """How many logits of a token those reduce."""
    escapes: bool = False
    """Whether something else takes the logits."""


def fuse_reductions(trace: Trace, allowed: Callable[[Node], bool] = lambda linear: True) -> None:
    flow = analyse(trace)
    tables = trace.graph.find_nodes(op="call_function", target=aten.embedding.default)
    vocabularies = {shape(argument(node, "weight"))[0] for node in tables}

    def is_large(head: Node) -> bool:
        classes, width = shape(argument(head, "weight"))
        return classes >= width or classes in vocabularies

    for uses in _joined(map(_uses_of, filter(allowed, _last_projections(trace, flow)))):
        if not uses.escapes and any(map(is_large, uses.heads)):
            _fuse(trace, uses, analyse(trace))
            remove_dead(trace.graph)
    if trace.graph.find_nodes(op="call_function", target=reduce_logits):
        simplify(trace)


def _last_projections(trace: Trace, flow: Dataflow) -> Iterator[Node]:
    """The linear layers that lead to no further matmul, as a router's does."""
    matmuls = [node for node in trace.graph.nodes if op_info(node).flops]
    earlier = ancestors(x for node in matmuls for x in node.all_input_nodes)
    for node in matmuls:
        if node.target is aten.linear.default and node not in earlier and flow.is_activation(node):
            weight = argument(node, "weight")
            if flow.is_weight(weight) and len(shape(weight)) == 2:
                yield node


def _uses_of(head: Node) -> _Uses:
    uses, pending = _Uses({head}), [(head, shape(head)[-1])]
    while pending:
        node, classes = pending.pop()
        classes = shape(node)[-1] if takes_first_classes(node) else classes
        if node in uses.values:
            continue
        if is_reduction(node):
            uses.reductions.add(node)
            uses.classes.add(classes)
        elif classes in shape(node) and classes != 1 and not has_effect(node):
            uses.values.add(node)
            pending += ((user, classes) for user in node.users)
        else:
            uses.escapes = True
    return uses


def _joined(each: Iterable[_Uses]) -> list[_Uses]:
    found: list[_Uses] = []
    for uses in each:
        for other in [x for x in found if x.values & uses.values or x.reductions & uses.reductions]:
            found.remove(other)
            uses.heads |= other.heads
            uses.values |= other.values
            uses.reductions |= other.reductions
            uses.classes |= other.classes
            uses.escapes |= other.escapes
        found.append(uses)
    return found


def _fuse(trace: Trace, uses: _Uses, flow: Dataflow) -> None:
    """All of the reductions, or none. Until it is sure, it only adds ops that nothing uses."""
    reductions = sorted(uses.reductions)
    if len(uses.classes) != 1 or _writes_between(reductions[0], reductions[-1]):
        return
    wide = reduce(torch.promote_types, filter(None, (info(head).dtype for head in uses.heads)), torch.float32)
    build = Builder(reductions[0], wide)
    algebra = Algebra(build, flow, uses.heads, int(*uses.classes))
    rules = Reductions(algebra, build, flow)
    try:
        replacements = {old: new for node in reductions for old, new in rules.replacements(node).items()}
    except Irreducible:
        return
    needed = ancestors(replacements.values())
    markers = {wanted: marker for wanted, marker in algebra.markers.items() if marker in needed}
    if not markers or not uses.heads.isdisjoint(ancestors(x for wanted in markers for x in _choosing(wanted))):
        return
    for old, new in reversed(replacements.items()):  # A later one may be replaced by an earlier.
        annotate(new, label=info(new).label or info(old).label)
        old.replace_all_uses_with(new)
    _Sweeps(markers, wide, uses.heads).insert()


def _writes_between(first: Node, last: Node) -> bool:
    """The ops between two reductions may have to move, and a write to a buffer must not."""
    return any(written(node) for node in first.graph.nodes if first < node < last)


def _choosing(wanted: Wanted) -> Iterator[Node]:
    """What says which logits a statistic reads. The sweep needs it first, so it must not depend on them."""
    moves = (move for logits in wanted.logits for move in logits.moves if move.op is aten.index.Tensor)
    yield from filter(None, (wanted.index, *(index for move in moves for index in move.options[0])))


class _Sweeps:
    """A statistic is computed on its head's own tokens and moved afterwards, so that all uses can share a sweep."""

    def __init__(self, markers: dict[Wanted, Node], wide: torch.dtype, linears: Collection[Node]) -> None:
        self._markers, self._wide, self._linears = markers, wide, linears
        self._learning = {x.head for wanted in markers for x in wanted.logits if not x.head.is_detached}
        self._moved_first = {(x.head, x.moves) for wanted in markers if not _can_wait(wanted) for x in wanted.logits}

    def insert(self) -> None:
        by_tokens = defaultdict[Shape, dict[Wanted, list[Node]]](lambda: defaultdict(list))
        build = Builder(min(self._markers.values()), self._wide)
        for wanted, marker in sorted(self._markers.items(), key=lambda item: item[1]):
            build.anchor = marker
            unmoved, result = self._in_place_of(wanted, marker, build)
            by_tokens[unmoved.logits[0].tokens][unmoved].append(result)
        for results in by_tokens.values():
            self._insert_sweep(results)

    def _in_place_of(self, wanted: Wanted, marker: Node, build: Builder) -> tuple[Wanted, Node]:
        """What the sweep is to compute, and a marker for that, from which `marker` now follows."""
        attached = tuple(replace(x, head=replace(x.head, is_detached=False)) for x in wanted.logits)
        is_shared = all(x.head.is_detached for x in wanted.logits) and self._learning >= {x.head for x in attached}
        waits = self._moved_first.isdisjoint((x.head, x.moves) for x in wanted.logits)
        logits, moves = attached if is_shared else wanted.logits, wanted.logits[0].moves if waits else ()
        logits = tuple(_on_own_tokens(x, () if moves else x.moves, build) for x in logits)
        index = wanted.index and build.moved_back(wanted.index, moves)
        sizes = (*logits[0].tokens, shape(marker)[-1])
        result = insert(marker, marker.target, *marker.args, shape=sizes)  # type: ignore[arg-type]
        is_detached = is_shared and wanted.kind != ARGMAX
        value = build.moved(build.keeping_dtype(aten.detach.default, result) if is_detached else result, moves)
        annotate(value, label=info(marker).label)
        substitute(marker, value)
        return Wanted(wanted.kind, logits, index), result

    def _insert_sweep(self, results: dict[Wanted, list[Node]]) -> None:
        every = list(dict.fromkeys(x for wanted in results for x in wanted.logits))
        heads = list(dict.fromkeys(x.head for x in every))
        statistics = [
            (wanted.kind, *map(every.index, wanted.logits), *filter(None, [wanted.index])) for wanted in results
        ]
        scalings = tuple(_without_defaults(Scaling(heads.index(x.head), x.scale, x.cap)) for x in every)
        hidden, weights, biases = ([getattr(head, name) for head in heads] for name in ("hidden", "weight", "bias"))
        markers = [marker for found in results.values() for marker in found]
        place: dict[str, Any] = {"scope": common_scope([*markers, *self._linears]), "shape": (), "dtype": None}
        args = hidden, weights, biases, statistics
        sweep = insert(min(markers), reduce_logits, *args, kwargs={"scalings": scalings}, **place)
        for number, (wanted, found) in reversed(list(enumerate(results.items()))):
            with sweep.graph.inserting_after(sweep):
                item = sweep.graph.call_function(operator.getitem, (sweep, number))
            annotate(item, info(found[0]), scope=place["scope"], label=info(found[0]).label or wanted.kind)
            for marker in found:
                substitute(marker, item)
        _put_after_operands(sweep)


def _can_wait(wanted: Wanted) -> bool:
    """Whether its tokens can be moved after the sweep."""
    first, *others = wanted.logits
    are_alike = all(x.moves == first.moves for x in others)
    can_move_index = wanted.index is None or all(move.takes_each_once for move in first.moves)
    return are_alike and can_move_index


def _on_own_tokens(logits: Logits, moves: Iterable[Move], build: Builder) -> Logits:
    """The logits of a head whose operands are moved and detached already."""
    head = logits.head
    operands = [build.moved(head.hidden, moves), head.weight, head.bias]
    if head.is_detached:
        operands = [x and build.keeping_dtype(aten.detach.default, x) for x in operands]
    return replace(logits, head=Head(*operands, is_detached=False), moves=())  # type: ignore[arg-type,misc]


def _without_defaults(scaling: Scaling) -> tuple[Any, ...]:
    return tuple(scaling if scaling.cap is not None else scaling[:2] if scaling.scale != 1 else scaling[:1])


def _put_after_operands(sweep: Node) -> None:
    """Moves it behind the last of them, with all before that place that depends on it."""
    last = max(sweep.all_input_nodes)
    moving, node = {sweep: None}, sweep
    while node < last:
        node = node.next
        if not moving.keys().isdisjoint(node.all_input_nodes):
            moving[node] = None
    if sweep < last:
        for node in reversed(moving):
            last.append(node)

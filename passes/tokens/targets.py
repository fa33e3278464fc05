"""Puts each label at the place that predicts it, where a model instead cuts or picks the places to match the labels."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand, set_argument
from dscc.compiler.ir.dataflow import Dataflow, analyse, remove_dead
from dscc.compiler.ir.graph import Ambient, Shape, Trace, annotate, arguments, aten, info, insert, shape, wrap
from dscc.compiler.ir.ops.queries import mixed_dims
from dscc.passes.analysis.tokens.forms import Places, places_of
from dscc.passes.analysis.tokens.needs import scored_by, token_dims
from dscc.passes.fusion.logits.per_token import Builder, Move
from dscc.runtime.ops.head import linear_cross_entropy
from dscc.runtime.ops.logits import reduce_logits

_SCORING = (
    *(aten.to.dtype, aten.div.Tensor, aten.mul.Tensor),
    *(aten.log_softmax.int, aten.softmax.int, aten.logsumexp.default, aten.gather.default),
)


def align_targets(trace: Trace) -> None:
    flow = analyse(trace)
    if places := places_of(trace, flow):
        for loss in list(trace.graph.nodes):
            if (scored := scored_by(loss, flow)) and (moves := _moves(scored[0], flow, places)):
                _align(loss, scored[1], moves, places)
        for sweep in trace.graph.find_nodes(op="call_function", target=reduce_logits):
            _align_sweep(sweep, flow, places)
        pending = trace.graph.find_nodes(op="call_function", target=aten.slice.Tensor)
        while pending:
            if _is_shift(cut := pending.pop(), flow, places):
                pending += (_cut_later(cut, user) for user in list(cut.users) if _scores_tokens(user, cut))
        remove_dead(trace.graph)


def _is_shift(node: Node, flow: Dataflow, places: Places) -> bool:
    """Whether it cuts a few places off each row of an activation."""
    x, dim, *_, step = arguments(node)
    is_grid = token_dims(x) == (places.rows, places.length) and len(token_dims(node)) == 2
    return bool(is_grid and not flow.is_fixed(x) and (dim, step) == (1, 1))


def _scores_tokens(user: Node, cut: Node) -> bool:
    """Whether it is a step from logits to a token's log-probability, and finite at the places that are cut off too."""
    if user.target not in _SCORING or first_operand(user) is not cut or token_dims(user) != token_dims(cut):
        return False
    if user.target is aten.gather.default:
        return bool(argument(user, "dim") % len(shape(cut)) > 1)
    mixed = mixed_dims(user, cut)
    return len(user.all_input_nodes) == 1 and mixed is not None and min(mixed, default=2) > 1


def _cut_later(cut: Node, user: Node) -> Node:
    """Runs `user` on all places, and returns the slice of its result that takes its place."""
    x, *bounds = arguments(cut)

    def uncut(node: Node) -> Shape:
        return *shape(x)[:2], *shape(node)[2:]

    if user.target is aten.gather.default:
        index = argument(user, "index")
        like: dict[str, Any] = {"like": index, "shape": uncut(index)}
        options = {"dtype": info(index).dtype, "device": Ambient.DEVICE}
        zeros = insert(user, aten.full.default, list(uncut(index)), 0, kwargs=options, **like)
        set_argument(user, "index", insert(user, aten.slice_scatter.default, zeros, index, *bounds, **like))
    user.replace_input_with(cut, x)
    result = wrap(user, aten.slice.Tensor, user, *bounds)
    annotate(user, shape=uncut(user))
    return result


def _moves(x: Node, flow: Dataflow, places: Places) -> list[Node]:
    """The ops that lead to `x` from a value with all places, last first. None of them takes a place twice."""
    moves = []
    while token_dims(x) not in ((places.rows, places.length), (places.count,)):
        if not _is_move(x, flow):
            return []
        moves.append(x)
        x = first_operand(x)
    return moves


def _is_move(node: Node, flow: Dataflow) -> bool:
    if node.target not in (aten.reshape.default, aten.slice.Tensor, aten.transpose.int, aten.index.Tensor):
        return False
    x, *rest = arguments(node)
    if shape(x)[-1] != shape(node)[-1] or token_dims(x) != shape(x)[:-1]:
        return False
    if node.target is aten.index.Tensor:
        (mask, *others), *_ = rest
        return not others and info(mask).dtype is torch.bool and flow.is_fixed(mask) and shape(mask) == shape(x)[:-1]
    return True


def _align(loss: Node, target: Node, moves: list[Node], places: Places) -> None:
    ignored, x = argument(loss, "ignore_index"), first_operand(moves[-1])
    for move in moves:
        target = _undone(loss, move, target, ignored)
    sizes = shape(target)
    if loss.target is not linear_cross_entropy:  # It takes one dim of tokens.
        flat = places.count, shape(x)[-1]
        x = insert(loss, aten.reshape.default, x, list(flat), like=x, shape=flat)
        target = insert(loss, aten.reshape.default, target, [places.count], like=target, shape=flat[:1])
    set_argument(loss, "hidden" if loss.target is linear_cross_entropy else "self", x)
    set_argument(loss, "target", target)
    if shape(loss):
        result = wrap(loss, aten.reshape.default, loss, list(sizes), shape=sizes)
        annotate(loss, shape=shape(target))
        for move in reversed(moves):
            _, *rest = arguments(move)
            rest = [list(shape(move)[:-1])] if move.target is aten.reshape.default else rest
            result = wrap(result, move.target, result, *rest, shape=shape(move)[:-1])  # type: ignore[arg-type]


def _align_sweep(sweep: Node, flow: Dataflow, places: Places) -> None:
    """Heads that are given some of the places, as under `logits_to_keep`, get all. Their results are cut instead."""
    hidden, statistics = arguments_named(sweep, "hidden", "statistics")
    paths = [_moves(x, flow, places) for x in hidden]
    moves, *others = ([*map(Move.of, reversed(path))] for path in paths)
    if not moves or any(other != moves for other in others):
        return
    build = Builder(sweep, torch.float32)
    set_argument(sweep, "hidden", [first_operand(path[-1]) for path in paths])
    set_argument(sweep, "statistics", map_arg(statistics, lambda index: build.moved_back(index, moves)))
    build.anchor = max(sweep.users).next
    for result in list(sweep.users):
        users = list(result.users)
        annotate(result, shape=(*moves[0].before, shape(result)[-1]))
        moved = build.moved(result, moves)
        for user in users:
            user.replace_input_with(result, moved)


def _undone(loss: Node, move: Node, target: Node, ignored: int) -> Node:
    """The labels of the places that `move` takes from."""
    sizes = shape(first_operand(move))[:-1]
    if move.target is aten.reshape.default and target.target is aten.reshape.default:
        target = first_operand(target)
    if move.target is aten.reshape.default and shape(target) == sizes:
        return target
    like: dict[str, Any] = {"like": target, "shape": sizes}
    _, *rest = arguments(move)
    op: Any = move.target
    if op in (aten.reshape.default, aten.transpose.int):
        return insert(loss, op, target, *([list(sizes)] if op is aten.reshape.default else rest), **like)
    options = {"dtype": torch.int64, "device": Ambient.DEVICE}
    unlabelled = insert(loss, aten.full.default, list(sizes), ignored, kwargs=options, **like)
    if move.target is aten.slice.Tensor:
        return insert(loss, aten.slice_scatter.default, unlabelled, target, *rest, **like)
    return insert(loss, aten.index_put.default, unlabelled, *rest, target, False, **like)

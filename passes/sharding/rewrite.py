"""Turns regions into the graph that each rank runs: local sizes, slices of operands, and the collectives."""

import math
from collections import defaultdict
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, first_operand, set_argument
from dscc.compiler.ir.dataflow import analyse, remove_dead
from dscc.compiler.ir.graph import (
    Ambient,
    PerRank,
    Shape,
    Trace,
    annotate,
    arguments,
    aten,
    common_scope,
    info,
    insert,
    operands,
    rebuild,
    set_operands,
    settle,
    shape,
    substitute,
    wrap,
)
from dscc.compiler.ir.ops.queries import is_random, projection
from dscc.compiler.ir.ops.record import Projection
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.sharding.derive import FUSED_HEADS, Constraints, find_regions
from dscc.passes.sharding.edges import addends
from dscc.passes.sharding.needs import Need, assigned, everything, local_shape, union, varying_dims, with_dim
from dscc.passes.sharding.reasons import note_replicated_attention
from dscc.passes.sharding.regions import Region
from dscc.passes.sharding.rules import Local, is_static_pick
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.layout import Assignment

GROUP = Ambient.GROUP


Assignments = dict[str, tuple[int, Assignment]]
"""The dim and the assignment of each parameter that is split."""


def shard(trace: Trace, ranks: int, constraints: Constraints, fixed: Assignments | None = None) -> Assignments:
    """Split the graph over `ranks`. `fixed` is how the parameters lie already, for another graph of the model."""
    if fixed is not None:
        _adapt_to(trace, fixed, shard(trace.copy(), ranks, constraints))
    regions = find_regions(trace, ranks, constraints)
    joint = Region()
    for region in regions:
        joint.inner |= region.inner
        joint.terms |= region.terms
        joint.exits |= region.exits
    note_replicated_attention(trace, joint)
    for node, local in joint.exits.items():
        if (found := projection(node)) and found.bias and not varying_dims(local.gives):
            _add_bias_after(node, found.bias, found.channel)
            joint.exits[node] = Local(local.gives, local.takes[:2])
    return _Rewrite(trace, joint, ranks, fixed).run()


def _adapt_to(trace: Trace, fixed: Assignments, wanted: Assignments) -> None:
    """A parameter that lies otherwise than this graph would have it is assembled first."""
    for node in trace.graph.find_nodes(op="get_attr"):
        name = str(node.target)
        if name in fixed and fixed[name] != wanted.get(name):
            if not trace.stored[name].parameter:
                raise DsccError(f"the buffer {name} would be split in two ways", "use tp1")
            (dim, assignment), users = fixed[name], list(node.users)
            assembled = insert(
                min(users), TensorGroup.assemble, GROUP, node, dim, assignment, like=node, scope=common_scope(users)
            )
            node.replace_all_uses_with(assembled, delete_user_cb=users.__contains__)
            annotate(node, shape=local_shape(shape(node), with_dim(everything(shape(node)), dim, assignment)))


def _add_bias_after(node: Node, bias: Node, channel: int) -> None:
    """The bias of a projection whose terms are summed must be added once, not on every rank."""
    set_argument(node, "bias", None)
    biased = wrap(node, aten.add.Tensor, node, bias)
    dims_after_channel = len(shape(node)) - channel - 1
    if dims_after_channel:
        sizes = shape(bias) + (1,) * dims_after_channel
        set_argument(biased, "other", insert(biased, aten.reshape.default, bias, list(sizes), like=bias, shape=sizes))


class _Rewrite:
    def __init__(self, trace: Trace, region: Region, ranks: int, fixed: Assignments | None) -> None:
        inner = region.inner | region.terms
        self._fixed, self._ranks, self._terms = fixed, ranks, region.terms
        self._trace, self._flow, self._inner, self._local = trace, analyse(trace), inner, region.ops
        self._detached = _detached(trace)
        self._addends = {node: addends(node, region.terms) for node in self._local}
        self._held: dict[Node, Need] = {node: local.gives for node, local in inner.items()}
        self._unsharded: dict[Node, Shape] = {node: shape(node) for node in trace.graph.nodes}
        self._consumers = defaultdict[Node, list[tuple[Node, Need]]](list)
        for node, local in self._local.items():
            for x, need in zip(operands(node), local.takes, strict=True):
                self._consumers[x].append((node, need))
        self._entries: dict[Node, Node] = {}
        self._projections = {node: projection(node) for node in self._local}
        self._picks = {node for node in inner if is_static_pick(node)}

    def run(self) -> Assignments:
        layouts = {str(node.target): layout for node in self._consumers if (layout := self._lay_out(node))}
        # Operands first: finishing an op puts other nodes in its place.
        ordered = [node for node in self._trace.graph.nodes if node in self._local]
        for node in ordered:
            pairs = zip(operands(node), self._local[node].takes, strict=True)
            set_operands(node, [self._take(node, x, need) for x, need in pairs])
            for name in self._addends[node]:
                self._add_once(node, name)
        for node in ordered:
            self._finish(node, self._local[node])
        remove_dead(self._trace.graph)
        return layouts if self._fixed is None else self._fixed

    def _lay_out(self, node: Node) -> tuple[int, Assignment] | None:
        """A parameter or a running statistic that only regions use is held by need, along one dim."""
        statistic = all(user.target is aten.batch_norm.default for user in node.users)
        if node.op != "get_attr" or not (statistic or node in self._flow.from_weights):
            return None
        need = union(need for _, need in self._consumers[node])
        if any(user not in self._local for user in node.users) or not (dims := varying_dims(need)):
            return None
        assignment = need[dims[0]]
        assert assignment is not None
        assignment = _covering(assignment)
        if self._fixed is not None and self._fixed.get(str(node.target)) != (dims[0], assignment):
            return None
        self._held[node] = with_dim(everything(shape(node)), dims[0], assignment)
        annotate(node, shape=local_shape(shape(node), self._held[node]))
        return dims[0], assignment

    def _enter(self, x: Node, user: Node) -> Node:
        """`x` as local ops use it: each rank's gradient is then a term, and the terms are summed here, once."""
        if x in self._inner or x not in self._flow.differentiable or user in self._detached:
            return x
        held = self._held.get(x)
        if x.op == "get_attr" and held:
            ((dim, assignment),) = ((dim, assignment) for dim, assignment in enumerate(held) if assignment)
            if not assignment.overlaps:
                return x
            return insert(user, TensorGroup.sum_shared_grad, GROUP, x, dim, assignment, like=x)
        if x.op == "get_attr":
            return insert(user, TensorGroup.sum_grad, GROUP, x, like=x)
        if x not in self._entries:
            scope = common_scope(consumer for consumer, _ in self._consumers[x])
            self._entries[x] = insert(user, TensorGroup.sum_grad, GROUP, x, like=x, scope=scope, label=info(x).label)
        return self._entries[x]

    def _take(self, user: Node, x: Node, need: Need) -> Node:
        unsharded, held = self._unsharded[x], self._held.get(x) or everything(self._unsharded[x])
        value = self._enter(x, user)
        for dim, (wanted, there) in enumerate(zip(need, held, strict=True)):
            if wanted is None or wanted == there:
                continue
            positions, held = _positions(wanted, there), with_dim(held, dim, wanted)
            like: dict[str, Any] = {"like": x, "shape": local_shape(unsharded, held)}
            if not isinstance(unsharded[dim], int):
                repeats = settle(unsharded[dim] / wanted.size)
                value = insert(user, TensorGroup.take_each, GROUP, value, dim, positions, repeats, **like)
            elif bounds := _as_slice(positions):
                value = insert(user, aten.slice.Tensor, value, dim, *bounds, **like)
            else:
                value = insert(user, TensorGroup.take, GROUP, value, dim, positions, **like)
        return value

    def _add_once(self, node: Node, name: str) -> None:
        """What is added to a term of a sum must be added on one rank only."""
        x, first_only = argument(node, name), PerRank((1, *[0] * (self._ranks - 1)))
        set_argument(node, name, insert(node, aten.mul.Tensor, x, first_only, like=x))

    def _finish(self, node: Node, local: Local) -> None:
        op, unsharded = op_info(node), shape(node)
        own_rng = is_random(node) and bool(varying_dims(local.gives))
        annotate(
            node,
            shape=local_shape(unsharded, local.gives),
            own_rng=own_rng,
            held=local.gives if node in self._inner else None,
        )
        if node in self._terms:
            annotate(node, serial=None)
        if found := self._projections.get(node):
            annotate(node, note=_share_of(found, local))
        if node not in self._inner:
            _end_region(node, local, unsharded)
        elif op.shape_parameter:
            set_argument(node, op.shape_parameter, list(shape(node)))
        elif op.convolution and not found:
            _, of_weight, *_ = local.takes
            if any(of_weight):  # It has one filter for each channel.
                set_argument(node, "groups", shape(argument(node, "weight"))[0])
        elif node in self._picks and node.target is aten.slice.Tensor:
            substitute(node, first_operand(node))
        elif node in self._picks:
            set_argument(node, "index", 0)


def _share_of(found: Projection, local: Local) -> str | None:
    """A remark that says how much of a projection each rank computes."""
    sides = {"outputs": local.gives[found.channel], "inputs": local.takes[0][found.channel]}
    for side, assignment in sides.items():
        if assignment and assignment.varies:
            return f"{assignment.shares} of {assignment.size} {side}"
    return None


def _end_region(node: Node, local: Local, unsharded: Shape) -> None:
    """Add the collective that ends a region."""
    sharded = ((dim, assignment) for need in local.takes for dim, assignment in enumerate(need) if assignment)
    dim, assignment = next(sharded, (0, None))
    if assignment is None:  # It adds up the terms of several sums.
        wrap(node, TensorGroup.sum, GROUP, node)
        annotate(node, label=None)
    elif node.target is aten.linalg_vector_norm.default:
        _combine_norms(node, len(assignment.runs))
    elif node.target in FUSED_HEADS:
        set_argument(node, "group", GROUP)
        set_argument(node, "assignment", assignment)
    elif varying_dims(local.gives):
        wrap(node, TensorGroup.gather, GROUP, node, varying_dims(local.gives)[0], assignment, shape=unsharded)
    else:
        total = wrap(node, TensorGroup.sum, GROUP, node)
        if node.target is aten.embedding.default:
            table, ids, padding, *_ = arguments(node)
            rebuild(node, TensorGroup.embed, GROUP, ids, table, assignment, None if padding < 0 else padding)
        elif node.target is aten.mean.dim:
            x, dims, _ = arguments(node)
            others = math.prod(shape(x)[other] for other in dims if other % len(shape(x)) != dim)
            node.target = aten.sum.dim_IntList
            wrap(total, aten.div.Tensor, total, assignment.size * others)
        annotate(node, label=None)


def _combine_norms(node: Node, ranks: int) -> None:
    """The norm of the ranks' norms. Unlike the root of a sum it has a gradient at zero, and it is rounded once."""
    unsharded, dtype, order = shape(node), info(node).dtype, argument(node, "ord")
    if dtype in (torch.bfloat16, torch.float16):
        wrap(node, aten.to.dtype, node, dtype)
        annotate(node, dtype=torch.float32).update_kwarg("dtype", torch.float32)
    own = wrap(node, aten.unsqueeze.default, node, 0, shape=(1, *unsharded))
    every = wrap(own, TensorGroup.gather, GROUP, own, 0, Assignment.even(ranks, ranks), shape=(ranks, *unsharded))
    wrap(every, aten.linalg_vector_norm.default, every, order, [0], False, shape=unsharded)


def _detached(trace: Trace) -> set[Node]:
    """The ops that no gradient reaches, as all their uses lead to a `detach`."""
    found = set[Node]()
    for node in reversed(trace.graph.nodes):
        if node.target is aten.detach.default or (node.users and found.issuperset(node.users)):
            found.add(node)
    return found


@cache
def _covering(assignment: Assignment) -> Assignment:
    """An index that no rank needs is still part of the model; the last rank keeps it."""
    mask = assignment.mask
    mask[-1] |= ~mask.any(axis=0)
    return assigned(mask) or assignment


@cache
def _positions(wanted: Assignment, held: Assignment | None) -> Assignment:
    return wanted.within(held) if held else wanted


@cache
def _as_slice(positions: Assignment) -> tuple[int, int, int] | None:
    """The start, stop and step of evenly spaced positions that are the same on every rank."""
    if positions.varies:
        return None
    picked = [index for run in positions.runs[0] for index in range(*run)]
    bounds = picked[0], picked[-1] + 1, picked[1] - picked[0] if len(picked) > 1 else 1
    return bounds if picked == list(range(*bounds)) else None

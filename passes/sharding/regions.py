"""Finds the region behind an op that sums over a sharded dim, by following each rank's needs backwards."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from torch.fx import Node

from dscc.compiler.ir.arguments import argument, first_operand
from dscc.compiler.ir.dataflow import Dataflow
from dscc.compiler.ir.graph import Trace, aten, operands
from dscc.compiler.ir.ops.labels import UNSHARDED
from dscc.compiler.ir.ops.queries import is_opaque, is_pointwise, is_random, labels, projection
from dscc.passes.sharding.needs import Need, union, varying_dims
from dscc.passes.sharding.rules import Local, by_labels, localise, replicated
from dscc.runtime.ops.tokens.moves import to_labelled, to_rows, to_tokens
from dscc.runtime.spec.layout import Assignment

_SUMS = (aten.sum.dim_IntList, aten.mean.dim)


@dataclass
class Region:
    """Ops that each rank runs on its own indices."""

    inner: dict[Node, Local] = field(default_factory=dict)
    """Their results are local."""
    exits: dict[Node, Local] = field(default_factory=dict)
    """Their results are replicated."""
    terms: dict[Node, Local] = field(default_factory=dict)
    """Each rank has one term of their results, which a later exit sums."""
    blocked: list[Node] = field(default_factory=list)
    """Ops whose result is needed in parts, but which can only compute all of it."""

    @property
    def ops(self) -> dict[Node, Local]:
        return self.inner | self.terms | self.exits


class Model:
    """What the search for regions knows of a graph."""

    def __init__(self, trace: Trace, flow: Dataflow, *, factors: bool) -> None:
        self.trace, self.flow, self._factors = trace, flow, factors
        self.position = {node: index for index, node in enumerate(trace.graph.nodes)}
        self.claimed: set[Node] = set()
        self.named: set[Node] = set()
        """The ops that a step of the schedule splits."""

    def is_projection(self, node: Node) -> bool:
        """Whether it multiplies an activation by a weight."""
        found = projection(node)
        return found is not None and self.flow.is_weight(found.weight) and not self.flow.is_weight(found.x)

    def first_factor(self, node: Node) -> Node | None:
        """The projection whose result only the projection `node` reads. The two are one matrix, in factors."""
        if not (self._factors and self.is_projection(node)):
            return None
        x = first_operand(node)
        return x if self.is_projection(x) and len(x.users) == 1 else None

    def is_factor(self, node: Node) -> bool:
        return self.first_factor(node) is not None or any(self.first_factor(user) is node for user in node.users)

    def is_residual(self, node: Node) -> bool:
        """Whether it adds a value to a projection of that same value."""
        if node.target is not aten.add.Tensor or len(node.all_input_nodes) != 2:
            return False
        stream, branch = sorted(node.all_input_nodes, key=self.position.__getitem__)
        seen, pending = set[tuple[Node, bool]](), [(branch, False)]
        while pending and not self.flow.is_weight(stream):
            current, projected = state = pending.pop()
            if state == (stream, True):
                return True
            if state not in seen and self.position[current] > self.position[stream]:
                seen.add(state)
                pending += ((x, projected or bool(projection(current))) for x in current.all_input_nodes)
        return False

    def can_be_local(self, node: Node) -> bool:
        """Values that depend on no weight are cheap and have no gradient, so every rank computes all of them."""
        if node.op != "call_function" or node not in self.flow.from_weights or node in self.claimed:
            return False
        if is_opaque(node) and not labels(node):
            return False
        return node.target is not aten.copy_.default and not self.is_residual(node)


def contraction(node: Node, dim: int, assignment: Assignment) -> Local | None:
    """`node` with `dim` of its first operand sharded, if it sums over that dim."""
    known = labels(node)
    if known is None or (label := known.inputs[0][dim]) == UNSHARDED or label in known.output:
        return None
    return by_labels(node, known, {label: assignment})


class Walk:
    """One region's search. `splits_output` and `splits_input` say which projections may be split which way."""

    def __init__(
        self,
        model: Model,
        ranks: int,
        splits_output: Callable[[Node], bool],
        splits_input: Callable[[Node], bool],
        *,
        probing: bool = False,
    ) -> None:
        self._model, self._ranks, self._probing = model, ranks, probing
        self._splits_output, self._splits_input = splits_output, splits_input
        self._region = Region()
        self._demands = defaultdict[Node, dict[Node, Need]](dict)
        self._pending: list[tuple[int, Node]] = []
        self._queued: set[Node] = set()

    def run(self, end: Node, local: Local) -> Region:
        self._region.exits[end] = local
        self._demand(end, local)
        while self._pending:
            _, node = heapq.heappop(self._pending)
            self._queued.remove(node)
            self._visit(node)
        self._prune()
        return self._region

    def _queue(self, node: Node) -> None:
        if node not in self._queued:
            self._queued.add(node)
            heapq.heappush(self._pending, (-self._model.position[node], node))

    def _demand(self, user: Node, local: Local) -> None:
        """Pass on what `user` needs of its operands."""
        pairs = list(zip(operands(user), local.takes, strict=True))
        if self._model.is_projection(user):
            if user in self._region.exits and not varying_dims(local.gives):
                pairs = pairs[:2]  # The bias of one whose terms are summed lies outside.
            if not varying_dims(local.takes[0]):
                pairs = pairs[1:]  # A region starts at a projection that takes a replicated input.
        for x in dict(pairs):
            need = union(need for other, need in pairs if other is x)
            if self._demands[x].get(user) != need:
                self._demands[x][user] = need
                self._queue(x)

    def _visit(self, node: Node) -> None:
        can_be_local = node not in self._region.exits and self._model.can_be_local(node)
        if (can_be_local or node.op == "get_attr") and self._add_exits(node):
            self._queue(node)  # It waits for what lies between it and them.
            return
        demands = self._demands[node]
        if not can_be_local or any(user not in demands for user in node.users):
            return
        need = union(demands.values())
        local = localise(node, need, self._ranks)
        varying = [local.gives[dim] for dim in varying_dims(local.gives)]
        if self._model.is_projection(node) and not self._splits_output(node):
            return
        is_shared = varying and all(assignment and assignment.overlaps for assignment in varying)
        if is_shared and is_random(node) and not self._probing:
            local, varying = replicated(node), []  # Ranks that share an element must draw the same for it.
        if varying_dims(need) and not varying:
            self._region.blocked.append(node)
        self._region.inner[node] = local
        self._demand(node, local)

    def _add_exits(self, node: Node) -> bool:
        """Make further exits of the users that sum over its sharded dim: a norm across heads, or a sibling layer."""
        demands = self._demands[node]
        split = [need for need in demands.values() if varying_dims(need)]
        if not split or len(dims := varying_dims(need := union(split))) != 1:
            return False
        assignment = need[dims[0]]
        if not assignment or sum(assignment.owned.counts) != assignment.size:
            return False
        found: dict[Node, Local] = {}
        for user in node.users:
            if not varying_dims(demands.get(user, ())):
                found |= self._sums_after(node, user, dims[0], assignment.owned) or {}
        added = {end: local for end, local in found.items() if end not in self._region.exits}
        for end, local in added.items():
            self._region.inner.pop(end, None)
            self._region.exits[end] = local
            self._demand(end, local)
        return bool(added)

    def _sums_after(self, x: Node, user: Node, dim: int, assignment: Assignment) -> dict[Node, Local] | None:
        """The sums over `dim` of `x` in which all paths through `user` end. None if some path ends otherwise."""
        known = self._region.inner.get(user)
        if user in self._model.claimed or (known and varying_dims(known.gives)):
            return None
        if _is_sum(user) or (self._model.is_projection(user) and self._splits_input(user)):
            local = contraction(user, dim, assignment) if first_operand(user) is x else None
            return {user: local} if local else None
        # Other operands would have to be split too, which costs a collective unless they are weights.
        alone = user.all_input_nodes == [x] or self._model.flow.is_weight(user)
        keeps_channels = is_pointwise(user) or user.target in (aten.transpose.int, to_tokens, to_rows, to_labelled)
        if not alone or not keeps_channels or not (dims := labels(user)):
            return None
        onward = dims.output.index(dims.inputs[operands(user).index(x)][dim])
        sums: dict[Node, Local] = {}
        for following in user.users:
            if (found := self._sums_after(user, following, onward, assignment)) is None:
                return None
            sums |= found
        return sums

    def _prune(self) -> None:
        """Ops that every rank runs alike stay outside, unless they follow a local op or spare a sum of gradients."""
        found, kept = self._region.inner, dict[Node, Local]()
        columns = [node for node in found if self._model.is_projection(node) and varying_dims(found[node].gives)]
        starts = set(map(first_operand, columns))
        for node in sorted(found, key=self._model.position.__getitem__):
            sibling = self._model.is_projection(node) and first_operand(node) in starts
            if varying_dims(found[node].gives) or sibling or any(x in kept for x in node.all_input_nodes):
                kept[node] = found[node]
        self._region.inner = kept


def _is_sum(node: Node) -> bool:
    """Whether its result follows from its results on the parts of a dim."""
    if node.target is aten.linalg_vector_norm.default:
        return bool(0 < argument(node, "ord") < math.inf)
    return node.target in _SUMS

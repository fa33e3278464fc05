"""Decides what is split: the schedule's steps as constraints, and the rest from the dataflow."""

import heapq
import math
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from itertools import pairwise

from sympy import divisors
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, producer
from dscc.compiler.ir.dataflow import analyse, ancestors
from dscc.compiler.ir.graph import Trace, aten, info, operands, shape
from dscc.compiler.ir.ops.queries import is_pointwise, labels, projection
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.analysis.cost import Cost
from dscc.passes.sharding.edges import entries, merge_exits, share_entries
from dscc.passes.sharding.needs import everything, varying_dims, with_dim
from dscc.passes.sharding.regions import Model, Region, Walk, contraction
from dscc.passes.sharding.rules import Local, by_labels, replicated
from dscc.runtime.ops.head import linear_cross_entropy
from dscc.runtime.ops.logits import reduce_logits
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.layout import Assignment

FUSED_HEADS = (linear_cross_entropy, reduce_logits)
MINOR = 8
"""A projection outside every region is worth a collective of its own if the largest is at most this much larger."""


class Split(Enum):
    COLUMNS = "shard_col"
    ROWS = "shard_row"
    VOCABULARY = "shard_vocab"


@dataclass(frozen=True)
class Constraints:
    """The schedule's steps, by the name of the parameter."""

    splits: dict[str, Split] = field(default_factory=dict)
    derive: bool = True
    by_cost: bool = True
    """False for a program of format 1, whose edits are found by compiling it again to the same code.

    Its regions are the first found from the loss backwards, and each side path has collectives of its own.
    """

    def of(self, node: Node) -> Split | None:
        return next((self.splits[name] for name in weight_names(node) if name in self.splits), None)


@dataclass(frozen=True, order=True)
class _Candidate:
    """A region that could end at a projection. The best sorts first and, of equals, that nearest to the loss."""

    cost: float
    """The elements that its collectives carry, for each FLOP of the projections that it splits."""
    distance: int
    end: Node = field(compare=False)
    probe: Region = field(compare=False)


def weights_of(node: Node) -> list[Node]:
    """The matrix of a projection or a lookup, or those of fused heads."""
    if found := projection(node):
        return [found.weight]
    if node.target is reduce_logits:
        return list(argument(node, "weights"))
    return [argument(node, "weight")] if op_info(node).vocabulary else []


def weight_of(node: Node) -> Node | None:
    """Of several, the narrowest."""
    return min(weights_of(node), key=lambda weight: shape(weight)[-1:], default=None)


def weight_names(node: Node) -> list[str]:
    return sorted(str(x.target) for x in ancestors(weights_of(node)) if x.op == "get_attr")


def find_regions(trace: Trace, ranks: int, constraints: Constraints) -> list[Region]:
    return _Search(trace, ranks, constraints).run()


class _Search:
    def __init__(self, trace: Trace, ranks: int, constraints: Constraints) -> None:
        self._ranks, self._derive, self._by_cost = ranks, constraints.derive, constraints.by_cost
        self._model = Model(trace, analyse(trace), factors=constraints.by_cost)
        flow = self._model.flow
        self._weighted = [node for node in trace.graph.nodes if (w := weight_of(node)) and flow.is_weight(w)]
        self._constraint = {node: constraints.of(node) for node in self._weighted}
        self._regions: list[Region] = []
        self._cost = Cost(trace)
        for node in self._weighted:
            first = self._model.first_factor(node)
            if first and self._constraint[first] is self._constraint[node]:
                # A step splits one side of a matrix in factors.
                self._constraint[node if self._constraint[node] is Split.ROWS else first] = None
        self._model.named = {node for node, constraint in self._constraint.items() if constraint}

    def run(self) -> list[Region]:
        self._split_vocabularies()
        projections = [node for node in reversed(self._weighted) if self._model.is_projection(node)]
        self._split_pairs(projections)
        largest = max((_size(node) for node in projections), default=0)
        in_order = sorted(projections, key=self._precedence) if self._by_cost else projections
        for node in in_order:
            if node not in self._model.claimed:
                self._split_alone(node, worthwhile=self._derive and _size(node) * MINOR >= largest)
        return self._regions

    def _precedence(self, node: Node) -> tuple[bool, int]:
        """Of lone siblings, the largest matrix decides how all are split."""
        return self._model.is_factor(node), -_size(node)

    def _splits_input(self, node: Node) -> bool:
        return self._constraint[node] is Split.ROWS or (self._derive and self._constraint[node] is None)

    def _splits_output(self, node: Node) -> bool:
        return self._constraint[node] is not Split.ROWS and (self._derive or self._constraint[node] is not None)

    def _walk(self, end: Node, local: Local, probes: int = 0) -> Region:
        walk = Walk(self._model, probes or self._ranks, self._splits_output, self._splits_input, probing=probes > 0)
        region = walk.run(end, local)
        if self._by_cost:
            share_entries(self._model, region)
            merge_exits(self._model, region)
        return region

    def _claim(self, end: Node, local: Local) -> None:
        region = self._walk(end, local)
        self._model.claimed.update(region.ops)
        self._regions.append(region)
        for node in region.blocked:
            name = getattr(producer(node).target, "__name__", "an op").partition(".")[0]
            self._model.trace.note(f"{name} at {info(node).line} runs on whole tensors on every rank")

    def _fits(self, node: Node, count: int, what: str) -> bool:
        if count < self._ranks and (constraint := self._constraint[node]):
            raise DsccError(
                f"cannot {constraint.value} {weight_names(node)[0]}: it has {count} {what} for {self._ranks} ranks",
                f"use tp{count} or less, or leave it out of the schedule",
            )
        return count >= self._ranks

    def _split_vocabularies(self) -> None:
        """The tables that tokens index, and the heads. Tied ones get the same assignment, so they stay one tensor."""
        lookups = [node for node in self._weighted if node.target is aten.embedding.default]
        by_token = [node for node in lookups if argument(node, "indices") in self._model.flow.from_batch]
        vocabulary = max((_matrix(node)[0] for node in by_token), default=0)
        for node in self._weighted:
            rows, width = _matrix(node)
            if node.target in FUSED_HEADS:
                usual = rows >= width or rows == vocabulary
            else:
                usual = node in by_token and rows == vocabulary
            counts_tokens = node in lookups and argument(node, "scale_grad_by_freq")
            if projection(node) or self._constraint[node] is Split.ROWS or counts_tokens:
                continue
            if (self._constraint[node] or (usual and self._derive)) and self._fits(node, rows, "rows"):
                self._claim(node, _by_vocabulary(node, Assignment.even(rows, self._ranks)))

    def _split_pairs(self, projections: list[Node]) -> None:
        """Regions may compete for an op, as two pairs do for the projection between them. The cheaper one gets it."""
        # Between two factors lies no work to split, so they count as lone projections.
        ends = [node for node in projections if node in self._model.named or not self._model.first_factor(node)]
        queue = sorted(filter(None, (self._candidate(node) for node in ends if self._splits_input(node))))
        while queue:
            best = heapq.heappop(queue)
            if self._model.claimed.isdisjoint(best.probe.ops):
                self._split_rows(best.end, best.probe)
            elif best.end not in self._model.claimed and (rest := self._candidate(best.end)):
                heapq.heappush(queue, rest)

    def _candidate(self, end: Node) -> _Candidate | None:
        """None unless sharding the inputs of `end` also splits a projection before it, or the schedule asks for it."""
        if not (probe := self._probe(end)):
            return None
        columns = self._columns(probe)
        if not columns and end not in self._model.named:
            return None
        rows = [node for node, local in (probe.terms | probe.exits).items() if any(map(varying_dims, local.takes))]
        flops = sum(map(self._cost.flops, (*columns, *rows)))
        carried = sum(map(self._cost.elements, (*entries(self._model, probe), *probe.exits)))
        return _Candidate(carried / max(flops, 1) if self._by_cost else 0, -self._model.position[end], end, probe)

    def _probe(self, end: Node) -> Region | None:
        """The region behind `end` for imaginary ranks. None if it has too few inputs for the real ones."""
        size = _matrix(end)[1]
        if not self._fits(end, size, "input features"):
            return None
        return self._walk(end, _contracted(end, _channel(end), _prefixes(size)), len(_prefixes(size).runs))

    def _columns(self, region: Region) -> list[Node]:
        """The projections whose outputs it splits."""
        return [x for x, local in region.inner.items() if self._model.is_projection(x) and varying_dims(local.gives)]

    def _split_rows(self, node: Node, probe: Region) -> None:
        size = _matrix(node)[1]
        assignment = assign_units(size, _grains(probe, _prefixes(size)), self._ranks)
        self._claim(node, _contracted(node, _channel(node), assignment))

    def _split_alone(self, node: Node, *, worthwhile: bool) -> None:
        """A projection in no region: gather its output, or sum it, whichever moves less."""
        outputs, inputs = _matrix(node)
        first = self._model.first_factor(node)
        splits_both = first is not None and first not in self._model.claimed
        if not self._constraint[node] and worthwhile and (outputs < inputs or splits_both):
            if probe := self._probe(node):
                self._split_rows(node, probe)
        elif (self._constraint[node] or worthwhile) and self._fits(node, outputs, "output features") and labels(node):
            dim, assignment = _channel(node), Assignment.even(outputs, self._ranks)
            sums = (end for end in reversed(self._sums_with(node)) if self._joins_siblings(end, node, dim, assignment))
            end = next(sums, node) if self._by_cost else node
            self._claim(end, _gathered(end, dim, assignment))

    def _sums_with(self, node: Node) -> list[Node]:
        """The additions that its result reaches through pointwise ops."""
        reached, pending = set[Node](), list(node.users)
        while pending:
            user = pending.pop()
            is_alike = is_pointwise(user) and shape(user) == shape(node)
            if user not in reached and is_alike and self._model.can_be_local(user):
                reached.add(user)
                pending += user.users
        return sorted(x for x in reached if x.target is aten.add.Tensor)

    def _joins_siblings(self, end: Node, node: Node, dim: int, assignment: Assignment) -> bool:
        """Whether a gather at `end` serves `node` and other projections of the same input."""
        region = self._walk(end, _gathered(end, dim, assignment))
        columns = self._columns(region)
        return node in columns and len(columns) > 1 and len(entries(self._model, region)) == 1


def _matrix(node: Node) -> tuple[int, int]:
    """The outputs and inputs of a projection or a head; the rows and width of a table."""
    if found := projection(node):
        return found.outputs, found.inputs
    weight = weight_of(node)
    assert weight is not None
    rows, width = shape(weight)
    return rows, width


def _by_vocabulary(node: Node, assignment: Assignment) -> Local:
    """A lookup or a head, of whose weight and bias each rank has some rows."""
    sharded = weights_of(node)
    if node.target in FUSED_HEADS:
        sharded += argument(node, "biases") if node.target is reduce_logits else [argument(node, "bias")]
    local = replicated(node)
    pairs = zip(operands(node), local.takes, strict=True)
    return Local(local.gives, tuple(with_dim(need, 0, assignment) if x in sharded else need for x, need in pairs))


def _channel(node: Node) -> int:
    found = projection(node)
    assert found is not None
    return found.channel


def _size(node: Node) -> int:
    """The elements of a projection's weight."""
    found = projection(node)
    assert found is not None
    return math.prod(shape(found.weight))


def _contracted(node: Node, dim: int, assignment: Assignment) -> Local:
    local = contraction(node, dim, assignment)
    assert local is not None and local.gives == everything(shape(node))
    return local


def _gathered(node: Node, dim: int, assignment: Assignment) -> Local:
    known = labels(node)
    assert known is not None
    return by_labels(node, known, {known.output[dim]: assignment})


@cache
def _prefixes(size: int) -> Assignment:
    """An assignment to imaginary ranks, of which each needs the first `d` indices, for each divisor `d` of `size`."""
    return Assignment(size, tuple(((0, int(divisor)),) for divisor in divisors(size)))


def _grains(probe: Region, prefixes: Assignment) -> frozenset[int]:
    """The sizes of the units that belong together, such as a head and a group of heads.

    Where the first index and the first `d` indices need the same of some value, `d` indices are such a unit.
    """
    needs = {local.gives for local in probe.inner.values()}
    alike = ([all(d.runs[i] == d.runs[0] for d in need if d) for i in range(len(prefixes.runs))] for need in needs)
    return frozenset(max(count for count, same in zip(prefixes.counts, row, strict=True) if same) for row in alike)


@cache
def assign_units(size: int, grains: frozenset[int], ranks: int) -> Assignment:
    """Assign `size` indices in the largest units that go round. A rank takes entire units, or part of one.

    Nine heads in three groups go 6/3 to two ranks. Four ranks are assigned to the groups 2/1/1, and so get 2/1/3/3.
    """

    def ends(start: int, stop: int, takers: int) -> list[int]:
        span = stop - start
        fitting = (g for g in grains if g < span and span % g == 0 and math.ceil(takers / (span // g)) <= g)
        grain = max(fitting, default=1)
        units = span // grain
        if units >= takers:
            return [start + grain * end for ((_, end),) in Assignment.even(units, takers).runs]
        shares = enumerate(Assignment.even(takers, units).counts)
        return [end for unit, share in shares for end in ends(start + unit * grain, start + (unit + 1) * grain, share)]

    return Assignment(size, tuple((run,) for run in pairwise([0, *ends(0, size, ranks)])))

"""Runs the stretches between regions on a slice of the sequence, and adds the collectives at their edges."""

from typing import Any

from torch.fx import Node

from dscc.compiler.capture.tensors import fake
from dscc.compiler.ir.arguments import set_argument
from dscc.compiler.ir.dataflow import analyse
from dscc.compiler.ir.graph import (
    Ambient,
    Shape,
    Trace,
    annotate,
    common_scope,
    insert,
    operands,
    rebuild,
    set_operands,
    settle,
    shape,
)
from dscc.compiler.ir.ops.queries import is_random
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.sharding.sequence.stretches import Along, Stretches, find_stretches, is_entry, quotient
from dscc.runtime.ops.parallel.tensor import TensorGroup

GROUP = Ambient.GROUP


def slice_sequence(trace: Trace, ranks: int) -> None:
    stretches = find_stretches(trace)
    if not stretches.exits:
        trace.note("sp is skipped: no sequence leads from one split projection to the next")
        return
    _Rewrite(trace, stretches, ranks).run()


class _Rewrite:
    def __init__(self, trace: Trace, stretches: Stretches, ranks: int) -> None:
        self._graph, self._found, self._ranks = trace.graph, stretches, ranks
        self._differentiable = analyse(trace).differentiable

    def run(self) -> None:
        for value in list(self._graph.nodes):
            self._serve(value)
        for node, along in self._found.exits.items():
            rebuild(node, TensorGroup.reduce_scatter, *node.args, *_where(along))
            annotate(node, shape=self._local(shape(node), along), along=_where(along))
        for node, sliced in self._found.ops.items():
            sizes = self._local(shape(node), sliced.gives)
            annotate(node, shape=sizes, along=_where(sliced.gives), own_rng=is_random(node))
            if name := op_info(node).shape_parameter:
                set_argument(node, name, list(sizes))

    def _serve(self, x: Node) -> None:
        """Give each user of `x` the form of it that it takes."""
        has, ops = self._found.along(x), self._found.ops
        wants = [
            (user, position, ops[user].takes[position] if user in ops else None)
            for user in sorted(x.users)
            for position, operand in enumerate(operands(user))
            if operand is x
        ]
        if has:
            for user in filter(is_entry, list(x.users)):
                rebuild(user, TensorGroup.all_gather, *user.args, *_where(has))
            wants = [want for want in wants if want[2] != has and want[0].target is not TensorGroup.all_gather]
        replicated = x
        if has and wants:
            replicated = self._before([user for user, *_ in wants], TensorGroup.join, x, *_where(has))
        forms: dict[Along | None, Node] = {}
        for user, position, along in wants:
            value = replicated
            if along or (user in ops and x in self._differentiable):
                # A parameter is read anew by each user, which may lie in another block or on another stage.
                if along not in forms or x.op == "get_attr":
                    alike = [other for other, _, wanted in wants if other in ops and wanted == along]
                    forms[along] = self._for_slices(replicated, [user] if x.op == "get_attr" else alike, along)
                value = forms[along]
            set_operands(user, [value if index == position else old for index, old in enumerate(operands(user))])

    def _for_slices(self, replicated: Node, users: list[Node], along: Along | None) -> Node:
        """Its slice or, if all tokens share it, itself with the ranks' terms of its gradient summed."""
        if along is None:
            return self._before(users, TensorGroup.sum_grad, replicated)
        part = self._before(users, TensorGroup.split, replicated, *_where(along))
        annotate(part, shape=self._local(shape(replicated), along), along=_where(along))
        if replicated.op == "call_function":
            # Where it is made, so that only the slice enters a block or crosses a cut.
            replicated.append(annotate(part, scope=common_scope([replicated, *users])))
        return part

    def _before(self, users: list[Node], target: Any, x: Node, *args: Any) -> Node:
        return insert(users[0], target, GROUP, x, *args, like=x, scope=common_scope(users))

    def _local(self, sizes: Shape, along: Along) -> Shape:
        width = fake.floor_divided(along.length + self._ranks - 1, self._ranks)
        size = settle(quotient(sizes[along.dim], along.length) * width)
        return (*sizes[: along.dim], size, *sizes[along.dim + 1 :])


def _where(along: Along) -> tuple[Any, ...]:
    return along.dim, along.length, along.blocks

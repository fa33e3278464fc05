"""The graph in which the host works out a micro-batch's live tokens."""

from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from dscc.compiler.ir.dataflow import Dataflow, ancestors
from dscc.compiler.ir.graph import Ambient, Info, Shape, Target, Trace, annotate, aten, form, info, shape


class HostGraph:
    def __init__(self, trace: Trace, flow: Dataflow) -> None:
        self.graph = Graph()
        self._copies = {x: self.graph.node_copy(x) for x in trace.graph.find_nodes(op="placeholder")}
        self._made: dict[Hashable, Node] = {}
        self._flow, self._from_totals = flow, set[Node]()
        for node in trace.graph.nodes:
            if (node.args and node.args[0] is Ambient.TOTALS) or not self._from_totals.isdisjoint(node.all_input_nodes):
                self._from_totals.add(node)

    def can_copy(self, node: Node) -> bool:
        """The step's totals are not known yet when the host lists a micro-batch's tokens."""
        return self._flow.is_fixed(node) and node not in self._from_totals

    def is_mask(self, node: Node) -> bool:
        return self.can_copy(node) and node in self._flow.from_batch

    def copy(self, node: Node) -> Node:
        """A value of the model's that depends on the batch alone."""
        if node not in self._copies:
            for x in sorted(ancestors([node]) - self._copies.keys()):
                self._copies[x] = annotate(self.graph.node_copy(x, self._copies.__getitem__), scope=())
        return self._copies[node]

    def call(
        self, target: Target, *args: Any, shape: Shape = (), dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Node:
        return self._once(self.graph.call_function(target, args, kwargs), Info(tuple(shape), dtype))

    def _once(self, node: Node, record: Info) -> Node:
        """Several values are often read under one mask."""
        first = self._made.setdefault(form(node, id), node)
        if first is node:
            return annotate(node, record)
        self.graph.erase_node(node)
        return first

    def mask(self, target: Target, *args: Any, shape: Shape | None = None) -> Node:
        """An op that gives booleans, by default in the shape of its first operand."""
        return self.call(target, *args, shape=info(args[0]).shape if shape is None else shape, dtype=torch.bool)

    def filled(self, sizes: Shape, value: bool) -> Node:
        args: Any = list(sizes), value
        options: Any = {"device": Ambient.DEVICE, "dtype": torch.bool}
        return self._once(self.graph.call_function(aten.full.default, args, options), Info(tuple(sizes), torch.bool))

    def reshaped(self, x: Node, sizes: Sequence[Any]) -> Node:
        while x.target is aten.reshape.default:
            x = x.all_input_nodes[0]
        if tuple(shape(x)) == tuple(sizes):
            return x
        return self.call(aten.reshape.default, x, list(sizes), shape=tuple(sizes), dtype=info(x).dtype)

    def truth(self, x: Node, wanted: bool) -> Node:
        """Where a value of the model's is `wanted` as a boolean."""
        copy = self.copy(x)
        if info(x).dtype is not torch.bool:
            return self.mask(aten.ne.Scalar if wanted else aten.eq.Scalar, copy, 0)
        return copy if wanted else self.mask(aten.bitwise_not.default, copy)

    def joined(self, op: Target, masks: Iterable[Node]) -> Node:
        return reduce(lambda left, right: self.mask(op, left, right), dict.fromkeys(masks))

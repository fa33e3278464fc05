"""Experts written as batched matmuls, with equally many rows each, are brought into the form of sorted rows."""

from collections import defaultdict

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, set_argument
from dscc.compiler.ir.dataflow import analyse
from dscc.compiler.ir.graph import (
    Ambient,
    Trace,
    annotate,
    arguments,
    aten,
    info,
    insert,
    rebuild,
    settle,
    shape,
    symbols,
    wrap,
)
from dscc.compiler.ir.ops.queries import is_pointwise
from dscc.passes.experts.layers import Body, body_of
from dscc.runtime.ops.portable import grouped_linear


def sort_batched_experts(trace: Trace) -> None:
    """`[experts, rows, inputs] @ [experts, inputs, outputs]`, twice or more in one call, becomes `grouped_linear`."""
    flow, matmuls = analyse(trace), defaultdict[object, list[Node]](list)
    for node in trace.graph.find_nodes(op="call_function", target=aten.matmul.default):
        x, weight = arguments(node)
        stacked = len(shape(x)) == len(shape(weight)) == 3 and shape(x)[0] == shape(weight)[0]
        if stacked and flow.is_weight(weight) and symbols(shape(x)[1]):
            matmuls[info(node).scope, shape(x)[:2]].append(node)
    for seeds in (seeds for seeds in matmuls.values() if len(seeds) > 1):
        body = body_of(seeds, flow, shape(seeds[0])[1])
        if all(node in seeds or _acts_on_features(node, seeds[0]) for node in body.nodes):
            _flatten(body, seeds)


def _acts_on_features(node: Node, matmul: Node) -> bool:
    on_last = is_pointwise(node) or (node.target is aten.slice.Tensor and argument(node, "dim") == 2)
    return on_last and shape(node)[:-1] == shape(matmul)[:-1]


def _flatten(body: Body, seeds: list[Node]) -> None:
    first, count = body.nodes[0], shape(seeds[0])[0]
    rows, options = settle(count * body.rows), {"dtype": torch.int32, "device": Ambient.DEVICE}
    numbers = insert(first, aten.arange.start, 1, count + 1, kwargs=options, shape=(count,), dtype=torch.int32)
    ends = insert(first, aten.mul.Tensor, numbers, body.rows, like=numbers)
    flat: dict[Node, Node] = {}

    def as_rows(x: Node, before: Node) -> Node:
        """A bias gets a copy for each row."""
        if x not in flat:
            grid, sizes = (count, body.rows, shape(x)[-1]), (rows, shape(x)[-1])
            full = x if shape(x) == grid else insert(before, aten.expand.default, x, list(grid), like=x, shape=grid)
            flat[x] = insert(before, aten.reshape.default, full, list(sizes), like=x, shape=sizes)
        return flat[x]

    for node in body.nodes:
        inputs = node.all_input_nodes[:1] if node in seeds else node.all_input_nodes
        for x in inputs:
            if x not in body.nodes and len(shape(x)) > 1:
                node.replace_input_with(x, as_rows(x, node))
    for y in body.outputs:
        users = [user for user in y.users if user in body.nodes]
        grid = wrap(y, aten.reshape.default, y, list(shape(y)))
        for user in users:
            user.replace_input_with(grid, y)
    for node in body.nodes:
        annotate(node, shape=(rows, shape(node)[2]))
        if node in seeds:
            x, weight = arguments(node)
            turned = count, *shape(weight)[:0:-1]
            matrices = insert(node, aten.transpose.int, weight, 1, 2, like=weight, shape=turned)
            rebuild(node, grouped_linear, x, matrices, ends)
        elif node.target is aten.slice.Tensor:
            set_argument(node, "dim", 1)

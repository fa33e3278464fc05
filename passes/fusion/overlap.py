"""Makes a stage's sums of gradients cheaper: the large ones run beside matmuls, and the small ones together."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.dataflow import hoist
from dscc.compiler.ir.graph import (
    Ambient,
    Mode,
    annotate,
    arguments,
    become_results,
    common_scope,
    info,
    insert,
    rebuild,
    shape,
)
from dscc.passes.fusion.siblings import can_join, home, join
from dscc.runtime.ops.parallel.linears import linears
from dscc.runtime.ops.parallel.tensor import TensorGroup

ENTRIES = (TensorGroup.sum_grad, TensorGroup.all_gather)
SMALL = 2**16
"""The sum of a gradient with no more elements than this takes about as long as starting a collective."""


def fuse_entries(graph: Graph) -> None:
    """An entry that only linear layers read becomes one `project` with them."""
    for entry in [node for node in graph.nodes if node.target in ENTRIES]:
        users, scope = sorted(entry.users), info(entry).scope
        in_tiles = {info(node).runs(Mode.TILED) for node in (entry, *users)}
        if len(in_tiles) > 1 or any(len(home(user)) > len(scope) for user in users):
            continue
        group, x, *along = arguments(entry)
        kwargs: dict[str, Any] = {}
        if along:
            dim, length, blocks = along
            kwargs["along"] = (dim, length) if blocks == 1 else (dim, length, blocks)
        if len(users) == 1 and users[0].target is linears and first_operand(users[0]) is entry:
            (fused,) = users
            weights, biases = arguments_named(fused, "weights", "biases")
            rebuild(fused, TensorGroup.project, group, x, weights, biases, **kwargs, **fused.kwargs)
        elif all(can_join(user, entry) for user in users):
            join(users, TensorGroup.project, group, x, scope=scope, **kwargs, join=len(users) == 1)
        else:
            continue
        graph.erase_node(entry)


def bucket_sums(graph: Graph) -> None:
    """The small replicated parameters of a layer share one all-reduce.

    It lies in the graph ahead of the parameters, so ZeRO's hooks see only gradients that are summed already.
    """
    parents = {call for node in graph.nodes for call in info(node).scope[:-1]}
    buckets = defaultdict[Hashable, list[Node]](list)
    for node in (node for node in graph.nodes if node.target is TensorGroup.sum_grad):
        scope = info(node).scope
        if argument(node, "whole").op == "get_attr" and math.prod(shape(node)) <= SMALL:
            around = (call for call in reversed(scope) if call.mode or (call.in_list and call in parents))
            buckets[next(around, None), info(node).dtype].append(node)
    for sums in (sums for sums in buckets.values() if len(sums) > 1):
        scope, firsts = common_scope(sums), dict[Node, Node]()
        for node in sums:
            if (first := firsts.setdefault(argument(node, "whole"), node)) is not node:
                node.replace_all_uses_with(annotate(first, scope=scope))
                graph.erase_node(node)
        if len(firsts) > 1:
            for parameter, node in firsts.items():
                hoist(parameter, sums[0])
                annotate(node, label=str(parameter.target).rpartition(".")[2])
            fused = insert(sums[0], TensorGroup.sum_grads, Ambient.GROUP, *firsts, scope=scope)
            become_results(list(firsts.values()), fused)

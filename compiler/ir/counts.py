"""A histogram of integers, such as the numbers of the chosen experts, gets one spelling for all devices.

`histc` takes no integers on a CPU, and has no deterministic kernel for floats on CUDA, so models cast by the device.
"""

import torch
from torch.fx import Graph, Node

from dscc.compiler.ir.arguments import first_operand
from dscc.compiler.ir.graph import annotate, arguments, aten, cast, info, insert, substitute
from dscc.runtime.ops.experts.dispatch import count_in_bins


def count_integers(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.histc.default):
        values, *bins = arguments(node)
        if source := _integers_behind(values):
            counts = insert(node, count_in_bins, cast(node, source, torch.int64), *bins, dtype=torch.int64)
            annotate(counts, label=info(node).label or "counts")
            _replace(node, counts)


def _integers_behind(node: Node) -> Node | None:
    """The first integers in the chain of casts that ends in `node`."""
    earlier = _integers_behind(first_operand(node)) if _is_wide_cast(node) else None
    return earlier or (node if _is_integer(node) else None)


def _replace(old: Node, counts: Node) -> None:
    """`old` is `counts` in another dtype. A cast stays only for the users that can tell."""
    for user in list(old.users):
        if _is_wide_cast(user):
            annotate(counts, label=info(user).label or info(counts).label)
            _replace(user, counts)
        elif _casts_it_anyway(user, old):
            user.replace_input_with(old, counts)
    substitute(old, cast(old, counts, info(old).dtype) if old.users else counts)


def _is_integer(node: Node) -> bool:
    return info(node).dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _is_wide_cast(node: Node) -> bool:
    wide = torch.float32, torch.float64, torch.int32, torch.int64
    return node.target is aten.to.dtype and info(node).dtype in wide


def _casts_it_anyway(user: Node, counts: Node) -> bool:
    if user.target is aten.cumsum.default:
        return "dtype" in user.kwargs
    if user.target is aten.add.Tensor:
        floats = (x for x in user.all_input_nodes if x is not counts and info(x).dtype is torch.float32)
        return info(user).dtype is torch.float32 and any(floats)
    return False

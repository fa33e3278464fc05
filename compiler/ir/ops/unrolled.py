"""The dims that an unrolled function keeps apart: those along which each of its ops works index by index."""

import math
from collections.abc import Collection

import sympy
from torch.fx import Graph, Node

from dscc.compiler.ir.arguments import argument
from dscc.compiler.ir.graph import aten, operands, settle, shape, symbols
from dscc.compiler.ir.ops.labels import UNSHARDED, Labeller
from dscc.compiler.ir.ops.table import op_info


def independent_sizes(graph: Graph, free: Collection[sympy.Symbol], labels: Labeller) -> set[sympy.Symbol]:
    """Given fewer indices of such a dim in each argument, the function computes those indices of its results."""
    candidates = set(free)
    for node in graph.nodes:
        if node.op != "output":
            met = symbols([node.args, node.kwargs, shape(node), *map(shape, operands(node))])
            candidates -= {size for size in met & candidates if not _keeps_apart(node, size, labels)}
    return candidates


def sizes_in_arguments(node: Node) -> set[sympy.Symbol]:
    """The sizes that an op computes with. Those that only give its result's shape do not count."""
    name = op_info(node).shape_parameter
    given_shape = argument(node, name) if name else None
    return symbols([[item for item in node.args if item is not given_shape], node.kwargs])


def _keeps_apart(node: Node, size: sympy.Symbol, labels: Labeller) -> bool:
    tensors = [*operands(node), node]
    places: list[int | None] = []
    """For each tensor, the dim that has this size."""
    for x in tensors:
        dims = [dim for dim, own in enumerate(shape(x)) if size in symbols(own)]
        if dims and [shape(x)[dim] for dim in dims] != [size]:
            return False
        places.append(dims[0] if dims else None)
    *in_operands, in_result = places
    if in_result is None or size in sizes_in_arguments(node):
        return False
    if node.op == "placeholder" or node.target is aten.full.default:
        return True
    if op_info(node).cuts_or_joins:
        return all(dim not in (None, argument(node, "dim")) for dim in in_operands)
    if node.target is aten.reshape.default:
        if in_operands == [None]:
            return False
        before, after = (settle(math.prod(shape(x)[:dim])) for x, dim in zip(tensors, places, strict=True))
        return bool(before == after)
    if (known := labels(node)) is None:
        return False
    terms = *known.inputs, known.output
    found = {term[dim] for term, dim in zip(terms, places, strict=True) if dim is not None}
    return len(found) == 1 and UNSHARDED not in found

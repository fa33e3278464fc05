"""The dims that an unrolled function keeps apart: those along which each of its ops works index by index."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence

import sympy
from torch.fx import Graph, Node

from dscc.compiler.ir.graph import aten, operands, settle, shape, symbols

Terms = Callable[[Node], Sequence[Sequence[Hashable]] | None]
"""The labels of an op's operands, and last those of its result. None stands for a dim that must stay whole."""

_TAKE_SIZES = (aten.full.default, aten.expand.default, aten.reshape.default)
_KEEP_OTHER_DIMS = (aten.select.int, aten.slice.Tensor, aten.cat.default)


def independent_sizes(graph: Graph, free: Collection[sympy.Symbol], terms: Terms) -> set[sympy.Symbol]:
    """Given fewer indices of such a dim in each argument, the function computes those indices of its results."""
    candidates = set(free)
    for node in graph.nodes:
        if node.op != "output":
            met = symbols([node.args, node.kwargs, shape(node), *map(shape, operands(node))])
            candidates -= {size for size in met & candidates if not _keeps_apart(node, size, terms)}
    return candidates


def _keeps_apart(node: Node, size: sympy.Symbol, terms: Terms) -> bool:
    tensors = [*operands(node), node]
    dims = [[dim for dim, own in enumerate(shape(x)) if size in symbols(own)] for x in tensors]
    if not dims[-1] or any(
        found and [shape(x)[dim] for dim in found] != [size] for x, found in zip(tensors, dims, strict=True)
    ):
        return False
    numbers = [arg for arg in node.args if not (node.target in _TAKE_SIZES and isinstance(arg, list))]
    if size in symbols([numbers, node.kwargs]):
        return False
    if node.op == "placeholder" or node.target is aten.full.default:
        return True
    if node.target in _KEEP_OTHER_DIMS:
        return all(found and found != [node.args[1]] for found in dims[:-1])
    if node.target is aten.reshape.default:
        before = {settle(math.prod(shape(x)[: found[0]])) for x, found in zip(tensors, dims, strict=True) if found}
        return bool(dims[0]) and len(before) == 1
    if (known := terms(node)) is None:
        return False
    labels = {term[found[0]] for term, found in zip(known, dims, strict=True) if found}
    return len(labels) == 1 and None not in labels

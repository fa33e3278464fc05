"""Gives values a dim for the rows and one for the places, where a model merges those with others for a few ops.

`nn.MultiheadAttention` does so around its kernel, and with the places first.
"""

from itertools import accumulate
from operator import mul

from torch.fx import Node

from dscc.compiler.ir.arguments import first_operand
from dscc.compiler.ir.dataflow import analyse
from dscc.compiler.ir.graph import Shape, Trace, arguments, aten, insert, settle, shape, substitute
from dscc.passes.analysis.tokens.forms import Places, places_of
from dscc.passes.cleanup.simplify import simplify


def keep_grids(trace: Trace) -> None:
    if not (places := places_of(trace, analyse(trace))):
        return
    reshapes = trace.graph.find_nodes(op="call_function", target=aten.reshape.default)
    grids = [node for node in reshapes if places.grid(tuple(shape(node)))]
    changed = [_split_first(node, places) or _project_later(node, places) for node in grids]
    if any(changed):
        simplify(trace)


def _split_first(node: Node, places: Places) -> bool:
    """`grid.reshape(merged).transpose(a, b).reshape(split)` becomes a reshape of the grid, and a permutation."""
    swap = first_operand(node)
    if swap.target is not aten.transpose.int or places.grid(tuple(shape(swap))):
        return False
    merged, first, second = arguments(swap)
    if merged.target is not aten.reshape.default or not (parts := _parts(shape(swap), shape(node))):
        return False
    parts[first], parts[second] = parts[second], parts[first]
    dims = [dim for part in parts for dim in part]
    sizes = tuple(shape(node)[dim] for dim in dims)
    split = insert(node, aten.reshape.default, first_operand(merged), list(sizes), shape=sizes)
    substitute(node, insert(node, aten.permute.default, split, [*map(dims.index, range(len(dims)))]))
    return True


def _parts(before: Shape, after: Shape) -> list[range] | None:
    """For each dim before a reshape, the dims that it is split into. None if some are merged."""
    products = [*map(settle, accumulate(after, mul))]
    wanted = [*map(settle, accumulate(before, mul))]
    if 1 in (*before, *after) or not set(wanted) <= set(products):
        return None
    ends = [products.index(product) + 1 for product in wanted]
    return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _project_later(node: Node, places: Places) -> bool:
    """A linear layer on tokens that are flattened with the places first runs on their grid."""
    linear = first_operand(node)
    is_places_first = shape(node)[:-1] == (places.length, places.rows)
    if (
        linear.target is not aten.linear.default
        or len(linear.users) > 1
        or len(shape(linear)) != 2
        or not is_places_first
    ):
        return False
    x, weight, bias = arguments(linear)
    sizes = (*shape(node)[:-1], shape(x)[-1])
    grid = insert(linear, aten.reshape.default, x, list(sizes), like=x, shape=sizes)
    substitute(node, insert(linear, aten.linear.default, grid, weight, bias, like=node))  # type: ignore[arg-type]
    return True

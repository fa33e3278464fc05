"""Has a loop over experts make the host wait for the device once, and not once or more for each expert.

The host must know how many rows an expert gets before it can queue that expert's work. So all are counted first, and
whatever picks or sends the rows reads those counts.
"""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from dscc.compiler.ir.arguments import argument, producer, set_argument
from dscc.compiler.ir.dataflow import hoist
from dscc.compiler.ir.graph import (
    Size,
    annotate,
    arguments,
    aten,
    info,
    insert,
    is_data_dependent,
    rebuild,
    shape,
    substitute,
    symbols,
)
from dscc.runtime.ops.experts.dispatch import row_counts, split_rows
from dscc.runtime.rank.block import Block
from dscc.runtime.tensors.counts import count_true, nonzero

_AS_TUPLE = (aten.where.default, aten.nonzero_numpy.default)
_INDEXING = (aten.index.Tensor, aten.index_put.default)


def count_rows_first(graph: Graph) -> None:
    pickers: dict[Size, Node] = {}
    for node in graph.nodes:
        for size in filter(is_data_dependent, symbols(shape(node))):
            pickers.setdefault(size, node)
    for counts in graph.find_nodes(op="call_function", target=row_counts):
        sizes = [shape(rows)[0] for rows in arguments(counts)]
        picks = [pickers[size] for size in sizes]
        if not _read_split(counts, picks):
            _count_masks(counts, [*map(producer, picks)], sizes)


def _read_split(counts: Node, picks: Sequence[Node]) -> bool:
    """Rows that one `split_rows` makes have their counts already."""
    split = producer(picks[0])
    if split.target is not split_rows or shape(given := argument(split, "counts")) != shape(counts):
        return False
    if [pick.args for pick in picks] != [(split, number) for number in range(len(picks))]:
        return False
    routes = _routes(counts)
    substitute(counts, annotate(given, label="counts"))
    for route in routes:
        hoist(route, split)
    return True


def _count_masks(counts: Node, picks: Sequence[Node], sizes: Sequence[Size]) -> None:
    masks, first = [mask for pick in picks if (mask := _mask_of(pick))], min(picks)
    if len(masks) < len(picks) or not all(hoist(mask, first, picks) for mask in masks):
        return
    rebuild(counts, count_true, *masks)
    for node in (counts, *_routes(counts)):
        hoist(node, first)
    for number, (mask, size) in enumerate(zip(masks, sizes, strict=True)):
        _pick_by_count(mask, counts, number, size)


def _routes(counts: Node) -> list[Node]:
    """Under ep, the exchange of the counts brings them to the host too."""
    return [user for user in counts.users if user.target is Block.route]


def _mask_of(node: Node) -> Node | None:
    """The one boolean tensor by which `node` picks elements."""
    if node.target in _INDEXING:
        candidates = [index for index in argument(node, "indices") if index is not None]
    else:
        candidates = node.all_input_nodes if node.target in (*_AS_TUPLE, aten.nonzero.default) else []
    masks = [x for x in candidates if info(x).dtype is torch.bool and shape(x)]
    return masks[0] if len(masks) == 1 else None


def _pick_by_count(mask: Node, counts: Node, number: int, size: Size) -> None:
    readers = [user for user in sorted(mask.users) if user > counts and _mask_of(user) is mask]
    for reader in (reader for reader in readers if reader.target not in _INDEXING):
        rebuild(reader, nonzero, mask, counts, number, as_tuple=reader.target in _AS_TUPLE)
    if not (indexing := [reader for reader in readers if reader.target in _INDEXING]):
        return
    # Indexing by a mask is indexing by its places, in backward too.
    first, options = indexing[0], {"as_tuple": True}
    places = insert(first, nonzero, mask, counts, number, kwargs=options, shape=(), dtype=None)
    columns = [
        insert(first, operator.getitem, places, dim, shape=(size,), dtype=torch.int64, label="places")
        for dim in range(len(shape(mask)))
    ]
    for reader in indexing:
        indices = [x for index in argument(reader, "indices") for x in (columns if index is mask else [index])]
        set_argument(reader, "indices", indices)

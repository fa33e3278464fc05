"""Computes once what rows that begin alike have in common.

Under causal mixers that draw nothing, a place's values follow from what the model is given up to there. This pass finds
all that it is given, and the host compares the rows in that.
"""

import math
from collections.abc import Iterator

from torch.fx import Node

from dscc.compiler.ir.graph import TOKENS, Trace, aten, info, shape, symbols
from dscc.compiler.ir.ops.queries import is_pointwise, is_random
from dscc.passes.analysis.tokens.forms import Grid
from dscc.passes.analysis.tokens.liveness import Liveness
from dscc.passes.analysis.tokens.mixers import Obstacle
from dscc.passes.tokens.lists import Lists
from dscc.passes.tokens.padding import list_live_tokens
from dscc.runtime.spec.tuning import Rewrite

_WIDEST = 64
"""The entries that a place may have in a value that the host compares."""


def share_prefixes(trace: Trace, lists: Lists) -> None:
    found = lists.liveness
    if not lists.has_live:
        lists.keeps_padding = True
        list_live_tokens(trace, lists)
    if not lists.has_live:
        return
    read = [x for x in lists.gathered if x not in found.mixers]
    read += [x for mixer in found.mixers.values() for x in mixer.inputs]
    sources = list(dict.fromkeys(source for x in read for source in _sources(found, x)))
    if obstacle := next(_obstacles(trace, lists, sources), None):
        trace.obstacles[Rewrite.PREFIXES] = obstacle
    else:
        lists.inputs = [_by_place(found, x) for x in sources]


def _sources(found: Liveness, x: Node) -> Iterator[Node]:
    """The earliest values from which each place's part of `x` follows, without those that all rows share."""
    seen, pending, rows = set[Node](), [x], found.forms.places.batch_rows
    while pending:
        node = pending.pop()
        node = node if found.flow.is_activation(node) else found.mixing.source(node)
        if node in seen or (node not in found.flow.from_batch and rows not in symbols(shape(node))):
            continue
        seen.add(node)
        is_constant = node not in found.flow.from_batch and (is_pointwise(node) or node.target is aten.full.default)
        is_derived = is_constant or (found.forms.is_token_wise(node) and not found.flow.is_activation(node))
        if is_derived and not is_random(node):
            pending += node.all_input_nodes
        elif symbols(shape(node)) or not found.flow.is_fixed(node):
            yield node


def _obstacles(trace: Trace, lists: Lists, sources: list[Node]) -> Iterator[str]:
    found = lists.liveness
    if found.obstacle:
        yield str(found.obstacle)
    if any(structure.ahead != 0 for structure in lists.reaches):
        yield "a place reads later ones"
    drawing = [node for node in trace.graph.nodes if TOKENS in symbols(shape(node)) and is_random(node)]
    for node in (*drawing, *(mixer.draws for mixer in found.mixers.values() if mixer.draws)):
        yield str(Obstacle(node, "draws random numbers for each row"))
    for x in sources:
        form, width = found.forms.of(x), math.prod(size for size in shape(x) if isinstance(size, int))
        if not found.host.can_copy(x) or not isinstance(form, Grid) or width > _WIDEST:
            yield str(Obstacle(x, "gives the rows more than the host can compare"))


def _by_place(found: Liveness, x: Node) -> Node:
    """The host's copy, with the rows and the places as its first dims. Either may have size 1."""
    host, grid, copy = found.host, found.forms.of(x), found.host.copy(x)
    assert isinstance(grid, Grid)
    order = [*grid.dims, *(dim for dim in range(len(shape(x))) if dim not in grid.dims)]
    sizes = [shape(x)[dim] for dim in order]
    if order != sorted(order):
        copy = host.call(aten.permute.default, copy, order, shape=tuple(sizes), dtype=info(x).dtype)
    if not grid.is_full:
        sizes.insert(0 if grid.rows is None else 1, 1)
    return host.reshaped(copy, sizes)

"""Chooses the stretches of token-wise ops that run on a tile of the tokens at a time."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from torch.fx import Node

from dscc.compiler.ir.dataflow import analyse
from dscc.compiler.ir.graph import LIVE_SIZES, Ambient, Call, Mode, Trace, info, shape, symbols
from dscc.compiler.ir.ops.queries import has_effect, projection
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.recompute.marks import mark_subgraphs


def tile_stretches(trace: Trace, layers: Collection[Call], size: int) -> None:
    stretches = [nodes for nodes in _stretches(trace, set(layers)) if _widens(nodes)]
    if not stretches:
        trace.note("nothing runs in tiles: no layer has a token-wise stretch from one matmul to another")
    mark_tiles(trace, stretches, size)


def mark_tiles(trace: Trace, groups: Iterable[Sequence[Node]], size: int) -> None:
    """Each node of a group has one of the `LIVE_SIZES` as a dim, along which it reads no other index."""
    mark_subgraphs(trace, groups, Mode.TILED, tile=size)


def _stretches(trace: Trace, layers: set[Call]) -> Iterator[list[Node]]:
    """Runs of neighbouring ops in a layer. Ops on weights alone may lie between them, and run once."""
    flow, run = analyse(trace), list[Node]()
    for node in list(trace.graph.nodes):
        if not flow.is_activation(node):
            continue
        if run and (_home(node, layers) != _home(run[0], layers) or not _can_be_tiled(node)):
            yield run
            run = []
        if _can_be_tiled(node) and _home(node, layers):
            run.append(node)
    yield run


def _home(node: Node, layers: set[Call]) -> list[Call]:
    """Its layer, and the calls that are run in a special way. Nothing if it is in no layer."""
    scope = info(node).scope
    return [] if layers.isdisjoint(scope) else [call for call in scope if call.mode or call in layers]


def _can_be_tiled(node: Node) -> bool:
    op = op_info(node)
    if op.attention or op.reads_batch or has_effect(node) or info(node).runs(Mode.TILED) or Ambient.LIVE in node.args:
        return False
    free = [[size for size in shape(x) if symbols(size)] for x in (node, *node.all_input_nodes)]
    own = free[0]
    return len(own) == 1 and own[0] in LIVE_SIZES and all(sizes in ([], own) for sizes in free)


def _widens(nodes: Sequence[Node]) -> bool:
    """Whether one matmul's result leads to another within it. Otherwise its widest values leave it anyway."""
    projected = set[Node]()
    for node in nodes:
        follows = not projected.isdisjoint(node.all_input_nodes)
        if follows and projection(node):
            return True
        if follows or projection(node):
            projected.add(node)
    return False

"""How a graph counts the batch: its number of rows, and the marker for a count over the whole step."""

from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.ir.graph import ROWS, Size, Trace, insert, shape, symbols


def total(count: Any) -> Any:
    """Stands in the graph for `count`, added up over all the micro-batches of a step."""
    raise NotImplementedError("the prelude pass replaces this marker")


def total_of(anchor: Node, count: Any) -> Node:
    return insert(anchor, total, count, shape=(), dtype=torch.float32)


def rows_of(trace: Trace) -> Size:
    return next((symbol for symbol in trace.hints if symbol.name == ROWS), 1)


def spans_rows(trace: Trace, node: Node) -> bool:
    """Whether a dim of `node` grows with the batch. A size that depends on values is taken to."""
    return any(size.name == ROWS or size not in trace.hints for size in symbols(shape(node)))

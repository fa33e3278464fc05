"""What is true of a graph between some passes only. Each pass names those that it needs and those that it leaves."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from dscc.compiler.ir.graph import info
from dscc.compiler.ir.ops.queries import has_effect
from dscc.passes.analysis.batch_counts import total


@dataclass(frozen=True)
class Property:
    """A graph has it if none of its nodes breaks it."""

    description: str
    broken_by: Callable[[Node], bool]


def _is_dead(node: Node) -> bool:
    return not node.users and node.op in ("call_function", "get_attr") and not has_effect(node)


def _is_sharded(node: Node) -> bool:
    record = info(node)
    return record.held is not None or record.along is not None


NO_DEAD_CODE = Property("no dead code", _is_dead)
NOTHING_SHARDED = Property("unsharded values", _is_sharded)
TOTALS_AS_INPUTS = Property("the loss's totals as inputs", lambda node: node.target is total)

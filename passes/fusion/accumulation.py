"""Has the matmuls and lookups that read a parameter add to its gradient in place."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from dscc.compiler.ir.arguments import argument, first_operand
from dscc.compiler.ir.graph import Mode, Stored, arguments, aten, info, rebuild
from dscc.runtime.ops.accumulation import embedding
from dscc.runtime.ops.parallel.linears import linear


def accumulate_in_place(graph: Graph, stored: Mapping[str, Stored]) -> None:
    def learns(weight: Node) -> bool:
        source = first_operand(weight) if weight.target is aten.transpose.int else weight
        found = stored[str(source.target)] if source.op == "get_attr" else None
        return bool(found and found.trainable and len(found.shape) == 2 and found.dtype.is_floating_point)

    for node in (node for node in graph.nodes if not info(node).runs(Mode.COMPILED)):
        if node.target is aten.linear.default and learns(argument(node, "weight")):
            rebuild(node, linear, *node.args)
        elif node.target is aten.embedding.default:
            table, ids, padding, scales_by_frequency, sparse = arguments(node)
            if learns(table) and not scales_by_frequency and not sparse:
                rebuild(node, embedding, ids, table, None if padding < 0 else padding)

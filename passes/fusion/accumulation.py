"""Has the products and lookups that read a parameter add to its gradient in place."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from dscc.compiler.ir.graph import Mode, Stored, arguments, aten, info, rebuild
from dscc.runtime.ops.accumulation import embedding
from dscc.runtime.ops.parallel.linears import linear


def accumulate_in_place(graph: Graph, stored: Mapping[str, Stored]) -> None:
    def learns(weight: Node) -> bool:
        source = arguments(weight)[0] if weight.target is aten.transpose.int else weight
        found = stored[str(source.target)] if source.op == "get_attr" else None
        return bool(found and found.trainable and len(found.shape) == 2 and found.dtype.is_floating_point)

    for node in (node for node in graph.nodes if not info(node).runs(Mode.COMPILED)):
        args = arguments(node)
        if node.target is aten.linear.default and learns(args[1]):
            rebuild(node, linear, *args)
        elif node.target is aten.embedding.default and learns(args[0]) and not any(args[3:]):
            rebuild(node, embedding, args[1], args[0], None if args[2] < 0 else args[2])

"""What an op's record says of one node, with that node's arguments and shapes."""

from collections.abc import Iterable
from functools import lru_cache

from torch.fx import Graph, Node

from dscc.compiler.ir.arguments import argument, parameters
from dscc.compiler.ir.graph import Opaque, Size, arguments, info, operands, shape, symbols
from dscc.compiler.ir.ops.costs import Collective
from dscc.compiler.ir.ops.labels import UNSHARDED, Labels
from dscc.compiler.ir.ops.record import Projection
from dscc.compiler.ir.ops.table import op_info
from dscc.compiler.ir.ops.unrolled import independent_sizes, sizes_in_arguments


def is_pointwise(node: Node) -> bool:
    return op_info(node).pointwise


def is_view(node: Node) -> bool:
    return op_info(node).view


def is_opaque(node: Node) -> bool:
    return op_info(node).opaque


def is_random(node: Node) -> bool:
    op = op_info(node)
    return bool(argument(node, op.random_if)) if op.random_if else op.random


def written(node: Node) -> list[Node]:
    """The buffers that `node` changes."""
    writes = op_info(node).writes
    return writes(node) if writes else []


def has_effect(node: Node) -> bool:
    """Whether it must run even if nothing uses its result."""
    return op_info(node).report or bool(written(node))


def projection(node: Node) -> Projection | None:
    find = op_info(node).projection
    return find(node) if find else None


def collective(node: Node) -> Collective | None:
    found = op_info(node).collective
    if found and "group" in parameters(node.target) and argument(node, "group") is None:
        return None
    return found


def labels(node: Node) -> Labels | None:
    """The node's sharding labels. None if it has several results, or no dim of it is known to be shardable."""
    if info(node).dtype is None:
        return None
    if isinstance(node.target, Opaque) and (body := node.target.body):
        return _labels_of_loop(body.graph, body.free, argument(node, "result"))
    labeller = op_info(node).labels
    return labeller(node) if labeller else None


@lru_cache(maxsize=64)
def _labels_of_loop(graph: Graph, free: frozenset[Size], result: int) -> Labels:
    """Each size that the unrolled function keeps apart is its own label."""
    apart = independent_sizes(graph, free, labels)
    (results,) = arguments(graph.output_node())
    tensors = *graph.find_nodes(op="placeholder"), results[result]
    *inputs, output = (tuple(size if size in apart else UNSHARDED for size in shape(x)) for x in tensors)
    return Labels(tuple(inputs), output)


def mixed_dims(node: Node, x: Node) -> Iterable[int] | None:
    """The dims of the operand `x` along which an element of the result reads other indices. None if unknown."""
    op = op_info(node)
    if op.pointwise or op.elementwise_draws:
        return ()
    if op.mixes and (dims := op.mixes(node, x)) is not None:
        return dims
    if (known := labels(node)) is None:
        return None
    terms = [term for operand, term in zip(operands(node), known.inputs, strict=True) if operand is x]
    kept = set(known.output) - {UNSHARDED}
    return [dim for term in terms for dim, label in enumerate(term) if label not in kept]


def is_token_wise(node: Node) -> bool:
    """Whether it treats each token by itself. Any dim of a free size counts tokens. In doubt, no."""
    op = op_info(node)
    if sizes_in_arguments(node):
        return False
    if not any(symbols(shape(x)) for x in node.all_input_nodes):
        return True
    if op.token_wise and op.token_wise(node):
        return True
    if op.cuts_or_joins:
        dim = argument(node, "dim")
        return not any(symbols(shape(x)[dim]) for x in node.all_input_nodes)
    if (known := labels(node)) is None:
        return False
    kept = set(known.output) - {UNSHARDED}
    for x, term in zip(operands(node), known.inputs, strict=True):
        if any(symbols(size) and label not in kept for size, label in zip(shape(x), term, strict=True)):
            return False
    return True

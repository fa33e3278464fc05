"""Makes the linear layers that read one value one op."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch.fx import Graph, Node

from dscc.compiler.ir.arguments import argument
from dscc.compiler.ir.dataflow import hoist
from dscc.compiler.ir.graph import (
    Call,
    Mode,
    Stored,
    Target,
    annotate,
    arguments,
    aten,
    become_results,
    common_scope,
    info,
    insert,
    rebuild,
    shape,
)
from dscc.compiler.ir.ops.queries import is_opaque, is_view, projection
from dscc.compiler.ir.ops.table import op_info
from dscc.runtime.ops.parallel.linears import linears
from dscc.runtime.ops.parallel.tensor import TensorGroup

_READS = (aten.to.dtype, TensorGroup.sum_grad, TensorGroup.sum_shared_grad, TensorGroup.take)
"""Beside views: what may lie between a parameter and its projection, and can run earlier."""


def fuse_siblings(graph: Graph, stored: Mapping[str, Stored]) -> None:
    order = {name: position for position, name in enumerate(stored)}
    for x in [node for node in graph.nodes if len(node.users) > 1]:
        families = defaultdict[Hashable, list[Node]](list)
        for user in (user for user in sorted(x.users) if can_join(user, x)):
            families[home(user)].append(user)
        for family in (family for family in families.values() if len(family) > 1):
            # In the model's order, which is that of ZeRO's flat buffers.
            family.sort(key=lambda node: order.get(str(argument(node, "weight").target), 0))
            unshared = _unshared(family)
            options = {"unshared": unshared} if unshared else {}
            join(family, linears, x, scope=common_scope(family), **options)


def neighbours(graph: Graph, stored: Mapping[str, Stored]) -> Iterator[tuple[str, ...]]:
    """The weights that take one matmul if a rank keeps them back to back."""
    for node in graph.nodes:
        if node.target in (linears, TensorGroup.project) and argument(node, "join"):
            weights = argument(node, "weights")
            sources = [argument(x, "held") if x.target is TensorGroup.sum_shared_grad else x for x in weights]
            if len(set(sources)) == len(sources) > 1 and all(x.op == "get_attr" for x in sources):
                names = tuple(str(x.target) for x in sources)
                if len({(stored[name].parameter, stored[name].trainable, stored[name].dtype) for name in names}) == 1:
                    yield names


def can_join(node: Node, x: Node) -> bool:
    """Whether it is a linear layer on `x` whose tensors can be read earlier. `torch.compile` orders its own."""
    found, dtype = projection(node), info(node).dtype
    if node.target is not aten.linear.default or not found or found.x is not x or not dtype or dtype.is_complex:
        return False
    if info(node).runs(Mode.COMPILED):
        return False
    pending = [found.weight, *filter(None, [found.bias])]
    while pending:
        source = pending.pop()
        only_reads = source.op == "get_attr" or is_view(source) or source.target in _READS
        if source is x or not only_reads:
            return False
        pending += source.all_input_nodes
    return True


def home(node: Node) -> tuple[Call, ...]:
    """The calls that it must stay in: those down to its block, and to the last that is marked."""
    scope = info(node).scope
    binding = (depth for depth, call in enumerate(scope, 1) if call.mode or (call.in_list and depth < len(scope)))
    return scope[: max(binding, default=0)]


def join(family: Sequence[Node], target: Target, *leading: Any, scope: tuple[Call, ...], **kwargs: Any) -> None:
    """The linear layers become the results of `target(*leading, weights, biases)`."""
    first = min(family)
    weights = [argument(node, "weight") for node in family]
    biases = [argument(node, "bias") for node in family]
    for tensor in filter(None, (*weights, *biases)):
        hoist(tensor, first)
    for node in (node for node in family if info(node).label in (None, "input")):
        module = info(node).path.rpartition(".")[2]
        annotate(node, label=module if module.isidentifier() else "projected")
    args = *leading, weights, biases if any(biases) else None
    if len(family) == 1:
        rebuild(first, target, *args, **kwargs)
    else:
        note = ", ".join(dict.fromkeys(filter(None, (info(node).note for node in family))))
        become_results(family, insert(first, target, *args, kwargs=kwargs, scope=scope, note=note))


def _unshared(results: Sequence[Node]) -> list[int]:
    """The numbers of those that need memory of their own, should one matmul make them all.

    A write to one would count as a write to all, since they share autograd's version counter. And if backward keeps
    only some, it would keep the others' memory for them.
    """
    reads = {result: list(_readers(result)) for result in results}
    kept = [result for result in results if any(_keeps(reader, view) for reader, view in reads[result])]
    written = [result for result in results if any(_may_write(reader) for reader, _ in reads[result])]
    separate = written if len(kept) == len(results) else written + kept
    return [number for number, result in enumerate(results) if result in separate]


def _may_write(reader: Node) -> bool:
    return is_opaque(reader) or reader.target is TensorGroup.sum


def _readers(x: Node) -> Iterator[tuple[Node, Node]]:
    """Each op that reads the memory of `x`, with the view that it is given."""
    for user in x.users:
        yield from _readers(user) if is_view(user) else [(user, x)]


def _keeps(reader: Node, x: Node) -> bool:
    if reader.target in (aten.mul.Tensor, aten.div.Tensor):  # A factor of another shape is mostly a fixed table.
        return all(isinstance(other, Node) and shape(other) == shape(x) for other in arguments(reader))
    return op_info(reader).saves_activations

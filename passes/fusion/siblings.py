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
    wrap,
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
            join(family, linears, x, scope=common_scope(family))
            _separate(family)


def neighbours(graph: Graph, stored: Mapping[str, Stored]) -> Iterator[tuple[str, ...]]:
    """The weights that take one product if a rank keeps them back to back."""
    for node in graph.nodes:
        if node.target in (linears, TensorGroup.project) and node.kwargs.get("join", True):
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


def _separate(results: Sequence[Node]) -> None:
    """They share one tensor. So one is copied if it may be written to, or if backward would keep the others for it."""
    readers = {result: [*_readers(result)] for result in results}
    kept = [result for result in results if any(_keeps(*read) for read in readers[result])]
    for result in results:
        written = any(is_opaque(reader) or reader.target is TensorGroup.sum for reader, _ in readers[result])
        if written or (result in kept and len(kept) < len(results)):
            wrap(result, aten.clone.default, result)


def _readers(x: Node) -> Iterator[tuple[Node, Node]]:
    """Each op that reads the memory of `x`, with the view that it is given."""
    for user in x.users:
        yield from _readers(user) if is_view(user) else [(user, x)]


def _keeps(reader: Node, x: Node) -> bool:
    if reader.target in (aten.mul.Tensor, aten.div.Tensor):  # A factor of another shape is mostly a fixed table.
        return all(isinstance(other, Node) and shape(other) == shape(x) for other in arguments(reader))
    return op_info(reader).saves_activations

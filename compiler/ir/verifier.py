"""Checks the invariants that the head of `graph.py` states. The tests run it after every pass."""

from collections.abc import Iterator
from functools import lru_cache

import sympy
from torch._ops import OpOverload
from torch.fx import Graph, Node

from dscc.compiler.ir.arguments import argument, first_operand
from dscc.compiler.ir.graph import Info, PerRank, Shape, Trace, aten, info, is_data_dependent, shape, symbols

_DIMS = {
    aten.unsqueeze.default: ("dim",),
    aten.transpose.int: ("dim0", "dim1"),
    aten.permute.default: ("dims",),
    aten.slice.Tensor: ("dim",),
    aten.select.int: ("dim",),
    aten.cat.default: ("dim",),
}
"""The arguments that are dims, of the ops whose dims passes compare."""


class InvalidGraphError(AssertionError):
    """A fault of dscc's own: some pass has broken an invariant."""


def verify(graph: Graph, trace: Trace) -> None:
    """`graph` is that of `trace`, or a part of it: the prelude or a stage."""
    earlier: set[Node] = set()
    known = trace.known_sizes
    for node in graph.nodes:
        if fault := next(_faults(node, trace, earlier, known), None):
            raise InvalidGraphError(f"{fault}: {node.format_node()}")
        earlier.add(node)
    outputs = graph.find_nodes(op="output")
    if len(outputs) != 1 or outputs[0] is not next(reversed(graph.nodes)):
        raise InvalidGraphError("the graph does not end in its one output")


def _faults(node: Node, trace: Trace, earlier: set[Node], known: set[sympy.Symbol]) -> Iterator[str]:
    """Each check may rely on those before it. The sizes that `node` brings forth are added to `known`."""
    if not isinstance(node.meta.get("dscc"), Info):
        yield "a node has no record"
    if not earlier.issuperset(node.all_input_nodes):
        yield "an operand does not come before its user"
    if node.op in ("call_method", "call_module"):
        yield "a call is not that of a function"
    if node.op == "get_attr" and node.target not in trace.stored:
        yield "no stored tensor has that name"
    if isinstance(node.target, OpOverload):
        yield from _op_faults(node, node.target)

    fault, sizes = _examine(tuple(shape(node)))
    if fault:
        yield fault
    known.update(filter(is_data_dependent, sizes - known))
    if unknown := (sizes | symbols((node.args, node.kwargs))) - known:
        yield f"the size {min(map(str, unknown))} is neither the batch's nor that of an earlier value"


def _op_faults(node: Node, op: OpOverload) -> Iterator[str]:
    positional, mutates = _signature(op)
    if len(node.args) != positional and op is not aten.to.dtype:  # A cast has no options.
        yield f"an op has {len(node.args)} of its {positional} positional arguments"
    if mutates and not (op is aten.copy_.default and first_operand(node).op == "get_attr"):
        yield "an op writes in place, and is no copy into a buffer"
    for name in _DIMS.get(op, ()):
        value = argument(node, name)
        dims = value if isinstance(value, list | tuple) else [value]
        if min(dims, default=0) < 0:
            yield "a dim is negative"
    if info(node).dtype is None and shape(node):
        yield "a value that is no tensor has a shape"


@lru_cache(maxsize=1024)
def _signature(op: OpOverload) -> tuple[int, bool]:
    """How many positional arguments an op takes, and whether it writes to one."""
    schema = op._schema
    return sum(not item.kwarg_only for item in schema.arguments), schema.is_mutable


@lru_cache(maxsize=4096)
def _examine(sizes: Shape) -> tuple[str | None, set[sympy.Symbol]]:
    """What is wrong with a shape, if anything, and its symbols."""
    for size in sizes:
        values = size.values if isinstance(size, PerRank) else (size,)
        for value in values:
            if not isinstance(value, int | sympy.Expr):
                return f"a size is a {type(value).__name__}", set()
            if isinstance(value, int) and value < 0:
                return "a size is negative", set()
    return None, symbols(sizes)

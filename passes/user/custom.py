"""Runs a user's own pass, and brings what it added into the form that the other passes expect."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from dscc.compiler.capture.functions import splice
from dscc.compiler.ir.dataflow import remove_dead
from dscc.compiler.ir.frames import blamed
from dscc.compiler.ir.graph import Info, Trace, annotate, form, info, shape, substitute, symbols
from dscc.runtime.spec.errors import DsccError


def run_pass(trace: Trace, user_pass: Callable[[Graph], object]) -> None:
    """Each call that the pass adds or changes is traced, so it may be any function of tensors."""
    name = getattr(user_pass, "__name__", "the pass")
    before = {node: form(node, type) for node in trace.graph.nodes}
    with blamed(f"run {name}"):
        user_pass(trace.graph)
        trace.graph.lint()
    for node in list(trace.graph.nodes):
        if node.op == "output" or form(node, type) == before.get(node):
            continue
        if node.op not in ("call_function", "call_method") or not node.all_input_nodes or symbols(node.args):
            raise DsccError(f"{name} added {node.format_node()}", "a pass may add calls on tensors and constants")
        source, old = info(node.all_input_nodes[-1]), node.meta.get("dscc")
        annotate(node, old or Info(scope=source.scope, line=source.line))
        new = splice(trace, node, partial(_call, node), node.all_input_nodes)
        if old and shape(new) != old.shape:
            raise DsccError(f"{name} changed the shape of {node.name} from {list(old.shape)} to {list(shape(new))}")
        substitute(node, annotate(new, line=info(new).line or info(node).line))
    remove_dead(trace.graph)


def _call(node: Node, *tensors: Tensor) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), dict(zip(node.all_input_nodes, tensors, strict=True)).__getitem__)
    function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    return function(*args, **kwargs)

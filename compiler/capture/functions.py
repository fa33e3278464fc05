"""Traces a user's function on values of a graph: a pattern to find, or what is to take its place."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch import Tensor
from torch.fx import Node

from dscc.compiler.capture.portable import Run, device_use
from dscc.compiler.capture.recording.modes import recording
from dscc.compiler.capture.recording.recorder import Recorder
from dscc.compiler.capture.sizes import named_trace
from dscc.compiler.capture.tensors import fake
from dscc.compiler.capture.tensors.references import References
from dscc.compiler.ir.counts import count_integers
from dscc.compiler.ir.dataflow import remove_dead
from dscc.compiler.ir.frames import blamed
from dscc.compiler.ir.graph import Info, Trace, annotate, arguments, aten, info, substitute, symbols
from dscc.runtime.spec.errors import DsccError


def trace_function(function: Callable[..., Any], inputs: Sequence[Info], host: Trace) -> Trace:
    """The graph of `function` on tensors like `inputs`, in the sizes and the mode of `host`."""
    name, world = getattr(function, "__name__", type(function).__name__), fake.FakeWorld()
    wanted = sorted(symbols([x.shape for x in inputs]), key=str)
    if not set(wanted) <= host.hints.keys():
        raise DsccError(f"cannot trace {name} on a tensor whose size depends on the data")
    sizes = {symbol.name: world.free_size(symbol.name, host.hints[symbol]) for symbol in wanted}
    shapes = [[eval(fake.python_text(sympy.sympify(size)), {"math": math}, sizes) for size in x.shape] for x in inputs]
    examples = {fake.expression(sizes[symbol.name]): (symbol.name, host.hints[symbol]) for symbol in wanted}
    dtype = max((x.dtype for x in inputs if x.dtype), key=lambda dtype: dtype.is_floating_point)
    references = References([], [function])

    def trace_for(device: str) -> list[Run]:
        recorder, tensors = Recorder(world, dtype, device), []
        for index, (record, dims) in enumerate(zip(inputs, shapes, strict=True)):
            assert record.dtype is not None
            tensor = recorder.add_input(str(index), dims, record.dtype)
            tensors.append(tensor.requires_grad_(record.dtype.is_floating_point))
        with blamed(f"trace {name}"), recording(recorder, references, kernels=device == host.device.type):
            result = function(*tensors)
            if not isinstance(result, Tensor):
                raise DsccError(f"{name} must return one tensor, not a {type(result).__name__}")
            annotate(recorder.graph.output(recorder.node(result)), Info())
        dropouts = recorder.graph.find_nodes(op="call_function", target=aten.dropout.default)
        if not host.training:
            for dropout in dropouts:
                substitute(dropout, arguments(dropout)[0])
        count_integers(recorder.graph)
        remove_dead(recorder.graph)
        return [Run(named_trace(recorder, examples, name, training=host.training), recorder)]

    runs = trace_for(host.device.type)
    return replace(runs[0].trace, device=device_use(runs, trace_for))


def splice(host: Trace, before: Node, function: Callable[..., Any], inputs: Sequence[Node]) -> Node:
    """Add the ops of `function(*inputs)` ahead of `before`, in its scope, and return their result."""
    traced = trace_function(function, [*map(info, inputs)], host)
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with host.graph.inserting_before(before):
        for node in traced.graph.nodes:
            if node.op in ("call_function", "get_attr"):
                copy = host.graph.node_copy(node, copies.__getitem__)
                copies[node] = annotate(copy, replace(info(node), scope=info(before).scope, serial=None))
    host.stored = host.stored | traced.stored
    host.device = host.device.joined(traced.device)
    host.guards = tuple(dict.fromkeys((*host.guards, *traced.guards)))
    return copies[traced.loss]

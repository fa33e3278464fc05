"""Changes a model's modules so that it has experts that dscc can spread."""

import copy
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.fx import Node

from dscc.compiler.ir.arguments import first_operand
from dscc.compiler.ir.dataflow import analyse, ancestors
from dscc.compiler.ir.graph import Call, Opaque, Trace, aten, info, shape, symbols
from dscc.compiler.ir.ops.queries import is_token_wise
from dscc.compiler.loading.source import ModelSource
from dscc.runtime.ops.experts.layer import MoE
from dscc.runtime.ops.experts.parallel import OwnDispatch
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.moe_options import MoeOptions
from dscc.schedules.replacing import with_replacements


def with_experts(
    source: ModelSource, trace: Trace, paths: Sequence[str], options: MoeOptions, line: str | None
) -> ModelSource:
    """Each module in `paths` gives way to a routed layer."""
    calls, by_width = Calls(trace), defaultdict[int, list[str]](list)
    names = defaultdict[nn.Module, list[str]](list)
    for path, module in source.module.named_modules(remove_duplicate=False):
        names[module].append(path)
    # A module that several layers share stays shared. The graph knows it by its first name.
    for module in dict.fromkeys(map(source.module.get_submodule, paths)):
        if isinstance(width := calls.width(path := names[module][0]), str):
            raise DsccError(f"cannot make experts of {path or 'the whole model'}: {width}", line, "name an MLP")
        by_width[width] += names[module]
    for width, alike in by_width.items():
        source = with_replacements(source, alike, partial(_routed, width, options), line)
    return source


def _routed(width: int, options: MoeOptions, old: nn.Module) -> nn.Module:
    def expert() -> Any:
        given = old if options.expert is None else options.expert
        made = copy.deepcopy(given) if isinstance(given, nn.Module) else given(copy.deepcopy(old))
        if not isinstance(made, nn.Module):
            raise DsccError(f"expert(mlp) must return a module, not a {type(made).__name__}")
        return made

    kind: Any = MoE
    if options.impl == "deepspeed":
        from dscc.runtime.adapter.moe_layer import DeepSpeedMoE as kind  # Importing DeepSpeed takes seconds.
    dtype = next((p.dtype for p in old.parameters() if p.is_floating_point()), None)
    layer: nn.Module = kind(width, [expert() for _ in range(options.experts)], options, dtype)
    return layer.train(old.training)


def with_deepspeed_layers(source: ModelSource) -> ModelSource:
    """DeepSpeed's MoE layers in a form that the plan, not their constructor, spreads over the ranks."""
    layer = getattr(sys.modules.get("deepspeed.moe.layer"), "MoE", ())
    modules = source.module.named_modules()
    paths = [path for path, x in modules if path and isinstance(x, layer) and not isinstance(x, OwnDispatch)]
    if not paths:
        return source
    from dscc.runtime.adapter.moe_layer import Layer

    return with_replacements(source, paths, Layer.like, None)


class Calls:
    """Tells which modules of a graph could be experts."""

    def __init__(self, trace: Trace) -> None:
        self._flow, self._calls = analyse(trace), dict[str, Call]()
        self._nodes = defaultdict[Call, list[Node]](list)
        for node in trace.graph.nodes:
            for call in info(node).scope:
                self._calls.setdefault(call.path, call)
                self._nodes[call].append(node)

    def width(self, path: str) -> int | str:
        """The features of the tokens that the module maps one by one; or else why it is no such module."""
        if path not in self._calls:
            return "the loss does not depend on a call of it"
        nodes = self._nodes[self._calls[path]]
        inputs = {x for node in nodes for x in node.all_input_nodes if x in self._flow.from_batch}.difference(nodes)
        outputs = [node for node in nodes if node in self._flow.from_batch and not set(node.users) <= set(nodes)]
        if len(inputs) != 1 or len(outputs) != 1:
            return f"an expert takes one tensor and returns one, and it takes {len(inputs)} and returns {len(outputs)}"
        (x,), (y,) = inputs, outputs
        dtype, mixing = info(x).dtype, next(filter(self._mixes_tokens, nodes), None)
        if not dtype or not dtype.is_floating_point or len(shape(x)) < 2 or symbols(shape(x)[-1]):
            return "its input has no features in its last dim"
        if mixing or shape(x)[:-1] != shape(y)[:-1]:
            return f"it does not treat each token by itself ({info(mixing or y).line})"
        return shape(x)[-1]

    def mlps(self) -> list[str]:
        """The outermost modules inside the layers that map tokens one by one through two matrices or more in a row."""
        found: list[str] = []
        for path, call in self._calls.items():
            nodes = self._nodes[call]
            scope, matmuls = info(nodes[0]).scope, sum(node.target is aten.linear.default for node in nodes)
            listed = any(outer.in_list for outer in scope[: scope.index(call) + 1])
            if not listed or matmuls < 2 or path.startswith(tuple(f"{other}." for other in found)):
                continue
            if isinstance(self.width(path), int) and not self._is_residual(nodes) and not _is_adapted(nodes):
                found.append(path)
        return found

    def _is_residual(self, nodes: list[Node]) -> bool:
        sums = (node for node in nodes if node.target is aten.add.Tensor)
        return any(x in self._flow.from_batch and x not in nodes for node in sums for x in node.all_input_nodes)

    def _mixes_tokens(self, node: Node) -> bool:
        """An activation with a backward of its own cannot be looked into, and is taken for what its shape suggests."""
        activation = isinstance(node.target, Opaque) and shape(node) == shape(node.all_input_nodes[0])
        return not (activation or is_token_wise(node))


def _is_adapted(nodes: list[Node]) -> bool:
    """Whether a module's result is one projection of its input plus other terms, as with a LoRA adapter."""
    own = set(nodes)
    pending = [node for node in nodes if not own.issuperset(node.users)]
    while pending:
        node = pending.pop()
        if node.target in (aten.add.Tensor, aten.to.dtype, aten.reshape.default):
            pending += [x for x in node.all_input_nodes if x in own]
        elif node.target is aten.linear.default:
            earlier = ancestors([first_operand(node)]) & own
            if not any(x.target is aten.linear.default for x in earlier):
                return True
    return False

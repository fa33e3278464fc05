"""What each op allocates, and what autograd keeps of it.

Unless its record says, each distinct op runs once, on meta tensors, to find out.
"""

import warnings
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node
from torch.fx.node import map_aggregate

from dscc.compiler.ir.arguments import first_operand
from dscc.compiler.ir.graph import Ambient, PerRank, aten, info, shape
from dscc.compiler.ir.ops.costs import Footprint, Setting, for_first_batch
from dscc.compiler.ir.ops.queries import collective
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.analysis.cost import Costs
from dscc.runtime.ops.parallel.tensor import TensorGroup


class Footprints:
    """Ask for a graph's nodes in order. The first batch of `cost` is the one that is run."""

    def __init__(self, cost: Costs, learning: Collection[Node], *, accelerator: bool) -> None:
        self._setting = Setting(cost, learning, accelerator)
        self._known: dict[Hashable, Footprint] = {}
        self._forms: dict[Node, Hashable] = {}
        self._strides: dict[Node, tuple[int, ...] | None] = {}

    def of(self, node: Node) -> Footprint:
        found = self._of_call(node) if node.op == "call_function" else Footprint()
        self._strides[node] = found.strides
        self._forms[node] = shape(node), info(node).dtype, found.strides, node in self._setting.differentiable
        return found

    def _of_call(self, node: Node) -> Footprint:
        inputs = node.all_input_nodes

        def leaf(x: Any) -> Any:
            return (inputs.index(x), self._forms[x]) if isinstance(x, Node) else x

        args: Any = map_aggregate((node.args, tuple(node.kwargs.items())), leaf)
        key = node.target, args, shape(node)
        found = self._known.get(key) or self._known.setdefault(key, self._find(node))
        if is_gathered_twice(node):
            return replace(found, saves=(0,))
        if node.target is aten.linear.default and is_gathered_twice(first_operand(node)):
            return replace(found, saves=tuple(position for position in found.saves if position != 0))
        return found

    def _find(self, node: Node) -> Footprint:
        op, all_operands = op_info(node), self._setting.all_operands(node)
        if op.footprint and (declared := op.footprint(node, self._setting)):
            return declared
        if sends := collective(node):
            return Footprint(view_of=0 if sends.in_place else None)
        if op.opaque:  # As if it kept its operands, and as much again as it returns.
            returned = sum(map(self._setting.sizes.bytes, node.users)) if all_operands else 0
            return Footprint(saves=all_operands, hidden=returned)
        try:
            return self._measured(node)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):  # It needs values, or other ranks.
            return Footprint(saves=all_operands)

    def _measured(self, node: Node) -> Footprint:
        tensors = {x: self._tensor(x) for x in node.all_input_nodes}
        result, saved = self._run(node, tensors)
        results = result if isinstance(result, list | tuple) else [result]
        given = [x.untyped_storage() for x in tensors.values()]
        made = [x.untyped_storage() for x in results if isinstance(x, Tensor)]
        kept = {x.untyped_storage() for x in saved}
        hidden: Any = sum(storage.nbytes() for storage in kept.difference(given, made))
        if hidden:  # In other batches, it is taken to grow as the result does.
            elements = self._setting.sizes.elements(node if info(node).dtype or not tensors else next(iter(tensors)))
            hidden = hidden * elements / max(for_first_batch(elements), 1)
        is_lone = isinstance(result, Tensor) and result.shape == self._setting.shape(node)
        return Footprint(
            view_of=next((index for index, storage in enumerate(given) if storage in made), None),
            saves=tuple(index for index, storage in enumerate(given) if storage in kept),
            saves_result=not kept.isdisjoint(made),
            hidden=hidden,
            strides=result.stride() if is_lone and not result.is_contiguous() else None,
        )

    def _run(self, node: Node, tensors: Mapping[Any, Tensor]) -> tuple[Any, list[Tensor]]:
        """The op's result, and the tensors that autograd saves."""
        args, kwargs = map_aggregate((node.args, node.kwargs), lambda x: tensors.get(x, self._plain(x)))
        target: Any = node.target
        if target is aten.dropout.default and self._setting.accelerator:
            target = _dropout_on_accelerator
        saved: list[Tensor] = []
        with warnings.catch_warnings(action="ignore"), torch.enable_grad(), saved_tensors_hooks(saved.append, _unused):
            return target(*args, **kwargs), saved

    def _tensor(self, node: Node) -> Tensor:
        sizes, dtype, strides = self._setting.shape(node), info(node).dtype, self._strides[node]
        if dtype is None:
            raise TypeError("it reads a value that is no tensor")
        if strides:
            x = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
        else:
            x = torch.empty(sizes, dtype=dtype, device="meta")
        return x.requires_grad_(node in self._setting.differentiable)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, PerRank | sympy.Basic):
            return int(for_first_batch(self._setting.sizes.size(value)))
        return torch.device("meta") if value is Ambient.DEVICE else value


def is_gathered_twice(node: Node) -> bool:
    """A sequence that only linear layers read is kept as a slice, and gathered again in backward."""
    return node.target is TensorGroup.all_gather and all(user.target is aten.linear.default for user in node.users)


def _dropout_on_accelerator(*args: Any) -> Any:
    """There it keeps a mask of bytes."""
    result, _mask = aten.native_dropout(*args)
    return result


def _unused(_: Any) -> Any:
    raise AssertionError("backward never runs")

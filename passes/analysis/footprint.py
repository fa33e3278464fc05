"""What an op allocates, and what autograd keeps of it. Each distinct op runs once, on meta tensors, to find out."""

import operator
import warnings
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node
from torch.fx.node import map_aggregate

from dscc.compiler.ir.dataflow import is_opaque, is_random
from dscc.compiler.ir.graph import Ambient, PerRank, arguments, aten, info, shape
from dscc.passes.analysis.collectives import collective, is_gathered_twice
from dscc.passes.analysis.cost import Costs
from dscc.runtime.ops.attention.masked import attend
from dscc.runtime.ops.attention.sdpa import suits_flash
from dscc.runtime.ops.head import chunk_rows, linear_cross_entropy
from dscc.runtime.ops.outputs import hand_out, hand_out_as
from dscc.runtime.ops.parallel.tensor import TensorGroup

_ATTENTION = (aten.scaled_dot_product_attention.default, attend)


@dataclass(frozen=True)
class Footprint:
    """Operands are numbered as in `all_input_nodes`. Sizes are in bytes, for each batch of the `Costs`."""

    view_of: int | None = None
    """The operand whose memory the result shares."""
    saves: tuple[int, ...] = ()
    saves_result: bool = False
    hidden: Any = 0
    """What else it keeps for backward."""
    scratch: Any = 0
    """What it needs only while it runs."""
    late: Any = 0
    """The gradient of a weight that its backward makes without that weight."""
    strides: tuple[int, ...] | None = None
    """Of the result, unless it is contiguous. They decide whether a later reshape copies."""


class Footprints:
    """Ask for a graph's nodes in order. The first batch of `cost` is the one that is tried."""

    def __init__(self, cost: Costs, learning: Collection[Node], *, accelerator: bool) -> None:
        self._cost, self._learning, self._accelerator = cost, learning, accelerator
        self._known: dict[Hashable, Footprint] = {}
        self._forms: dict[Node, Hashable] = {}
        self._strides: dict[Node, tuple[int, ...] | None] = {}

    def of(self, node: Node) -> Footprint:
        found = Footprint()
        if node.op == "call_function":
            inputs = node.all_input_nodes

            def leaf(x: Any) -> Any:
                return (inputs.index(x), self._forms[x]) if isinstance(x, Node) else x

            args = map_aggregate((node.args, tuple(node.kwargs.items())), leaf)
            key = node.target, args, shape(node)
            found = self._known.get(key) or self._known.setdefault(key, self._find(node))
            if is_gathered_twice(node):
                found = replace(found, saves=(0,))
            elif node.target is aten.linear.default and is_gathered_twice(inputs[0]):
                found = replace(found, saves=tuple(position for position in found.saves if position))
        self._strides[node] = found.strides
        self._forms[node] = shape(node), info(node).dtype, found.strides, node in self._learning
        return found

    def _find(self, node: Node) -> Footprint:
        everything = tuple(range(len(node.all_input_nodes))) if node in self._learning else ()
        if node.target is linear_cross_entropy:
            return self._head(node, everything)
        if found := collective(node):
            return Footprint(0 if found.in_place else None)
        if node.target in (operator.getitem, TensorGroup.embed, hand_out, hand_out_as):
            return Footprint()
        if node.target in _ATTENTION and self._is_fused(node):
            return self._attention(node, everything)
        if is_opaque(node):  # As if it kept its operands, and as much again as it returns.
            return Footprint(None, everything, hidden=sum(map(self._cost.bytes, node.users)) if everything else 0)
        try:
            return self._tried(node)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):  # It needs values, or other ranks.
            return Footprint(None, everything)

    def _tried(self, node: Node) -> Footprint:
        tensors: dict[Any, Tensor] = {x: self._tensor(x) for x in node.all_input_nodes}
        args, kwargs = map_aggregate((node.args, node.kwargs), lambda x: tensors.get(x, self._plain(x)))
        target: Any = node.target
        if target is aten.dropout.default and self._accelerator:  # There it keeps a mask of bytes.
            target = lambda *args: aten.native_dropout(*args)[0]  # noqa: E731
        saved: list[Tensor] = []
        with warnings.catch_warnings(action="ignore"), torch.enable_grad(), saved_tensors_hooks(saved.append, _unused):
            result = target(*args, **kwargs)
        results = [x for x in (result if isinstance(result, list | tuple) else [result]) if isinstance(x, Tensor)]
        given, made = ([x.untyped_storage() for x in group] for group in (tensors.values(), results))
        kept = {x.untyped_storage() for x in saved}
        hidden = sum(storage.nbytes() for storage in kept.difference(given, made))
        size = self._cost.elements(node if info(node).dtype or not tensors else node.all_input_nodes[0])
        bare = isinstance(result, Tensor) and result.shape == self._shape(node) and not result.is_contiguous()
        return Footprint(
            view_of=next((index for index, storage in enumerate(given) if storage in made), None),
            saves=tuple(index for index, storage in enumerate(given) if storage in kept),
            saves_result=not kept.isdisjoint(made),
            hidden=hidden and hidden * size / max(tried(size), 1),
            strides=result.stride() if bare else None,
        )

    def _is_fused(self, node: Node) -> bool:
        """Meta tensors take the path that makes all scores, which a real device takes only in these cases."""
        return not node.kwargs.get("by_hand") and (self._accelerator or not is_random(node))

    def _attention(self, node: Node, everything: tuple[int, ...]) -> Footprint:
        """A fused kernel keeps one number for each query, and lays its result out with the heads last."""
        *sizes, width = self._shape(node)
        found = Footprint(None, everything, bool(everything), 4 * self._cost.elements(node) / width * bool(everything))
        if len(sizes) != 3:
            return found
        if everything and (copies := self._repeated_for(node)):
            saves = tuple(index for index, x in enumerate(node.all_input_nodes) if x not in copies)
            repeated = sum(self._cost.bytes(x) * sizes[1] / self._shape(x)[1] for x in copies)
            found = replace(found, saves=saves, hidden=found.hidden + repeated)
        _, heads, length = sizes
        return replace(found, strides=(length * heads * width, width, heads * width, 1))

    def _repeated_for(self, node: Node) -> tuple[Node, ...]:
        """The keys and values of an attention, if the kernel that it gets needs them repeated for each query head."""
        query, key, value, mask, *_ = arguments(node)
        masked = mask is not None and "causal" not in node.kwargs  # A mask that may be causal mostly is.
        flash = suits_flash(info(query).dtype, self._shape(query)[-1], self._shape(value)[-1], masked=masked)
        grouped = self._shape(key)[1] != self._shape(query)[1]
        return (key, value) if self._accelerator and grouped and not flash else ()

    def _head(self, node: Node, everything: tuple[int, ...]) -> Footprint:
        """It works in chunks of logits. It keeps the input's gradient, and the logits' or, in fp32, the weight's."""
        (hidden, weight, *_), cost = arguments(node), self._cost
        classes, width = self._shape(weight)
        tokens, rows = cost.elements(hidden) / width, chunk_rows(classes, width, accelerator=self._accelerator)
        logits, itemsize = classes * (tokens - (tokens - rows) * (tokens > rows)), cost.bytes(weight) / classes / width
        # In a narrow dtype the logits exist in that one too, as on a CPU does a chunk's term of the weight's gradient.
        scratch = 4 * logits + (itemsize < 4) * (itemsize * logits + cost.bytes(weight) * (not self._accelerator))
        if node.kwargs.get("per_token"):
            return Footprint(None, everything, scratch=scratch)
        few = (tokens <= width) * (weight in self._learning)
        kept = np.where(few, itemsize * classes * tokens + cost.bytes(hidden), 4 * cost.elements(weight))
        kept = cost.bytes(hidden) + kept * (weight in self._learning)
        scratch = np.where(few, (itemsize < 4) * 4 * logits, scratch)
        return Footprint(hidden=kept, scratch=scratch, late=few * cost.bytes(weight))

    def _tensor(self, node: Node) -> Tensor:
        sizes, dtype, strides = self._shape(node), info(node).dtype, self._strides[node]
        if dtype is None:
            raise TypeError("it reads a value that is no tensor")
        x = torch.empty(sizes, dtype=dtype, device="meta")
        x = torch.empty_strided(sizes, strides, dtype=dtype, device="meta") if strides else x
        return x.requires_grad_(node in self._learning)

    def _shape(self, node: Node) -> tuple[int, ...]:
        return tuple(int(tried(self._cost.size(size))) for size in shape(node))

    def _plain(self, value: Any) -> Any:
        if isinstance(value, PerRank | sympy.Basic):
            return int(tried(self._cost.size(value)))
        return torch.device("meta") if value is Ambient.DEVICE else value


def tried(size: Any) -> Any:
    """Its value for the first batch, on which the ops are tried."""
    return size[0] if getattr(size, "ndim", 0) else size


def _unused(_: Any) -> Any:
    raise AssertionError("backward never runs")

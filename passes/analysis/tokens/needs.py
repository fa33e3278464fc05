"""Follows the loss backwards through the ops that stay on rows, to learn which places of each value it reads.

A value's *need* is a mask over its dims up to the last free one, which the host computes. None stands for all places.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.dataflow import Dataflow
from dscc.compiler.ir.graph import Shape, Trace, arguments, aten, info, settle, shape, symbols
from dscc.compiler.ir.ops.queries import has_effect, is_opaque, is_view, mixed_dims
from dscc.compiler.ir.ops.record import Loss
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.analysis.tokens.host import HostGraph
from dscc.runtime.ops.head import linear_cross_entropy


@dataclass(frozen=True)
class Need:
    mask: Node | None
    reader: Node
    """The op that reads all places, if `mask` is None."""


def token_dims(node: Node) -> Shape:
    """Its sizes, up to the last that is free."""
    sizes = shape(node)
    return sizes[: max((dim + 1 for dim, size in enumerate(sizes) if symbols(size)), default=0)]


def scored_by(node: Node, flow: Dataflow) -> tuple[Node, Node] | None:
    """For a loss over classes with a label for each token: the tokens' scores or states, and their labels."""
    if node.target is linear_cross_entropy:
        x, target = arguments_named(node, "hidden", "target")
    elif op_info(node).loss is Loss.CLASSES and len(shape(first_operand(node))) == 2:
        x, target = arguments_named(node, "self", "target")
    else:
        return None
    has_labels = flow.is_fixed(target) and info(target).dtype is torch.int64
    return (x, target) if has_labels and shape(target) == shape(x)[:-1] == token_dims(x) else None


class Needs:
    def __init__(self, trace: Trace, flow: Dataflow, host: HostGraph, listed: Collection[Node]) -> None:
        """What `listed` ops read does not count: the reaches of the mixers stand for that."""
        self._flow, self._host = flow, host
        self.by_user = defaultdict[Node, dict[Node, Need]](dict)
        """For each value, what each of its users needs of it."""
        for node in reversed(trace.graph.nodes):
            is_end = node.op == "output" or has_effect(node)
            if node in listed or not (is_end or node in self.by_user):
                continue
            need = Need(None, node) if is_end else self._union(node)
            for x in node.all_input_nodes:
                if flow.is_activation(x):
                    self.by_user[x][node] = self._of_operand(node, need, x)

    def _union(self, node: Node) -> Need:
        needs = list(self.by_user[node].values())
        masks = [need.mask for need in needs if need.mask]
        if len(masks) < len(needs):
            return next(need for need in needs if need.mask is None)
        return Need(self._host.joined(aten.__or__.Tensor, masks), node)

    def _of_operand(self, user: Node, need: Need, x: Node) -> Need:
        sizes = token_dims(x)
        # Past the last sum over the places, the op that took it is the one to name.
        everything = Need(None, need.reader if need.mask is None and token_dims(user) else user)
        if not sizes or len(sizes) > 2 or not all(map(symbols, sizes)) or len(set(sizes)) < len(sizes):
            return everything
        mask = self._moved_back(user, need.mask, x) if _moves_tokens(user, x) else self._read(user, need.mask, x)
        return Need(mask, user) if mask else everything

    def _read(self, user: Node, mask: Node | None, x: Node) -> Node | None:
        """For an op that leaves the tokens where they are."""
        host = self._host
        if (scored := scored_by(user, self._flow)) and scored[0] is x:
            condition = host.mask(aten.ne.Scalar, host.copy(scored[1]), argument(user, "ignore_index"))
        elif _keeps_tokens(user, x):
            condition = self._kept_where(user, x)
        else:
            return None
        masks = [item for item in (condition, mask) if item]
        return host.joined(aten.__and__.Tensor, masks) if masks else None

    def _kept_where(self, user: Node, x: Node) -> Node | None:
        """The places of `x` that a mask of the batch's lets through."""
        kind = getattr(user.target, "overloadpacket", None)
        masks = [item for item in user.all_input_nodes if self._flow.is_fixed(item) and item in self._flow.from_batch]
        if kind not in (aten.mul, aten.masked_fill, aten.where) or not masks or user.args.count(x) > 1:
            return None
        mask, sizes = masks[0], token_dims(x)
        if shape(mask) != (*sizes, *[1] * (len(shape(user)) - len(sizes))):
            return None
        if kind is not aten.mul and mask is not argument(user, "mask" if kind is aten.masked_fill else "condition"):
            return None
        is_kept_if = kind is aten.mul or (kind is aten.where and user.args[1] is x)
        return self._host.reshaped(self._host.truth(mask, is_kept_if), sizes)

    def _moved_back(self, user: Node, mask: Node | None, x: Node) -> Node | None:
        host, sizes = self._host, token_dims(x)
        if user.target is aten.index.Tensor:
            indices = argument(user, "indices")
            spans = [len(shape(index)) if index and info(index).dtype is torch.bool else 1 for index in indices]
            if None in indices or sum(spans) != len(sizes) or not all(map(self._flow.is_fixed, indices)):
                return None
            read = mask if mask and len(shape(mask)) == len(shape(user)) - len(shape(x)) + len(sizes) else None
            places = [*map(host.copy, indices)]
            return host.mask(
                aten.index_put.default, host.filled(sizes, False), places, read or host.filled((), True), True
            )
        if user.target is aten.select.int:
            _, dim, index = arguments(user)
            read = mask or host.filled(token_dims(user), True)
            return host.mask(aten.select_scatter.default, host.filled(sizes, False), read, dim, index)
        if mask is None:
            return None
        if user.target is aten.slice.Tensor:
            fits = len(shape(mask)) == len(sizes)
            return (
                host.mask(aten.slice_scatter.default, host.filled(sizes, False), mask, *user.args[1:]) if fits else None
            )
        if user.target is aten.transpose.int and arguments_named(user, "dim0", "dim1") == (0, 1) and len(sizes) == 2:
            return host.mask(aten.transpose.int, mask, 0, 1, shape=sizes)
        is_regrouped = user.target in (aten.reshape.default, aten.unsqueeze.default)
        has_same_tokens = settle(math.prod(shape(mask))) == settle(math.prod(sizes))
        return host.reshaped(mask, sizes) if is_regrouped and has_same_tokens else None


def _moves_tokens(user: Node, x: Node) -> bool:
    if user.target in (aten.slice.Tensor, aten.select.int):
        return bool(argument(user, "dim") < len(token_dims(x)))
    is_index = user.target is aten.index.Tensor and first_operand(user) is x
    return is_index or (is_view(user) and user.target is not aten.expand.default)


def _keeps_tokens(user: Node, x: Node) -> bool:
    sizes = token_dims(x)
    if token_dims(user) != sizes or info(user).dtype is None or is_opaque(user) or has_effect(user):
        return False
    mixed = mixed_dims(user, x)
    return mixed is not None and all(dim >= len(sizes) for dim in mixed)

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
from dscc.passes.cleanup.simplify import swaps
from dscc.runtime.ops.head import linear_cross_entropy
from dscc.runtime.ops.logits import reduce_logits

_PICKS = (aten.index.Tensor, aten.gather.default)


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
    def __init__(
        self, trace: Trace, flow: Dataflow, host: HostGraph, listed: Collection[Node], losses: Collection[Node]
    ) -> None:
        """It goes back no further than to `listed` ops and `losses`. Before those, the mixers' reaches tell."""
        self._flow, self._host = flow, host
        self.by_user = defaultdict[Node, dict[Node, Need]](dict)
        """For each value, what each of its users needs of it."""
        for node in reversed(trace.graph.nodes):
            is_end = node.op == "output" or has_effect(node)
            needs = [need for user, need in self.by_user.get(node, {}).items() if user not in losses]
            if node in listed or not (is_end or needs):
                continue
            need = Need(None, node) if is_end else self._union(node, needs)
            for x in node.all_input_nodes:
                if flow.is_activation(x):
                    self.by_user[x][node] = need if x.target is reduce_logits else self._of_operand(node, need, x)

    def _union(self, node: Node, needs: list[Need]) -> Need:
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
        host, condition = self._host, None
        if (scored := scored_by(user, self._flow)) and scored[0] is x:
            condition = host.mask(aten.ne.Scalar, host.copy(scored[1]), argument(user, "ignore_index"))
        elif _keeps_tokens(user, x):
            condition = self._kept_where(user, x)
        else:
            return None
        masks = [item for item in (condition, mask) if item]
        return host.joined(aten.__and__.Tensor, masks) if masks else None

    def _kept_where(self, user: Node, x: Node) -> Node | None:
        found = masking(self._host, user, x)
        return found and self._host.reshaped(self._host.truth(*found), token_dims(x))

    def _picked(self, user: Node, mask: Node | None, x: Node) -> Node | None:
        """For an op that takes places by their indices."""
        host, sizes = self._host, token_dims(x)
        if not all(map(host.can_copy, user.all_input_nodes[1:])):
            return None
        if user.target is aten.gather.default:
            _, dim, index, *_ = arguments(user)
            if (dim, len(sizes), token_dims(index)) != (1, 2, sizes[:1]):
                return None
            by_row = host.reshaped(host.copy(index), (sizes[0], math.prod(shape(index)[1:])))
            return host.mask(aten.scatter.value, host.filled(sizes, False), 1, by_row, True)
        indices = argument(user, "indices")
        spans = [len(shape(index)) if index and info(index).dtype is torch.bool else 1 for index in indices]
        if None in indices or sum(spans) != len(sizes):
            return None
        fits = mask is not None and len(shape(mask)) == len(shape(user)) - len(shape(x)) + len(sizes)
        read = mask if fits else host.filled((), True)
        return host.mask(aten.index_put.default, host.filled(sizes, False), [*map(host.copy, indices)], read, True)

    def _moved_back(self, user: Node, mask: Node | None, x: Node) -> Node | None:
        host, sizes = self._host, token_dims(x)
        if user.target in _PICKS:
            return self._picked(user, mask, x)
        if user.target is aten.select.int:
            _, dim, index = arguments(user)
            read = mask or host.filled(token_dims(user), True)
            return host.mask(aten.select_scatter.default, host.filled(sizes, False), read, dim, index)
        if user.target is aten.slice.Tensor:
            is_fixed = len(token_dims(user)) < len(sizes)
            drops_many = any(symbols(settle(old - new)) for old, new in zip(shape(x), shape(user), strict=True))
            if is_fixed or (mask is None and drops_many):
                mask = host.filled(shape(user)[: len(sizes)], True)
            return mask and host.mask(aten.slice_scatter.default, host.filled(sizes, False), mask, *user.args[1:])
        if mask is None:
            return None
        if swaps(user, 0, 1) and len(sizes) == 2:
            return host.mask(aten.transpose.int, mask, 0, 1, shape=sizes)
        is_regrouped = user.target in (aten.reshape.default, aten.unsqueeze.default)
        has_same_tokens = settle(math.prod(shape(mask))) == settle(math.prod(sizes))
        return host.reshaped(mask, sizes) if is_regrouped and has_same_tokens else None


def masking(host: HostGraph, user: Node, x: Node) -> tuple[Node, bool] | None:
    """For an op that erases places of `x`: a value of the batch's, and what it is as a boolean where they are kept."""
    kind, sizes = getattr(user.target, "overloadpacket", None), token_dims(x)
    if kind in (aten.__and__, aten.bitwise_and, aten.logical_and):  # As a product, it is zero where either side is.
        kind = aten.mul
    if kind not in (aten.mul, aten.masked_fill, aten.where) or not sizes or user.args.count(x) > 1:
        return None
    if kind is aten.mul:
        mask, is_kept_if = next((item for item in user.all_input_nodes if item is not x), None), True
    elif kind is aten.where:
        mask, is_kept_if = first_operand(user), user.args[1] is x
    else:
        mask, is_kept_if = argument(user, "mask"), False
    wanted = (*sizes, *[1] * (len(shape(user)) - len(sizes)))
    while mask and tuple(shape(mask)) != wanted:
        mask = _before_scaling(mask) if kind is aten.mul else _before_expansion(mask)
    while mask and not host.is_mask(mask):
        source = first_operand(mask) if mask.target is aten.reshape.default else _before_scaling(mask)
        has_same_places = source is not None and settle(math.prod(shape(source))) == settle(math.prod(sizes))
        mask = source if kind is aten.mul and has_same_places else None
    return (mask, is_kept_if) if mask else None


def _before_expansion(node: Node) -> Node | None:
    return first_operand(node) if node.target is aten.expand.default else None


def _before_scaling(node: Node) -> Node | None:
    """A value of the same tokens that is zero only where `node` is."""
    is_scaled = node.target in (aten.div.Tensor, aten.mul.Tensor) and isinstance(node.args[0], Node)
    return first_operand(node) if is_scaled or node.target is aten.to.dtype else _before_expansion(node)


def _moves_tokens(user: Node, x: Node) -> bool:
    if user.target in (aten.slice.Tensor, aten.select.int):
        return bool(argument(user, "dim") < len(token_dims(x)))
    along_tokens = user.target is not aten.gather.default or argument(user, "dim") % len(shape(x)) < len(token_dims(x))
    is_index = user.target in _PICKS and first_operand(user) is x and along_tokens
    return is_index or (is_view(user) and user.target is not aten.expand.default)


def _keeps_tokens(user: Node, x: Node) -> bool:
    if user.target is reduce_logits:
        return True
    sizes = token_dims(x)
    if token_dims(user) != sizes or info(user).dtype is None or is_opaque(user) or has_effect(user):
        return False
    mixed = mixed_dims(user, x)
    return mixed is not None and all(dim >= len(sizes) for dim in mixed)

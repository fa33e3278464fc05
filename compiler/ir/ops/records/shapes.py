"""Ops that make a tensor of a shape, or move elements to fixed places."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.graph import Shape, aten, shape, symbols
from dscc.compiler.ir.ops.labels import (
    UNSHARDED,
    Labels,
    along,
    along_dim,
    along_last,
    einsum,
    last,
    mixes_dim,
    mixing,
    rearranged,
)
from dscc.compiler.ir.ops.record import OpInfo
from dscc.compiler.ir.ops.spelling import Form, Function, Method


def _reshape_is_token_wise(node: Node) -> bool:
    return _tokens_lead(shape(node)) and _tokens_lead(shape(first_operand(node)))


def _tokens_lead(sizes: Shape) -> bool:
    free = [bool(symbols(size)) for size in sizes if size != 1]
    return free == sorted(free, reverse=True)


def _transposed(node: Node, dims: list[int]) -> Sequence[Hashable]:
    first, second = arguments_named(node, "dim0", "dim1")
    swaps = {first: second, second: first}
    return [swaps.get(dim, dim) for dim in dims]


def _unsqueezed(node: Node, dims: list[int]) -> Sequence[Hashable]:
    new = argument(node, "dim")
    return [*dims[:new], UNSHARDED, *dims[new:]]


def _fake_slice(x: Tensor, dim: int, start: Any, stop: Any, step: int) -> Tensor:
    """torch would wrap each size in `min` and `max`, which no pass could see through."""
    sizes, strides = list(x.shape), list(x.stride())
    sizes[dim] = (stop - start + step - 1) // step
    strides[dim] *= step
    return x.as_strided(sizes, strides, 0)


def _select_scatter_labels(node: Node) -> Labels:
    written = argument(node, "dim")
    base = tuple(UNSHARDED if dim == written else dim for dim in range(len(shape(node))))
    part = tuple(label for label in base if label != UNSHARDED)
    return Labels((base, part), base)


def _padded_dims(node: Node, x: Node) -> list[int]:
    """The widths come in pairs, from the last dim backwards."""
    widths = argument(node, "pad")
    return [len(shape(x)) - 1 - index // 2 for index, width in enumerate(widths) if width != 0]


def _repeated_dims(node: Node) -> list[int]:
    return [dim for dim, count in enumerate(argument(node, "repeats")) if count != 1]


def _rolled_dims(node: Node) -> Sequence[int]:
    return argument(node, "dims") or range(len(shape(node)))


RECORDS = [
    OpInfo(aten.full.default, shape_parameter="size", spelling=Function("torch.full")),
    OpInfo(aten.arange, spelling=Function("torch.arange")),
    OpInfo(aten.alias.default, spelling=Form.OPERAND, result_name="x"),
    OpInfo(
        aten.reshape.default,
        view=True,
        token_wise=_reshape_is_token_wise,
        shape_parameter="shape",
        spelling=Form.SPREAD,
        named_after="self",
    ),
    OpInfo(
        aten.expand.default,
        view=True,
        labels=mixing,
        token_wise=lambda node: True,
        shape_parameter="size",
        spelling=Form.SPREAD,
    ),
    OpInfo(aten.transpose.int, view=True, labels=rearranged(_transposed), spelling=Method(), named_after="self"),
    OpInfo(
        aten.permute.default,
        view=True,
        labels=rearranged(lambda node, dims: argument(node, "dims")),
        spelling=Form.SPREAD,
    ),
    OpInfo(aten.unsqueeze.default, view=True, labels=rearranged(_unsqueezed), spelling=Method(), named_after="self"),
    OpInfo(
        aten.slice.Tensor,
        view=True,
        cuts_or_joins=True,
        mixes=mixes_dim,
        lookups=lambda node: [(argument(node, "dim"), None)],
        shape_function=_fake_slice,
        spelling=Form.SLICE,
        result_name="part",
    ),
    OpInfo(aten.select.int, view=True, cuts_or_joins=True, mixes=mixes_dim, spelling=Method()),
    OpInfo(
        aten.cat.default, cuts_or_joins=True, mixes=mixes_dim, saves_activations=False, spelling=Function("torch.cat")
    ),
    OpInfo(
        aten.split_with_sizes.default,
        spelling=Method("split"),
        unpacks=lambda node: len(node.users) == len(argument(node, "split_sizes")),
    ),
    OpInfo(aten.slice_scatter.default, labels=along_dim, spelling=Method()),
    OpInfo(aten.select_scatter.default, labels=_select_scatter_labels, spelling=Method()),
    OpInfo(
        aten.pad.default,
        labels=along(lambda node: last(len(argument(node, "pad")) // 2)),
        mixes=_padded_dims,
        spelling=Function("F.pad"),
    ),
    OpInfo(aten.repeat.default, labels=along(_repeated_dims), spelling=Method()),
    OpInfo(aten.flip.default, labels=along(lambda node: argument(node, "dims")), spelling=Method()),
    OpInfo(aten.roll.default, labels=along(_rolled_dims)),
    OpInfo((aten.tril, aten.triu), labels=along_last(2), spelling=Method()),
    OpInfo(aten.view_as_real.default, labels=einsum("... -> ..._")),
    OpInfo(aten.view_as_complex.default, labels=einsum("..._ -> ...")),
]

"""Matmuls, convolutions and embeddings."""

import math
from typing import Any

from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.graph import Shape, arguments, aten, is_stored, shape
from dscc.compiler.ir.ops.costs import Sizes
from dscc.compiler.ir.ops.labels import Labels, einsum
from dscc.compiler.ir.ops.record import OpInfo, Projection
from dscc.compiler.ir.ops.spelling import Function, Operator, Rearranged
from dscc.runtime.ops.accumulation import embedding
from dscc.runtime.ops.parallel.linears import linear, linears
from dscc.runtime.ops.portable import grouped_linear


def _matmul_flops(node: Node, sizes: Sizes) -> Any:
    summed = shape(first_operand(node))[-1]
    return 2 * sizes.elements(node) * sizes.size(summed)


def _convolution_flops(node: Node, sizes: Sizes) -> Any:
    _, *window = shape(argument(node, "weight"))
    return 2 * sizes.elements(node) * math.prod(map(sizes.size, window))


def _projection(x: Node, weight: Node, bias: Node | None, channel: int, matrix: Shape) -> Projection | None:
    """`matrix` is the weight's outputs and inputs. A weight whose size is not fixed makes no projection."""
    match matrix:
        case int(outputs), int(inputs) if all(isinstance(size, int) for size in shape(weight)):
            return Projection(x, weight, bias, channel, outputs, inputs)
    return None


def _linear_projection(node: Node) -> Projection | None:
    x, weight, bias = arguments(node)
    return _projection(x, weight, bias, len(shape(x)) - 1, shape(weight)[-2:])


def _grouped_projection(node: Node) -> Projection | None:
    x, weight = arguments_named(node, "x", "weight")
    return _projection(x, weight, None, len(shape(x)) - 1, shape(weight)[-2:])


def _matmul_projection(node: Node) -> Projection | None:
    """By a stack of stored matrices. Capture has made a `linear` of a matmul by a single one."""
    x, weight = arguments(node)
    is_stack = len(shape(x)) == len(shape(weight)) == len(shape(node)) > 2
    if not is_stack or not is_stored(weight):
        return None
    *_, inputs, outputs = shape(weight)
    return _projection(x, weight, None, len(shape(node)) - 1, (outputs, inputs))


def _convolution_projection(node: Node) -> Projection | None:
    x, weight, bias, groups = arguments_named(node, "input", "weight", "bias", "groups")
    if groups != 1:
        return None
    channel = len(shape(x)) - len(shape(weight)) + 1
    return _projection(x, weight, bias, channel, shape(weight)[:2])


def _convolution_labels(node: Node) -> Labels | None:
    """Dense, or with one filter for each channel."""
    x, weight, groups = arguments_named(node, "input", "weight", "groups")
    space = "_" * (len(shape(weight)) - 2)
    rows = "b" * (len(shape(x)) - len(shape(weight)) + 1)
    if groups == 1:
        return einsum(f"{rows}i{space}, oi{space}, o -> {rows}o{space}")(node)
    if shape(weight)[:2] == (groups, 1):
        return einsum(f"{rows}c{space}, c_{space}, c -> {rows}c{space}")(node)
    return None


def _einsum_labels(node: Node) -> Labels | None:
    """Its own equation, if that names the result and takes no diagonal."""
    equation = argument(node, "equation")
    inputs, arrow, _ = equation.replace(".", "").partition("->")
    takes_diagonal = any(len(set(term)) < len(term) for term in inputs.split(","))
    return einsum(equation)(node) if arrow and not takes_diagonal else None


RECORDS = [
    OpInfo(
        aten.linear.default,
        labels=einsum("...i, oi, o -> ...o"),
        projection=_linear_projection,
        flops=_matmul_flops,
        spelling=Function("F.linear"),
        result_name="projected",
        named_after_module=True,
        own_statement=True,
    ),
    OpInfo(
        grouped_linear,
        labels=einsum("_i, _oi, _ -> _o"),
        token_wise=lambda node: True,
        projection=_grouped_projection,
        flops=_matmul_flops,
    ),
    OpInfo(
        aten.matmul.default,
        labels=einsum("...mk, ...kn -> ...mn"),
        projection=_matmul_projection,
        flops=_matmul_flops,
        spelling=Operator("@"),
    ),
    OpInfo(aten.einsum.default, labels=_einsum_labels, spelling=Function("torch.einsum")),
    OpInfo(
        (aten.conv1d, aten.conv2d, aten.conv3d),
        labels=_convolution_labels,
        projection=_convolution_projection,
        convolution=True,
        flops=_convolution_flops,
    ),
    OpInfo(aten.convolution, flops=_convolution_flops),
    OpInfo(
        aten.embedding.default,
        labels=einsum("_h, ... -> ...h"),
        lookups=lambda node: [(0, argument(node, "indices"))],
        vocabulary=True,
        spelling=Rearranged("F.embedding", takes=("indices", "weight")),
        result_name="embedded",
        named_after_module=True,
    ),
    # Fusion makes these in a stage that is sharded and costed already, so only the emitter meets them.
    OpInfo(linear, result_name="projected", named_after_module=True, own_statement=True),
    OpInfo(linears, unpacks=lambda node: True),
    OpInfo(embedding, result_name="embedded", named_after_module=True),
]

"""The ops that multiply channels by a weight matrix, seen alike."""

from dataclasses import dataclass

from torch.fx import Node

from dscc.compiler.ir.canonical import is_stored
from dscc.compiler.ir.graph import arguments, aten, shape
from dscc.runtime.ops.portable import grouped_linear

CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)


@dataclass(frozen=True)
class Projection:
    x: Node
    weight: Node
    bias: Node | None
    channel: int
    """The dim of the channels, in `x` and in the result."""
    outputs: int
    inputs: int


def projection(node: Node) -> Projection | None:
    if node.target in (aten.linear.default, grouped_linear):
        x, weight, third = arguments(node)
        bias, channel, sizes = None if node.target is grouped_linear else third, len(shape(x)) - 1, shape(weight)[-2:]
    elif getattr(node.target, "overloadpacket", None) in CONVOLUTIONS and node.args[-1] == 1:
        x, weight, bias, *_ = arguments(node)
        channel, sizes = len(shape(x)) - len(shape(weight)) + 1, shape(weight)[:2]
    elif node.target is aten.matmul.default and len(shape(arguments(node)[1])) == len(shape(node)) > 2:
        x, weight = arguments(node)
        bias, channel, sizes = None, len(shape(node)) - 1, shape(weight)[:-3:-1]
        if not is_stored(weight) or len(shape(x)) != len(shape(node)):
            return None
    else:
        return None
    static = len(sizes) == 2 and all(isinstance(size, int) for size in shape(weight))
    return Projection(x, weight, bias, channel, *sizes) if static else None

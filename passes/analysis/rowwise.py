"""Whether an op treats each token by itself, so that it does not matter which tokens it is given together."""

from torch.fx import Node

from dscc.compiler.ir.graph import Shape, arguments, aten, operands, shape, symbols
from dscc.compiler.ir.ops.labels import WHOLE, labels
from dscc.runtime.ops.portable import grouped_linear


def is_rowwise(node: Node) -> bool:
    """Any dim of a free size counts tokens. In doubt, no."""
    if node.target is aten.reshape.default:
        return _tokens_lead(shape(node)) and _tokens_lead(shape(arguments(node)[0]))
    if node.target in (aten.full.default, aten.expand.default):
        return not any(symbols(arg) for arg in node.args if not isinstance(arg, list))
    if symbols((node.args, node.kwargs)):
        return False
    if node.target is grouped_linear or not any(symbols(shape(x)) for x in node.all_input_nodes):
        return True
    if node.target in (aten.slice.Tensor, aten.select.int, aten.cat.default):
        return not any(symbols(shape(x)[arguments(node)[1]]) for x in node.all_input_nodes)
    if node.target is aten.index.Tensor and not symbols(shape(arguments(node)[0])):
        return True
    if (known := labels(node)) is None:
        return False
    dims = (
        dim for x, term in zip(operands(node), known.inputs, strict=True) for dim in zip(shape(x), term, strict=True)
    )
    return all(label != WHOLE and label in known.output for size, label in dims if symbols(size))


def _tokens_lead(sizes: Shape) -> bool:
    free = [bool(symbols(size)) for size in sizes if size != 1]
    return free == sorted(free, reverse=True)

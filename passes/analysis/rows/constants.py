"""An element that is picked from one row may be none of that row's, as the zero in front of a padded sum is."""

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument
from dscc.compiler.ir.dataflow import Dataflow, ancestors
from dscc.compiler.ir.graph import Trace, aten, info
from dscc.compiler.ir.ops.queries import is_view
from dscc.passes.analysis.places.sample import Sample, Unknown

_AFFINE = (aten.pad.default, aten.cat.default, aten.cumsum.default, aten.add.Tensor, aten.sub.Tensor)


def is_constant(trace: Trace, flow: Dataflow, node: Node) -> bool:
    """An affine function of the batch is, if it is the same at zero and at a random point."""
    if node.target is not aten.select.int or not flow.is_fixed(node):
        return False
    path = [x for x in ancestors([node]) if x in flow.from_batch]
    inputs, sizes = [x for x in path if x.op == "placeholder"], Sample(trace, {}, flow=flow)
    if not all(info(x).dtype is torch.int64 and (x in inputs or _is_affine(x, flow)) for x in path):
        return False
    generator = torch.Generator().manual_seed(0)
    batches = (
        {str(x.target): torch.randint(high, sizes.shape(x), generator=generator) for x in inputs} for high in (1, 2**40)
    )
    try:
        return torch.equal(*(Sample(trace, batch, flow=flow).value(node) for batch in batches))
    except Unknown:
        return False


def _is_affine(node: Node, flow: Dataflow) -> bool:
    if node.target is aten.where.self:
        return argument(node, "condition") not in flow.from_batch
    if node.target is aten.index_select.default:
        return argument(node, "index") not in flow.from_batch
    return is_view(node) or node.target in _AFFINE

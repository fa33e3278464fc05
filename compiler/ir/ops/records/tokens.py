"""Ops that list a micro-batch's live tokens, and that move values to and from those lists."""

from torch.fx import Node

from dscc.compiler.ir.arguments import argument
from dscc.compiler.ir.ops.costs import keeps_nothing
from dscc.compiler.ir.ops.labels import along, along_dim
from dscc.compiler.ir.ops.record import OpInfo
from dscc.runtime.ops.tokens.attention import segments_of
from dscc.runtime.ops.tokens.live import list_tokens, weigh_rows
from dscc.runtime.ops.tokens.moves import to_labelled, to_rows, to_tokens
from dscc.runtime.ops.tokens.reach import reach


def _token_dims(node: Node) -> list[int]:
    return [dim for dim in argument(node, "dims") if dim is not None]


RECORDS = [
    # On the host
    OpInfo(reach, result_name="mixer"),
    OpInfo((list_tokens, weigh_rows), result_name="listed"),
    # In a stage
    OpInfo((to_tokens, to_rows), labels=along(_token_dims), reads_batch=True, footprint=keeps_nothing, named_after="x"),
    OpInfo(to_labelled, labels=along_dim, reads_batch=True, footprint=keeps_nothing, named_after="x"),
    OpInfo(segments_of, reads_batch=True, footprint=keeps_nothing, result_name="mask"),
]

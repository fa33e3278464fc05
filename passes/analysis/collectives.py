"""The ops of a graph that talk to other ranks: what each sends, and why it is there."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from dscc.compiler.ir.graph import aten
from dscc.runtime.ops.experts.parallel import Route
from dscc.runtime.ops.head import linear_cross_entropy
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.rank.block import Block

REDUCE, GATHER, SCATTER, EXCHANGE, SEND = "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "send"


@dataclass(frozen=True)
class Collective:
    axis: str
    forward: str | None
    backward: str | None
    why: str
    in_place: bool = False
    """Whether its result is its operand's memory."""


_HEAD = Collective("tp", GATHER, None, "the vocabulary is split, so the ranks share two numbers a token for the loss")
_TABLE: dict[Any, Collective] = {
    TensorGroup.sum: Collective("tp", REDUCE, None, "each rank has one term of a sum over a split dim", True),
    TensorGroup.sum_grad: Collective(
        "tp", None, REDUCE, "a whole value enters split ops, so each rank has one term of its gradient", True
    ),
    TensorGroup.sum_shared_grad: Collective("tp", None, REDUCE, "several ranks hold parts of this weight", True),
    TensorGroup.agree: Collective("tp", REDUCE, None, "the ranks may round differently, and must decide alike"),
    TensorGroup.gather: Collective("tp", GATHER, None, "the next op needs all of a split dim"),
    TensorGroup.assemble: Collective("tp", REDUCE, None, "a split weight is needed whole"),
    TensorGroup.reduce_scatter: Collective(
        "tp", SCATTER, GATHER, "the ranks' terms are summed, each for its own tokens"
    ),
    TensorGroup.all_gather: Collective("tp", GATHER, SCATTER, "split ops need all tokens of the sequence"),
    TensorGroup.split: Collective("tp", None, GATHER, "a whole value meets ops on a slice of the sequence"),
    TensorGroup.join: Collective("tp", GATHER, None, "the next op needs all tokens of the sequence"),
    Block.route: Collective("ep", EXCHANGE, None, "the ranks tell each other how many tokens each expert gets"),
    Route.send: Collective("ep", EXCHANGE, EXCHANGE, "tokens go to the ranks that hold their experts"),
    Route.fetch: Collective("ep", EXCHANGE, EXCHANGE, "the experts' results return to their tokens"),
}


def collective(node: Node) -> Collective | None:
    if node.target is linear_cross_entropy and "group" in node.kwargs:
        return _HEAD
    return _TABLE.get(node.target)


def is_gathered_twice(node: Node) -> bool:
    """A sequence that only linear layers read is kept as a slice, and gathered again in backward."""
    return node.target is TensorGroup.all_gather and all(user.target is aten.linear.default for user in node.users)


def sent_share(kind: str, ranks: int) -> float:
    """What each rank of a ring sends, as a multiple of the whole tensor."""
    return 1.0 if kind == SEND else (2 if kind == REDUCE else 1) * (ranks - 1) / ranks

"""The methods of the tensor-parallel group."""

from dscc.compiler.ir.ops.costs import GATHER, REDUCE, SCATTER, Collective, keeps_nothing
from dscc.compiler.ir.ops.record import OpInfo
from dscc.runtime.ops.parallel.tensor import TensorGroup

RECORDS = [
    # At the edges of a region
    OpInfo(
        TensorGroup.sum,
        collective=Collective("tp", REDUCE, None, "each rank has one term of a sum over a split dim", in_place=True),
        result_name="total",
    ),
    OpInfo(
        TensorGroup.sum_grad,
        collective=Collective(
            "tp",
            None,
            REDUCE,
            "a replicated value enters split ops, so each rank has one term of its gradient",
            in_place=True,
        ),
    ),
    OpInfo(
        TensorGroup.sum_shared_grad,
        collective=Collective("tp", None, REDUCE, "several ranks hold parts of this weight", in_place=True),
    ),
    OpInfo(TensorGroup.gather, collective=Collective("tp", GATHER, None, "the next op needs all of a split dim")),
    OpInfo(TensorGroup.assemble, collective=Collective("tp", REDUCE, None, "all of a split weight is needed")),
    OpInfo(
        TensorGroup.agree,
        collective=Collective("tp", REDUCE, None, "the ranks may round differently, and must decide alike"),
        named_after="whole",
    ),
    # At the edges of a slice of the sequence
    OpInfo(
        TensorGroup.reduce_scatter,
        collective=Collective("tp", SCATTER, GATHER, "the ranks' terms are summed, each for its own tokens"),
        result_name="part",
    ),
    OpInfo(
        TensorGroup.all_gather,
        collective=Collective("tp", GATHER, SCATTER, "split ops need all tokens of the sequence"),
        result_name="whole",
    ),
    OpInfo(
        TensorGroup.split,
        collective=Collective("tp", None, GATHER, "a replicated value meets ops on a slice of the sequence"),
        result_name="part",
    ),
    OpInfo(
        TensorGroup.join,
        collective=Collective("tp", GATHER, None, "the next op needs all tokens of the sequence"),
        result_name="whole",
    ),
    # Within a rank
    OpInfo((TensorGroup.take, TensorGroup.take_each)),
    OpInfo(TensorGroup.embed, footprint=keeps_nothing),
    # Fusion makes these of the ones above, in a stage that is costed already.
    OpInfo((TensorGroup.project, TensorGroup.sum_grads), unpacks=lambda node: True),
]

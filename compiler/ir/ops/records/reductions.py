"""Ops that reduce, scan, sort or normalise along some dims."""

from collections.abc import Iterable

from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named
from dscc.compiler.ir.graph import aten, shape
from dscc.compiler.ir.ops.labels import Labels, along_dim, along_last, einsum, last, mixes_dim, mixing, reduction
from dscc.compiler.ir.ops.record import OpInfo
from dscc.compiler.ir.ops.spelling import Function, Method, Rearranged
from dscc.runtime.ops.norms_rotary import rms_norm
from dscc.runtime.ops.portable import largest


def _norm_labels(node: Node) -> Labels:
    return mixing(node, last(len(argument(node, "normalized_shape"))))


def _running_statistics(node: Node) -> list[Node]:
    return [x for x in arguments_named(node, "running_mean", "running_var") if x is not None]


def _batch_norm_labels(node: Node) -> Labels | None:
    """A running statistic is sharded with its channels, so nothing else may read it."""
    if any(len(x.users) > 1 or x.op != "get_attr" for x in _running_statistics(node)):
        return None
    term = "_c" + "_" * (len(shape(node)) - 2)
    return einsum(f"{term}, c, c, c, c -> {term}")(node)


def _batch_norm_mixes(node: Node, x: Node) -> Iterable[int]:
    return range(len(shape(x))) if argument(node, "training") else (1,)


RECORDS = [
    # Reductions
    OpInfo(aten.sum, labels=reduction, spelling=Method(keywords_from="keepdim"), result_name="total"),
    OpInfo((aten.mean, aten.amax), labels=reduction, spelling=Method(keywords_from="keepdim")),
    OpInfo((aten.amin, aten.logsumexp, aten.var, aten.std, largest), labels=reduction),
    OpInfo((aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim), labels=reduction),
    OpInfo((aten.any, aten.all, aten.prod, aten.var_mean, aten.count_nonzero), mixes=mixes_dim),
    OpInfo(aten.histc, stepwise=True),
    # Order
    OpInfo((aten.topk, aten.sort, aten.argsort), mixes=mixes_dim, chooses=True),
    OpInfo((aten.max, aten.min, aten.argmax, aten.argmin), mixes=mixes_dim, chooses=True),
    OpInfo((aten.median, aten.kthvalue), mixes=mixes_dim),
    # Scans, and others that keep the dim
    OpInfo((aten.softmax, aten.log_softmax, aten.cumsum), labels=along_dim, spelling=Method()),
    OpInfo((aten.cumprod, aten.glu), labels=along_dim),
    OpInfo((aten.cummax, aten.cummin, aten.logcumsumexp), mixes=mixes_dim),
    OpInfo(aten.diff, mixes=mixes_dim, spelling=Function("torch.diff", keywords_from="n")),
    # Pooling
    OpInfo((aten.max_pool1d, aten.avg_pool1d, aten.adaptive_avg_pool1d), labels=along_last(1)),
    OpInfo((aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d), labels=along_last(2)),
    # Norms
    OpInfo(
        aten.layer_norm.default,
        labels=_norm_labels,
        spelling=Rearranged(
            "F.layer_norm", takes=("input", "normalized_shape", "weight", "bias", "eps"), ignores=("cudnn_enable",)
        ),
    ),
    OpInfo(aten.rms_norm.default, labels=_norm_labels, spelling=Function("F.rms_norm"), result_name="normed"),
    OpInfo(rms_norm, labels=along_last(1), recomputable=True, result_name="normed"),
    OpInfo(
        aten.batch_norm.default,
        labels=_batch_norm_labels,
        mixes=_batch_norm_mixes,
        writes=lambda node: _running_statistics(node) if argument(node, "training") else [],
    ),
    OpInfo(
        aten.instance_norm.default,
        writes=lambda node: _running_statistics(node) if argument(node, "use_input_stats") else [],
    ),
]

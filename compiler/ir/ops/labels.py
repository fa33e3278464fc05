"""How the dims of an op's operands and result correspond, written as for `einsum`.

A label that an operand shares with the result can be dealt to ranks; `_` marks a dim that must stay whole.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Graph, Node

from dscc.compiler.ir.canonical import is_pointwise
from dscc.compiler.ir.graph import Opaque, Size, arguments, aten, info, operands, shape
from dscc.compiler.ir.ops.projections import CONVOLUTIONS
from dscc.compiler.ir.ops.unrolled import independent_sizes
from dscc.runtime.ops.autocast import UnderAutocast
from dscc.runtime.ops.device_kernels import Kernel
from dscc.runtime.ops.fused import rms_norm, rotate
from dscc.runtime.ops.portable import grouped_linear, largest
from dscc.runtime.spec.errors import DsccError

Term = tuple[Hashable, ...]
WHOLE = "_"
HEADS, GROUPS = "h", "groups of heads"
"""In a kernel's labels: a dim that can be dealt, and one with an index for each equal run of it."""


@dataclass(frozen=True)
class Labels:
    inputs: tuple[Term, ...]
    output: Term


Labeller = Callable[[Node], Labels | None]


def labels(node: Node) -> Labels | None:
    if isinstance(node.target, Opaque) and (body := node.target.body):
        return _looping(body.graph, body.free, arguments(node)[3]) if info(node).dtype else None
    target = node.target.function if isinstance(node.target, Opaque) else node.target
    if target is UnderAutocast:
        target = arguments(node)[1].function
    if isinstance(target, type) and issubclass(target, Kernel):
        return _kernel(node, target.dims)
    labeller = LABELLERS.get(target) or LABELLERS.get(getattr(node.target, "overloadpacket", None))
    if labeller is None and is_pointwise(node):
        labeller = along(lambda *_: ())
    return labeller(node) if labeller and info(node).dtype else None


def register_rule(op: Any, equation: str) -> None:
    """Say how a custom op or an `autograd.Function` may be split, as an equation such as "...h, h -> ...h".

    There is a term for each tensor argument, and one for the result. Each rank may run the op on its own part of
    any dim that the result shares with an argument. A dim marked `_`, or absent from the result, stays whole.
    """
    term = r"[a-zA-Z_ ]*(\.\.\.)?[a-zA-Z_ ]*"
    if not isinstance(equation, str) or not re.fullmatch(rf"{term}(,{term})*->{term}", equation):
        raise DsccError(f"cannot read the rule {equation!r}", 'write it as for einsum, such as "...h, h -> ...h"')
    op = getattr(op, "_opoverload", op)  # What `torch.library.custom_op` returns wraps the op.
    if not (isinstance(op, type) and issubclass(op, torch.autograd.Function)) and not hasattr(op, "op"):
        raise DsccError(
            f"{op!r:.80} is no torch op or autograd.Function", "a plain function is traced, and needs no rule"
        )
    LABELLERS[op] = einsum(equation)


def einsum(equation: str) -> Labeller:
    """A term for each tensor operand, and one for the result. Optional operands come last."""
    inputs, _, output = equation.replace(" ", "").partition("->")

    def term(letters: str, node: Node) -> Term:
        head, dots, tail = letters.partition("...")
        spare = len(shape(node)) - len(head) - len(tail)
        return (*head, *(range(-spare, 0) if dots else ()), *tail)

    def label(node: Node) -> Labels | None:
        tensors = [*operands(node), node]
        terms = [*inputs.split(",")[: len(tensors) - 1], output]
        if len(terms) != len(tensors):
            return None
        *found, result = (term(letters, x) for letters, x in zip(terms, tensors, strict=True))
        fits = all(len(dims) == len(shape(x)) for dims, x in zip((*found, result), tensors, strict=True))
        return Labels(tuple(found), result) if fits else None

    return label


def along(dims: Callable[..., Sequence[int]]) -> Labeller:
    """An op that mixes elements along `dims(*args)` and treats all other dims alike, with broadcasting."""

    def label(node: Node) -> Labels:
        rank = len(shape(node))
        mixed = {dim % rank for dim in dims(*node.args)} if rank else set()
        output = tuple(WHOLE if dim in mixed else dim for dim in range(rank))
        return Labels(tuple(output[rank - len(shape(x)) :] for x in operands(node)), output)

    return label


def _reduction(position: int) -> Labeller:
    def label(node: Node) -> Labels | None:
        x, dims = arguments(node)[0], arguments(node)[position] if len(node.args) > position else None
        dims = [dims] if type(dims) is int and node.target is largest else dims
        every = range(len(shape(x)))
        if not isinstance(dims, list) or not dims or not every:
            return Labels((tuple(every),), (WHOLE,) * len(shape(node))) if not shape(node) else None
        reduced, kept_rank = {dim % len(every) for dim in dims}, len(shape(node)) == len(every)
        return Labels(
            (tuple(every),), tuple(WHOLE if d in reduced else d for d in every if kept_rank or d not in reduced)
        )

    return label


def _rearranged(order: Callable[..., list[Hashable]]) -> Labeller:
    def label(node: Node) -> Labels:
        x, *rest = arguments(node)
        dims = list(range(len(shape(x))))
        return Labels((tuple(dims),), tuple(order(dims, *rest)))

    return label


def _written_einsum(node: Node) -> Labels | None:
    equation = arguments(node)[0]
    repeats = any(len(set(term)) < len(term) for term in equation.replace(".", "").split("->")[0].split(","))
    return einsum(equation)(node) if "->" in equation and not repeats else None


def _kernel(node: Node, equation: str) -> Labels:
    inputs, _, output = equation.replace(" ", "").partition("->")
    given = zip(inputs.split(","), node.args, strict=False)
    terms = (letters[: len(shape(x))] for letters, x in given if isinstance(x, Node))
    return Labels(tuple(tuple(GROUPS if x == "g" else x for x in term) for term in terms), tuple(output))


@lru_cache(maxsize=64)
def _looping(graph: Graph, free: frozenset[Size], result: int) -> Labels:
    def terms(node: Node) -> list[Term] | None:
        if (known := labels(node)) is None:
            return None
        return [tuple(None if x == WHOLE else x for x in term) for term in (*known.inputs, known.output)]

    apart = independent_sizes(graph, free, terms)
    tensors = *graph.find_nodes(op="placeholder"), arguments(graph.output_node())[0][result]
    *inputs, output = (tuple(size if size in apart else WHOLE for size in shape(x)) for x in tensors)
    return Labels(tuple(inputs), output)


def _convolution(node: Node) -> Labels | None:
    """Dense, or with one filter for each channel."""
    x, weight, *_, groups = arguments(node)
    space, rows = "_" * (len(shape(weight)) - 2), "b" * (len(shape(x)) - len(shape(weight)) + 1)
    if groups == 1:
        return einsum(f"{rows}i{space}, oi{space}, o -> {rows}o{space}")(node)
    depthwise = shape(weight)[:2] == (groups, 1)
    return einsum(f"{rows}c{space}, c_{space}, c -> {rows}c{space}")(node) if depthwise else None


def _batch_norm(node: Node) -> Labels | None:
    """A running statistic is split with its channels, so nothing else may read it."""
    if any(len(x.users) > 1 or x.op != "get_attr" for x in arguments(node)[3:5] if x):
        return None
    term = "_c" + "_" * (len(shape(node)) - 2)
    return einsum(f"{term}, c, c, c, c -> {term}")(node)


def _index(node: Node) -> Labels | None:
    """Integer indices on neighbouring dims."""
    x, indices = arguments(node)
    used = [dim for dim, index in enumerate(indices) if index is not None]
    if used != list(range(used[0], used[-1] + 1)) or any(info(indices[dim]).dtype is torch.bool for dim in used):
        return None
    dims, picked = range(len(shape(x))), (WHOLE,) * (len(shape(node)) - len(shape(x)) + len(used))
    inputs = (
        tuple(WHOLE if dim in used else dim for dim in dims),
        *((WHOLE,) * len(shape(indices[dim])) for dim in used),
    )
    return Labels(inputs, (*dims[: used[0]], *picked, *dims[used[-1] + 1 :]))


def _gather(node: Node) -> Labels | None:
    """The index may be smaller than its source in the other dims too, and then takes only their start."""
    x, dim, *_ = arguments(node)
    mixed = [other for other, size in enumerate(shape(node)) if size != shape(x)[other]]
    return along(lambda *_: [dim, *mixed])(node) if shape(node) else None


def _index_add(node: Node) -> Labels | None:
    if not shape(node):
        return None
    _, dim, index, _ = arguments(node)
    term = tuple(WHOLE if other == dim % len(shape(node)) else other for other in range(len(shape(node))))
    return Labels((term, (WHOLE,) * len(shape(index)), term), term)


def _select_scatter(node: Node) -> Labels:
    whole = tuple(WHOLE if dim == node.args[2] else dim for dim in range(len(shape(node))))
    return Labels((whole, tuple(label for label in whole if label != WHOLE)), whole)


def _last(count: int) -> range:
    return range(-count, 0)


LABELLERS: dict[Any, Labeller] = {
    aten.linear.default: einsum("...i, oi, o -> ...o"),
    aten.matmul.default: einsum("...mk, ...kn -> ...mn"),
    aten.embedding.default: einsum("_h, ... -> ...h"),
    grouped_linear: einsum("_i, _oi, _ -> _o"),
    aten.batch_norm.default: _batch_norm,
    aten.index.Tensor: _index,
    aten.gather.default: _gather,
    aten.index_add.default: _index_add,
    aten.ctc_loss.Tensor: einsum("_b_, b_, b, b -> b"),
    aten.view_as_real.default: einsum("... -> ..._"),
    aten.view_as_complex.default: einsum("..._ -> ..."),
    aten.select_scatter.default: _select_scatter,
    largest: _reduction(1),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys((aten.max_pool1d, aten.avg_pool1d, aten.adaptive_avg_pool1d), along(lambda *_: _last(1))),
    **dict.fromkeys((aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d), along(lambda *_: _last(2))),
    aten.einsum.default: _written_einsum,
    aten.transpose.int: _rearranged(lambda dims, a, b: [b if dim == a else a if dim == b else dim for dim in dims]),
    aten.permute.default: _rearranged(lambda dims, order: list(order)),
    aten.unsqueeze.default: _rearranged(lambda dims, dim: [*dims[:dim], WHOLE, *dims[dim:]]),
    aten.expand.default: along(lambda *_: ()),
    aten.layer_norm.default: along(lambda x, sizes, *_: _last(len(sizes))),
    aten.rms_norm.default: along(lambda x, sizes, *_: _last(len(sizes))),
    **dict.fromkeys((rms_norm, rotate), along(lambda *_: _last(1))),
    aten.pad.default: along(lambda x, widths, *_: _last(len(widths) // 2)),
    aten.repeat.default: along(lambda x, counts: [dim for dim, count in enumerate(counts) if count != 1]),
    aten.flip.default: along(lambda x, dims: dims),
    aten.roll.default: along(lambda x, shifts, dims: dims or _last(len(shape(x)))),
    aten.slice_scatter.default: along(lambda x, part, dim, *_: [dim]),
    **dict.fromkeys((aten.tril, aten.triu), along(lambda *_: _last(2))),
    **dict.fromkeys(
        (aten.softmax, aten.log_softmax, aten.cumsum, aten.cumprod, aten.glu), along(lambda x, dim, *_: [dim])
    ),
    **dict.fromkeys((aten.sum, aten.mean, aten.amax, aten.amin, aten.logsumexp, aten.var, aten.std), _reduction(1)),
    **dict.fromkeys((aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim), _reduction(2)),
}

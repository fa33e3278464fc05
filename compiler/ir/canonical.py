"""One spelling for each computation, so that a pass has one op to know where PyTorch has five."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from torch.fx import Graph, Node

from dscc.compiler.ir.arguments import parameters, positional
from dscc.compiler.ir.graph import Ambient, Info, Shape, Target, annotate, aten, info, is_stored, settle, shape
from dscc.compiler.ir.ops.records.losses import MEAN, NO_REDUCTION
from dscc.runtime.ops.experts.dispatch import join_rows, split_rows
from dscc.runtime.ops.portable import grouped_linear


@dataclass(frozen=True)
class Site:
    """Where an op is being recorded, and the shapes and dtypes of its results."""

    graph: Graph
    results: tuple[Info, ...]

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    def call(self, target: Target, *args: Any, kwargs: Mapping[str, Any] | None = None, **changes: Any) -> Node:
        return annotate(self.graph.call_function(target, args, dict(kwargs or {})), self.results[0], **changes)

    def result(self, index: int) -> "Site":
        return replace(self, results=(self.results[index],))


Lowering = Callable[..., Node | list[Node]]
_L = TypeVar("_L", bound=Lowering)
_LOWERINGS: dict[Any, Lowering] = {}
_IRRELEVANT = ("layout", "pin_memory", "memory_format", "non_blocking")


def lower(site: Site, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, several: bool) -> list[Node]:
    """Add `op` to the graph, and return a node for each of its results."""
    args, kwargs = bind(op, args, kwargs)
    lowering = _LOWERINGS.get(op) or _LOWERINGS.get(op.overloadpacket) or _LOWERINGS.get(op.name())
    if lowering:
        nodes = lowering(site, *args, **kwargs)
        return nodes if isinstance(nodes, list) else [nodes]
    device = parameters(op).get("device")
    if device and device.position is None:
        kwargs["device"] = Ambient.DEVICE
    return call(site, op, args, kwargs, several=several)


def call(site: Site, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any], *, several: bool) -> list[Node]:
    if not several:
        return [site.call(target, *args, kwargs=kwargs)]
    results = site.call(target, *args, kwargs=kwargs, shape=(), dtype=None)
    return [site.result(index).call(operator.getitem, results, index) for index in range(len(site.results))]


def bind(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Fill in the positional defaults, and drop the options that cannot change a value."""
    kwargs = dict(kwargs)
    rest = [kwargs.pop(parameter.name, parameter.default) for parameter in positional(op)[len(args) :]]
    return (*args, *rest), {key: value for key, value in kwargs.items() if key not in _IRRELEVANT and value is not None}


def _lowers(*ops: Any) -> Callable[[_L], _L]:
    def register(lowering: _L) -> _L:
        _LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


def _dim(x: Node, dim: int) -> int:
    return dim % max(len(shape(x)), 1)


@_lowers(aten.to, aten._to_copy, aten.type_as, aten.alias, aten.contiguous, aten.clone, aten.lift_fresh)
def cast(site: Site, x: Node, *_: Any, **__: Any) -> Node:
    dtype = site.results[0].dtype
    return x if info(x).dtype == dtype else site.call(aten.to.dtype, x, dtype, shape=shape(x))


def _norm_with_statistics(op: Target, site: Site, x: Node, *args: Any) -> Node:
    """Running statistics stay in fp32 beside weights of 16 bits, and the kernels want one dtype for all four."""
    weight, bias, mean, *rest = args
    if mean is not None:
        like_mean = replace(site, results=(replace(site.results[0], dtype=info(mean).dtype),))
        weight, bias = (None if own is None else cast(like_mean, own) for own in (weight, bias))
    return site.call(op, x, weight, bias, mean, *rest)


_LOWERINGS |= {op: partial(_norm_with_statistics, op) for op in (aten.batch_norm.default, aten.instance_norm.default)}


@_lowers(aten.view.default, aten.reshape, aten._unsafe_view, aten.view_as, aten.reshape_as)
@_lowers(aten.flatten, aten.unflatten, aten.ravel)
def reshape(site: Site, x: Node, *_: Any) -> Node:
    return x if shape(x) == site.shape else site.call(aten.reshape.default, x, list(site.shape))


@_lowers(aten.expand, aten.expand_as, aten.broadcast_to)
def expand(site: Site, x: Node, *_: Any, **__: Any) -> Node:
    return x if shape(x) == site.shape else site.call(aten.expand.default, x, list(site.shape))


@_lowers(aten.unsqueeze)
def _unsqueeze(site: Site, x: Node, dim: int) -> Node:
    return site.call(aten.unsqueeze.default, x, dim % len(site.shape))


@_lowers(aten.permute)
def _permute(site: Site, x: Node, order: list[int]) -> Node:
    order = [_dim(x, dim) for dim in order]
    moved = [dim for dim, source in enumerate(order) if dim != source]
    if len(moved) == 2:
        return site.call(aten.transpose.int, x, *moved)
    return site.call(aten.permute.default, x, order) if moved else x


@_lowers(aten.transpose, aten.swapaxes, aten.swapdims, aten.t, aten.mT)
def _transpose(site: Site, x: Node, first: int = -2, second: int = -1) -> Node:
    first, second = sorted((_dim(x, first), _dim(x, second)))
    return x if first == second else site.call(aten.transpose.int, x, first, second)


@_lowers(aten.numpy_T)
def _reverse_dims(site: Site, x: Node) -> Node:
    return _permute(site, x, list(reversed(range(len(shape(x))))))


@_lowers(aten.slice.Tensor)
def _slice(site: Site, x: Node, dim: int, start: Any, stop: Any, step: int) -> Node:
    """The recorder has already brought `start` and `stop` into the tensor's range."""
    return x if shape(x) == site.shape else site.call(aten.slice.Tensor, x, _dim(x, dim), start, stop, step)


@_lowers(aten.split, aten.split_with_sizes, aten.chunk, aten.unsafe_split, aten.unsafe_chunk, aten.tensor_split)
def _split(site: Site, x: Node, _: Any, dim: int) -> list[Node]:
    ends = [settle(end) for end in accumulate((part.shape[dim] for part in site.results), initial=0)]
    return [_slice(site.result(index), x, dim, start, stop, 1) for index, (start, stop) in enumerate(pairwise(ends))]


@_lowers(aten.select.int)
def _select(site: Site, x: Node, dim: int, index: Any) -> Node:
    size = shape(x)[dim]
    static = isinstance(size, int) and isinstance(index, int)
    return site.call(aten.select.int, x, _dim(x, dim), index % size if static else index)


@_lowers(aten.unbind.int)
def _unbind(site: Site, x: Node, dim: int) -> list[Node]:
    return [site.call(aten.select.int, x, _dim(x, dim), index) for index in range(len(site.results))]


@_lowers(aten.cat.default, aten.concat.default, aten.concatenate.default)
def _cat(site: Site, parts: list[Node], dim: int) -> Node:
    parts = [part for part in parts if 0 not in shape(part)] or parts[:1]
    return cast(site, parts[0]) if len(parts) == 1 else site.call(aten.cat.default, parts, dim % len(site.shape))


@_lowers(aten.stack.default)
def _stack(site: Site, parts: list[Node], dim: int) -> Node:
    dim %= len(site.shape)
    return _cat(site, [_with_unit_dim(site, part, dim) for part in parts], dim)


@_lowers(aten.repeat_interleave.self_int)
def _repeat_interleave(site: Site, x: Node, repeats: Any, dim: int | None, **_: Any) -> Node:
    after = len(shape(x)) if dim is None else _dim(x, dim) + 1
    sizes = (*shape(x)[:after], repeats, *shape(x)[after:])
    return reshape(site, site.call(aten.expand.default, _with_unit_dim(site, x, after), list(sizes), shape=sizes))


def _with_unit_dim(site: Site, x: Node, dim: int) -> Node:
    return site.call(aten.unsqueeze.default, x, dim, shape=(*shape(x)[:dim], 1, *shape(x)[dim:]), dtype=info(x).dtype)


@_lowers(aten.dropout.default)
def _dropout(site: Site, x: Node, probability: float, training: bool) -> Node:
    return site.call(aten.dropout.default, x, probability, True) if training and probability else x


@_lowers(aten.mm.default, aten.bmm.default, aten.matmul.default)
def _matmul(site: Site, left: Node, right: Node) -> Node:
    if len(shape(right)) == 2 and is_stored(right):
        return _linear(site, left, right, None)
    return site.call(aten.matmul.default, left, right)


@_lowers(aten.addmm.default, aten.baddbmm.default)
def _addmm(site: Site, bias: Node, left: Node, right: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    if beta == alpha == 1 and shape(bias) == site.shape[1:] and len(site.shape) == 2:
        return _linear(site, left, right, bias)
    matmul = _matmul(site, left, right)
    if alpha != 1:
        matmul = site.call(aten.mul.Tensor, matmul, alpha)
    if beta not in (0, 1):
        bias = site.call(aten.mul.Tensor, bias, beta, shape=shape(bias))
    return site.call(aten.add.Tensor, matmul, bias) if beta else matmul


@_lowers(aten.linear.default)
def _plain_linear(site: Site, x: Node, weight: Node, bias: Node | None) -> Node:
    """A `linear`'s bias has one entry for each output. Any other is added afterwards."""
    if bias is None or shape(bias) == shape(weight)[:-1]:
        return site.call(aten.linear.default, x, weight, bias)
    return site.call(aten.add.Tensor, site.call(aten.linear.default, x, weight, None), bias)


def _linear(site: Site, x: Node, matrix: Node, bias: Node | None) -> Node:
    weight = site.call(aten.transpose.int, matrix, 0, 1, shape=shape(matrix)[::-1], dtype=info(matrix).dtype)
    return site.call(aten.linear.default, x, weight, bias)


@_lowers(aten._grouped_mm.default, "transformers::grouped_mm_fallback")
def _grouped_mm(site: Site, x: Node, matrices: Node, ends: Node | None, *rest: Any) -> Node:
    if (len(shape(x)), len(shape(matrices))) != (2, 3) or any(rest):
        return site.call(aten._grouped_mm.default, x, matrices, ends, *rest)
    experts, inputs, outputs = shape(matrices)
    weight = site.call(aten.transpose.int, matrices, 1, 2, shape=(experts, outputs, inputs))
    return site.call(grouped_linear, x, weight, ends)


@_lowers(aten.ctc_loss.Tensor)
def _ctc_loss(site: Site, log_probs: Node, *args: Any) -> Node:
    """Each row's loss, and then an ordinary sum or mean. The mean first divides a row by the length of its target."""
    targets, lengths, target_lengths, blank, reduction, zero_infinity = args
    rows = shape(log_probs)[1:-1]
    operands = log_probs, targets, lengths, target_lengths
    each = site.call(aten.ctc_loss.Tensor, *operands, blank, NO_REDUCTION, zero_infinity, shape=rows)
    if reduction != MEAN:
        return each if reduction == NO_REDUCTION else site.call(aten.sum.default, each)
    like: dict[str, Any] = {"shape": rows, "dtype": info(target_lengths).dtype}
    counts = site.call(aten.reshape.default, target_lengths, list(rows), **like)
    divisors = site.call(aten.clamp.default, counts, 1, None, **like)
    return site.call(aten.mean.default, site.call(aten.div.Tensor, each, divisors, shape=rows))


@_lowers("dscc::split_rows")
def _split_rows(site: Site, *args: Any) -> list[Node]:
    return call(site, split_rows, args, {}, several=True)


@_lowers("dscc::join_rows")
def _join_rows(site: Site, *args: Any) -> Node:
    return site.call(join_rows, *args)


# The ops below take only a shape or a dtype from their tensor. As factories they depend on no parameter, so a
# later pipeline stage can make them for itself and sharding has no need to gather their input.


def full(site: Site, value: Any) -> Node:
    options = {"dtype": site.results[0].dtype, "device": Ambient.DEVICE}
    return site.call(aten.full.default, list(site.shape), value, kwargs=options)


@_lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.empty, aten.empty_like, aten.new_empty, aten.zero)
def _zeros(site: Site, *_: Any, **__: Any) -> Node:
    return full(site, 0)


@_lowers(aten.ones, aten.ones_like, aten.new_ones)
def _ones(site: Site, *_: Any, **__: Any) -> Node:
    return full(site, 1)


@_lowers(aten.full, aten.full_like, aten.new_full, aten.fill.Scalar, aten.scalar_tensor)
def _filled(site: Site, *args: Any, **_: Any) -> Node:
    return full(site, args[-1])


@_lowers(aten.copy.default, aten.fill.Tensor)
def _copy(site: Site, _: Node, source: Node, *__: Any) -> Node:
    while len(shape(source)) > len(site.shape):
        source = site.call(aten.select.int, source, 0, 0, shape=shape(source)[1:], dtype=info(source).dtype)
    return expand(site, cast(site, source))

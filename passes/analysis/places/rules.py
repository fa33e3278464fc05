"""For each op: where in its result the places of an operand end up.

A *grid* has, for each element of a tensor, the place in the row that it stands for, counted from 1, or 0 for none.
It has size 1 in each dim along which the place does not change, so that it is small however wide the model is.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, producer
from dscc.compiler.ir.graph import arguments, aten, info, operands, shape
from dscc.compiler.ir.ops.labels import UNSHARDED
from dscc.compiler.ir.ops.queries import labels
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.analysis.places.sample import Sample, Unknown

Grids = Mapping[Node, Tensor]
"""By operand."""
Rule = Callable[[Sample, Node, Grids], Grids]

_LARGEST = 2**24
_WRITES = (aten.index_put, aten.index_add, aten.index_copy, aten.scatter, aten.scatter_add, aten.scatter_reduce)
_REORDERINGS = (aten.sort, aten.fliplr, aten.flipud, aten.rot90, aten.take)


def carried(sample: Sample, node: Node, grids: Grids) -> Grids:
    """The grids of the operands whose places reach the result, laid out as the result is."""
    packet = getattr(node.target, "overloadpacket", None)
    rule = _RULES.get(node.target) or _RULES.get(packet) or _default_rule(node)
    return {x: compressed(grid) for x, grid in rule(sample, node, grids).items() if grid.numel() and grid.any()}


def compressed(grid: Tensor) -> Tensor:
    for dim in varying(grid):
        first = grid.narrow(dim, 0, 1)
        if not grid.stride(dim) or bool((grid == first).all()):
            grid = first
    return grid


def varying(grid: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(grid.shape) if size > 1]


def _spread(grid: Tensor, sizes: tuple[int, ...], dims: Iterable[int]) -> Tensor:
    """The grid at the tensor's own size in `dims`."""
    wanted = {dim % len(sizes) for dim in dims}
    spread = grid.expand([size if dim in wanted else -1 for dim, size in enumerate(sizes)])
    if spread.numel() > _LARGEST:
        raise Unknown
    return spread


def _run(sample: Sample, node: Node, value: Callable[[Node], Tensor]) -> Any:
    args, kwargs = sample.arguments(node, value)
    op: Any = node.target
    return op(*args, **kwargs)


def _default_rule(node: Node) -> Rule:
    if op_info(node).convolution:
        return _convolution
    may_alias = getattr(node.target, "is_view", False)
    return _view if may_alias and len(operands(node)) == 1 and info(node).dtype else _kept


def _view(sample: Sample, node: Node, grids: Grids) -> Grids:
    """It runs on a grid of the full shape, which takes no memory."""
    ((x, grid),) = grids.items()
    result = _run(sample, node, lambda _: grid.expand(sample.shape(x)))
    for dim in varying(result):
        result = result if result.stride(dim) else result.narrow(dim, 0, 1)
    return {x: result}


def _reshape(sample: Sample, node: Node, grids: Grids) -> Grids:
    """Only the runs of dims in which the place changes are spread out."""
    ((x, grid),) = grids.items()
    before, after = sample.shape(x), sample.shape(node)
    starts = [[math.prod(sizes[:dim]) for dim in range(len(sizes))] for sizes in (before, after)]
    bounds = set(starts[0]) & set(starts[1]) | {1}
    old, new = ([max(bound for bound in bounds if bound <= start) for start in each] for each in starts)
    changing = {old[dim] for dim in varying(grid)}
    spread = _spread(grid, before, (dim for dim, run in enumerate(old) if run in changing))
    return {x: spread.reshape([size if run in changing else 1 for size, run in zip(after, new, strict=True)])}


def _moving(dims: Callable[..., Iterable[int]]) -> Rule:
    """An op that copies elements along `dims(*args)`. It runs on the grids, with 0 for the other operands."""

    def rule(sample: Sample, node: Node, grids: Grids) -> Grids:
        rank = len(shape(node))
        moved = {dim % rank for dim in dims(*node.args)} | {dim for grid in grids.values() for dim in varying(grid)}

        def value(x: Node) -> Tensor:
            if len(shape(x)) != rank:
                raise Unknown
            return _spread(grids.get(x, torch.zeros((1,) * rank)), sample.shape(x), moved)

        return {next(iter(grids)): _run(sample, node, value)}

    return rule


def _pad(sample: Sample, node: Node, grids: Grids) -> Grids:
    ((x, grid),) = grids.items()
    widths = sample.constant(argument(node, "pad"))
    padded = [-1 - index // 2 for index, width in enumerate(widths) if width]
    return {x: torch.nn.functional.pad(_spread(grid, sample.shape(x), padded), list(widths))}


def _repeat(sample: Sample, node: Node, grids: Grids) -> Grids:
    ((x, grid),) = grids.items()
    counts = sample.constant(argument(node, "repeats"))
    sizes = (1,) * (len(counts) - grid.ndim) + grid.shape
    return {x: grid.repeat([count if size > 1 else 1 for count, size in zip(counts, sizes, strict=True)])}


def _select_scatter(sample: Sample, node: Node, grids: Grids) -> Grids:
    base, part, dim, index = sample.constant(node.args)
    nothing = torch.zeros((1,) * len(shape(base)))
    written = grids[part].unsqueeze(dim) if part in grids else nothing
    here = _spread(nothing, sample.shape(base), [dim]).bool().contiguous()
    here.select(dim, index).fill_(True)
    return {next(iter(grids)): torch.where(here, written, grids.get(base, nothing))}


def _gather(sample: Sample, node: Node, grids: Grids) -> Grids:
    x, index = operands(node)
    dim = argument(node, "dim")
    found = {index: grids[index]} if index in grids else {}
    if x not in grids or not isinstance(dim, int):
        return found
    if grids[x].size(dim) == 1:
        return {x: grids[x][tuple(slice(size) for size in sample.shape(node))]} | found
    picks = compressed(sample.value(index))
    return {x: grids[x].take_along_dim(picks.contiguous(), dim)}


def _index(sample: Sample, node: Node, grids: Grids) -> Grids:
    x, indices = arguments(node)
    return _indexed(sample, node, x, list(indices), grids)


def _index_select(sample: Sample, node: Node, grids: Grids) -> Grids:
    x, dim, index = arguments(node)
    return _indexed(sample, node, x, [None] * (dim % len(shape(x))) + [index], grids)


def _masked_select(sample: Sample, node: Node, grids: Grids) -> Grids:
    x, mask = arguments(node)
    return _indexed(sample, node, x, [mask], grids) if shape(mask) == shape(x) else {}


def _indexed(sample: Sample, node: Node, x: Node, indices: list[Node | None], grids: Grids) -> Grids:
    """Indices on neighbouring dims. Those along which the place does not change may depend on anything."""
    first = next(dim for dim, index in enumerate(indices) if index)
    given = [index for index in indices if index]
    if None in indices[first : first + len(given)]:
        return {}
    spans = [len(shape(index)) if info(index).dtype is torch.bool else 1 for index in given]
    after = len(shape(x)) - first - sum(spans)
    picked = len(shape(node)) - first - after

    def laid_out(grid: Tensor) -> Tensor:
        return grid.reshape((1,) * (first + picked - grid.ndim) + grid.shape + (1,) * after)

    found = {index: laid_out(grids[index]) for index in given if index in grids}
    if x not in grids:
        return found
    grid, dim, picks = grids[x], first, list[Any]()
    for index, span in zip(given, spans, strict=True):
        dims = range(dim, dim := dim + span)
        if any(grid.size(each) > 1 for each in dims):
            grid = _spread(grid, sample.shape(x), dims)
            picks.append(sample.value(index))
        else:
            picks += [torch.zeros((1,) * picked, dtype=torch.long)] * span
    return {x: grid[(*[slice(None)] * first, *picks)]} | found


def _write(sample: Sample, node: Node, grids: Grids) -> Grids:
    """What is written is not followed. Tokens that say where to write, as in a one-hot, give their own places."""
    base, *others = operands(node)
    if any(x in grids for x in others[1:]):
        return {}
    kept = {base: grids[base]} if base in grids else {}
    if others[0] in grids and getattr(node.target, "overloadpacket", None) in (aten.scatter, aten.scatter_add):
        index = others[0]
        return kept | {index: grids[index]} if grids[index].size(argument(node, "dim")) == 1 else {}
    return kept


def _convolution(sample: Sample, node: Node, grids: Grids) -> Grids:
    """A window stands for its last place. What padding adds to the result stands for none."""
    x, strides = arguments_named(node, "input", "stride")
    if x not in grids or set(strides) != {1}:
        return {}
    grid, sizes = grids[x], sample.shape(node)
    if grid.size(1) > 1:
        return {}
    for dim in varying(grid):
        more = sizes[dim] - grid.size(dim)
        grid = torch.nn.functional.pad(grid.movedim(dim, -1), (min(more, 0), max(more, 0))).movedim(-1, dim)
    return {x: grid}


def _kept(sample: Sample, node: Node, grids: Grids) -> Grids:
    """Any other op leaves each place where it is. One that mixes places, as attention does, has a result for each."""
    known, found = labels(node), {}
    terms = dict(zip(operands(node), known.inputs, strict=True)) if known else {}
    for x, grid in grids.items():
        if known and all(terms[x][dim] != UNSHARDED for dim in varying(grid)):
            moved = _by_labels(grid, terms[x], known.output)
        else:
            moved = _by_leading_dims(grid, x, node) if _computes(sample, node) else None
        if moved is not None:
            found[x] = moved
    return found


def _computes(sample: Sample, node: Node) -> bool:
    """What an unknown op does to tokens may be to move them. To activations, it is a layer of the model."""
    return node in sample.flow.from_weights or node.target is aten.one_hot.default


def _by_labels(grid: Tensor, term: tuple[Any, ...], output: tuple[Any, ...]) -> Tensor | None:
    dims = varying(grid)
    if not all(term[dim] in output for dim in dims):
        return None
    sizes = {term[dim]: grid.size(dim) for dim in dims}
    order = sorted(range(grid.ndim), key=lambda dim: output.index(term[dim]) if dim in dims else -1)
    return grid.permute(order).reshape([sizes.get(label, 1) for label in output])


def _by_leading_dims(grid: Tensor, x: Node, node: Node) -> Tensor | None:
    count = max(varying(grid), default=-1) + 1
    if info(node).dtype is None or shape(node)[:count] != shape(x)[:count]:
        return None
    return grid.reshape(grid.shape[:count] + (1,) * (len(shape(node)) - count))


def _item(sample: Sample, node: Node, grids: Grids) -> Grids:
    """One of the results of an op that has several. `grids` are those of that op's operands."""
    if not _computes(sample, node) or getattr(producer(node).target, "overloadpacket", None) in _REORDERINGS:
        return {}
    moved = {x: _by_leading_dims(grid, x, node) for x, grid in grids.items()}
    return {x: grid for x, grid in moved.items() if grid is not None}


_RULES: dict[Any, Rule] = {
    aten.reshape.default: _reshape,
    aten.to.dtype: _kept,
    aten.view_as_real.default: _kept,
    aten.view_as_complex.default: _kept,
    aten.view.dtype: _kept,
    aten.cat.default: _moving(lambda parts, dim: [dim]),
    aten.hstack.default: _moving(lambda parts: [min(1, len(shape(parts[0])) - 1)]),
    aten.roll.default: _moving(lambda x, shifts, dims: dims or range(len(shape(x)))),
    aten.flip.default: _moving(lambda x, dims: dims),
    aten.repeat.default: _repeat,
    aten.slice_scatter.default: _moving(lambda x, part, dim, *_: [dim]),
    aten.select_scatter.default: _select_scatter,
    aten.pad.default: _pad,
    aten.constant_pad_nd.default: _pad,
    aten.gather.default: _gather,
    aten.take_along_dim.default: _gather,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.masked_select.default: _masked_select,
    operator.getitem: _item,
    **dict.fromkeys(_WRITES, _write),
    **dict.fromkeys(_REORDERINGS, lambda *_: {}),
}

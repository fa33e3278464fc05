"""Needs: for each dim of a value, the indices that each rank must have.

A dim whose size is free, such as `4 * rows`, is sharded by its constant factor, and the pattern repeats.
"""

import math
from collections.abc import Iterable
from functools import cache, reduce
from itertools import pairwise

import numpy as np

from dscc.compiler.ir.graph import Shape, Size, per_rank, settle
from dscc.runtime.spec.layout import Assignment, Mask

Need = tuple[Assignment | None, ...]
"""None stands for all of a dim."""


def everything(sizes: Shape) -> Need:
    return (None,) * len(sizes)


def with_dim(need: Need, dim: int, assignment: Assignment | None) -> Need:
    return (*need[:dim], assignment, *need[dim + 1 :])


def varying_dims(need: Need) -> list[int]:
    """The dims on which ranks differ."""
    return [dim for dim, assignment in enumerate(need) if assignment and assignment.varies]


def union(needs: Iterable[Need]) -> Need:
    """The least need that includes all of `needs`."""
    return tuple(reduce(_union, assignments) for assignments in zip(*needs, strict=True))


def assigned(mask: Mask) -> Assignment | None:
    return None if mask.all() else Assignment.of(mask)


@cache
def _union(left: Assignment | None, right: Assignment | None) -> Assignment | None:
    return assigned(left.mask | right.mask) if left and right else None


@cache
def period(size: Size) -> int:
    """The constant factor of a size."""
    if isinstance(size, int):
        return size
    factor, _ = size.as_content_primitive()
    return int(factor) if factor.is_Integer else 1


@cache
def local_shape(sizes: Shape, need: Need) -> Shape:
    def local(size: Size, assignment: Assignment) -> Size:
        return per_rank(
            count if isinstance(size, int) else settle(size / assignment.size * count) for count in assignment.counts
        )

    return tuple(local(size, assignment) if assignment else size for size, assignment in zip(sizes, need, strict=True))


@cache
def through_reshape(before: Shape, after: Shape, need: Need, ranks: int) -> tuple[Need, Need]:
    """What a rank computes of a reshape's result, and what it takes of its input. Both may exceed `need`."""
    gives, takes = list(everything(after)), list(everything(before))
    for inputs, outputs in _groups(before, after):
        old, new = [period(before[dim]) for dim in inputs], [period(after[dim]) for dim in outputs]
        if math.prod(old) != math.prod(new) or not any(need[dim] for dim in outputs):
            continue
        wanted = [
            assignment.mask if (assignment := need[dim]) else np.ones((ranks, n), bool)
            for dim, n in zip(outputs, new, strict=True)
        ]
        # Indices that form a box on one side need not on the other; widen both until they do.
        while True:
            taken = _bounds(_box(wanted), old)
            given = _bounds(_box(taken), new)
            if all(map(np.array_equal, given, wanted)):
                break
            wanted = given
        for result, dims, masks in ((gives, outputs, given), (takes, inputs, taken)):
            for dim, mask in zip(dims, masks, strict=True):
                result[dim] = assigned(mask)
    return tuple(gives), tuple(takes)


def _groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of dims that hold the same elements on both sides, each from its last free size onwards."""

    def products(sizes: Shape) -> dict[Size, int]:
        return {settle(math.prod(sizes[:end])): end for end in range(len(sizes) + 1)}

    def tail(sizes: Shape, start: int, stop: int) -> list[int]:
        free = [dim for dim in range(start, stop) if not isinstance(sizes[dim], int)]
        return [dim for dim in range(free[-1] if free else start, stop) if sizes[dim] != 1]

    old, new = products(before), products(after)
    ends = [(end, new[product]) for product, end in old.items() if product in new]
    return [(tail(before, a, c), tail(after, b, d)) for (a, b), (c, d) in pairwise(ends)]


def _box(masks: list[Mask]) -> Mask:
    """For each rank, the flat mask of the elements whose every index is set."""
    return reduce(lambda left, right: (left[:, :, None] & right[:, None, :]).reshape(len(left), -1), masks)


def _bounds(flat: Mask, sizes: list[int]) -> list[Mask]:
    grid, axes = flat.reshape(len(flat), *sizes), range(1, len(sizes) + 1)
    return [np.asarray(grid.any(axis=tuple(other for other in axes if other != axis))) for axis in axes]

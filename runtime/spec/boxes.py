"""Parts of an original tensor, as a checkpoint names them."""

import math
from collections.abc import Iterator, Sequence

from dscc.runtime.spec.layout import Runs, Selection

Box = tuple[Runs, ...]
"""For each dim, the indices that are inside. Only one dim may have several runs."""


def box_of(shape: Sequence[int], selection: Selection | None = None) -> Box:
    return tuple((selection or {}).get(dim, ((0, size),) if size else ()) for dim, size in enumerate(shape))


def sizes(box: Box) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in runs) for runs in box)


def volume(box: Box) -> int:
    return math.prod(sizes(box))


def positions(part: Box, box: Box) -> dict[int, Runs] | None:
    """Where the elements that `box` shares with `part` lie in a tensor that holds `box`; None if it shares none."""
    found = {dim: _positions(wanted, runs) for dim, (wanted, runs) in enumerate(zip(part, box, strict=True))}
    return found if all(found.values()) else None


def inner(box: Box, selection: Selection) -> Box:
    """The box that a part of the tensor that holds `box` stands for."""
    return tuple(_picked(runs, selection[dim]) if dim in selection else runs for dim, runs in enumerate(box))


def flat_boxes(box: Box, start: int, stop: int) -> Iterator[Box]:
    """The elements from `start` to `stop` of a flattened box, in order, as at most two boxes for each dim."""
    shape = sizes(box)
    while start < stop and shape:
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        corner = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        dim = next(dim for dim, stride in enumerate(strides) if not start % stride and start + stride <= stop)
        count = min((stop - start) // strides[dim], shape[dim] - corner[dim])
        yield inner(box, {d: ((corner[d], corner[d] + (count if d == dim else 1)),) for d in range(dim + 1)})
        start += count * strides[dim]
    if start < stop:
        yield box


def is_within(box: Box, shape: Sequence[int]) -> bool:
    """Whether it is well formed, not empty, and inside a tensor of `shape`."""
    if len(box) != len(shape) or sum(len(runs) > 1 for runs in box) > 1:
        return False
    for runs, size in zip(box, shape, strict=True):
        edges = [edge for start, stop in runs for edge in (start, stop)]
        if not edges or any(type(edge) is not int for edge in edges) or edges != sorted(set(edges)):
            return False
        if edges[0] < 0 or edges[-1] > size:
            return False
    return True


def tile(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether each element of a tensor lies in exactly one of `boxes`."""
    if not all(is_within(box, shape) for box in boxes) or sum(map(volume, boxes)) != math.prod(shape):
        return False
    if not shape:
        return True
    near: list[Box] = []
    for box in sorted(boxes):
        near = [other for other in near if other[0][-1][1] > box[0][0][0]]
        if any(positions(box, other) is not None for other in near):
            return False
        near.append(box)
    return True


def _overlaps(first: Runs, second: Runs) -> Iterator[tuple[int, int, int]]:
    """Each range that both have, with the number of the run of `second` that it lies in."""
    i = j = 0
    while i < len(first) and j < len(second):
        start, stop = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < stop:
            yield start, stop, j
        i, j = (i + 1, j) if first[i][1] == stop else (i, j + 1)


def _packed(runs: Runs) -> Runs:
    """The positions of each run, once the gaps are closed."""
    packed, position = [], 0
    for start, stop in runs:
        packed.append((position, position := position + stop - start))
    return tuple(packed)


def _moved(wanted: Runs, source: Runs, target: Runs) -> Runs:
    """What `wanted` has of `source`, after each run of that has moved to its place in `target`."""
    moved: list[tuple[int, int]] = []
    for start, stop, number in _overlaps(wanted, source):
        shift = target[number][0] - source[number][0]
        touches = moved and moved[-1][1] == start + shift
        moved.append((moved.pop()[0] if touches else start + shift, stop + shift))
    return tuple(moved)


def _positions(wanted: Runs, runs: Runs) -> Runs:
    return _moved(wanted, runs, _packed(runs))


def _picked(runs: Runs, places: Runs) -> Runs:
    return _moved(places, _packed(runs), runs)

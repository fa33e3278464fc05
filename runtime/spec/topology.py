"""Who is where: the ranks of a run as a grid of named axes.

To add an axis, give it its place in `Axes` and in the sets below that it belongs to, and give `Plan` a field for its
size. The rest of dscc asks for those sets by name. Ops that communicate along it also need a group in `Mesh`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto


class Axes(Flag):
    """One axis, or several joined by `|`. `~axes` are all the others.

    Ranks count through the last axis first, so that its frequent collectives stay within a machine.
    """

    PP = auto()
    """The pipeline's stages."""
    EXPERT_DP = auto()
    """The copies of the experts. A plan's dp is this axis and the next together."""
    EP = auto()
    """The ranks that together hold one copy of the experts."""
    CP = auto()
    """The ranks that share the tokens of a row."""
    TP = auto()
    """The ranks that share a layer."""


DATA = Axes.EXPERT_DP | Axes.EP
"""The global batch is sharded over these. Along the others, ranks are given equal rows."""
REPLICAS = DATA | Axes.CP
"""Parameters are replicated over these. So gradients are averaged over them, and ZeRO partitions over them."""
EXPERT_REPLICAS = REPLICAS & ~Axes.EP
"""The same, for the parameters of experts."""
RNG_KEY = (Axes.EXPERT_DP | Axes.EP, Axes.PP)
"""A rank's indices along these name its random stream. Along the others, ranks draw the same dropout masks."""


@dataclass(frozen=True)
class Topology:
    sizes: Mapping[Axes, int]
    """Of each single axis."""

    @property
    def world(self) -> int:
        return math.prod(self.sizes.values())

    def size(self, axes: Axes) -> int:
        """The number of ranks in a group along `axes`."""
        return math.prod(self.sizes[axis] for axis in axes)

    def stride(self, axes: Axes) -> int:
        """The difference between two ranks that are neighbours in a group along `axes`."""
        *_, last = [axis for axis in axes if self.sizes[axis] > 1] or axes
        return math.prod(self.sizes[axis] for axis in Axes if axis.value > last.value)

    def index(self, rank: int, axes: Axes) -> int:
        """The position of `rank` in its group along `axes`."""
        index = 0
        for axis in axes:
            coordinate = rank // self.stride(axis) % self.sizes[axis]
            index = index * self.sizes[axis] + coordinate
        return index

    def rank_at(self, coordinates: Mapping[Axes, int]) -> int:
        """The rank with these coordinates on single axes, and 0 on the others."""
        return sum(coordinate * self.stride(axis) for axis, coordinate in coordinates.items())

    def groups(self, axes: Axes) -> list[list[int]]:
        """All ranks, in groups whose members differ only along `axes`. A rank is in group `index(rank, ~axes)`."""
        groups: list[list[int]] = [[] for _ in range(self.size(~axes))]
        for rank in range(self.world):
            groups[self.index(rank, ~axes)].append(rank)
        return groups

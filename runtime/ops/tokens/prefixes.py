"""Finds the rows of a micro-batch that begin alike."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_SHORTEST = 2
"""A start token alone is not worth sharing."""


class Row(NamedTuple):
    number: int
    shared: int
    """How many of its first places are those of the row that is listed before it."""


def rows_by_prefix(inputs: Sequence[Tensor]) -> list[Row]:
    """The rows in an order in which each follows the one that it shares most with.

    The `inputs` have the rows and the places as their first dims. Two rows share the places before any input differs.
    """
    rows, length = inputs[0].shape[:2]
    each = [x.reshape(rows, length, -1).flatten().contiguous().view(torch.uint8) for x in inputs]
    places = torch.cat([x.view(rows, length, -1) for x in each], 2).numpy()
    order = sorted(range(rows), key=lambda row: places[row].tobytes())
    listed = [Row(order[0], 0)]
    for before, row in pairwise(order):
        differences = np.flatnonzero((places[before] != places[row]).any(1))
        shared = int(differences[0]) if len(differences) else length
        listed.append(Row(row, shared if shared >= _SHORTEST else 0))
    return listed

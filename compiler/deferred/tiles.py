"""A random tensor of which any part can be drawn by itself. Changing this file changes what a seed gives."""

import hashlib
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dscc.runtime.spec.boxes import Box, box_of, positions, sizes
from dscc.runtime.spec.layout import Runs, Selection
from dscc.runtime.tensors.parts import put, select

TILE = 2**16
"""The most elements that are drawn from one stream. Starting a stream costs as much as some thousands of draws."""
_FINER_ROWS = 4
"""Tiles are this much shorter in dim 0, along which ZeRO cuts into far more parts than tp does along any other."""
_WORDS, _WORDS_AT = 624, 24  # In the state of torch's Mersenne Twister, as 64-bit numbers.


@dataclass(frozen=True)
class Tiled:
    """What the in-place `sampler`, such as `normal_`, gives with `args`, from a stream for each tile."""

    sampler: str
    args: tuple[Any, ...]
    seed: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __call__(self, selection: Selection | None = None) -> Tensor:
        wanted, edges = box_of(self.shape, selection), _tile_shape(self.shape)
        result = torch.empty(sizes(wanted), dtype=self.dtype, device="cpu")
        spans = (_spans(runs, edge, size) for runs, edge, size in zip(wanted, edges, self.shape, strict=True))
        for tile in itertools.product(*spans):
            values = select(self._drawn(tile), positions(wanted, tile) or {})
            put(result, positions(tile, wanted) or {}, values)
        return result

    def _drawn(self, tile: Box) -> Tensor:
        values = torch.empty(sizes(tile), dtype=self.dtype, device="cpu")
        sample = getattr(Tensor, self.sampler, None) or getattr(torch.nn.init, self.sampler)
        sample(values, *self.args, generator=stream(f"{self.seed} {tile}"))
        return values


def stream(name: str) -> torch.Generator:
    """`manual_seed` keeps 32 bits, so among the million tiles of a large model some would be equal."""
    generator = torch.Generator().manual_seed(0)
    state = generator.get_state()
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * _WORDS), dtype="<u4")
    state.numpy()[_WORDS_AT : _WORDS_AT + 8 * _WORDS].view(np.uint64)[:] = words
    return generator.set_state(state)


def _tile_shape(shape: tuple[int, ...]) -> list[int]:
    """Halving puts the tiles' edges where plans usually cut."""
    edges = list(shape)
    while math.prod(edges) > TILE:
        lengths = [edges[0] * _FINER_ROWS if edges[0] > 1 else 0, *edges[1:]]
        dim = lengths.index(max(lengths))
        edges[dim] = (edges[dim] + 1) // 2
    return edges


def _spans(runs: Runs, edge: int, size: int) -> list[Runs]:
    """Along one dim, the tiles that `runs` touch."""
    starts = {at for start, stop in runs if start < stop for at in range(start - start % edge, stop, edge)}
    return [((start, min(start + edge, size)),) for start in sorted(starts)]

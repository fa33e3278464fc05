"""Keeps the copies of a tensor equal, bit for bit, by giving each element's holders its owner's value.

Ranks that run the same kernel on the same values may round differently, as atomic additions do. Left alone, their
copies of a parameter would drift apart, and no one model would be training.
"""

from collections.abc import Iterable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from dscc.runtime.comm.buckets import in_buckets
from dscc.runtime.ops.parallel.tensor import sum_among_holders
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.spec.layout import Layout
from dscc.runtime.tensors.parts import put, select


def is_partly_replicated(layout: Layout) -> bool:
    """Whether it is split, and yet several tensor-parallel ranks hold some of it, as they may a key head."""
    return layout.assignment is not None and layout.assignment.overlaps


def copy_from_first(tensors: Iterable[Tensor], processes: dist.ProcessGroup | None, device: torch.device) -> None:
    in_buckets(partial(dist.broadcast, group_src=0, group=processes), tensors, device)


@torch.no_grad()
def equalize(held: Iterable[tuple[Layout, Tensor]], mesh: Mesh) -> None:
    """Makes the tp ranks' copies equal, in place. Each tensor has the shape of the rank's part of its layout."""
    if mesh.tp.size == 1:
        return
    replicated = []
    for layout, x in held:
        if layout.assignment is None:
            replicated.append(x)
        elif is_partly_replicated(layout):
            term = torch.zeros_like(x)
            if (owned := layout.owned_locally(mesh.place)) is not None:
                put(term, owned, select(x, owned))
            x.copy_(sum_among_holders(term, layout.dim, layout.assignment, mesh.tp))
    copy_from_first(replicated, mesh.tp.processes, mesh.device)

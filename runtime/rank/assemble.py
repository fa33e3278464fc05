"""Puts the original model's tensors together again, from the ranks' parts."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.spec.layout import Layout, Place, Selection, selected_shape
from dscc.runtime.spec.manifest.manifest import Manifest
from dscc.runtime.spec.topology import Axes
from dscc.runtime.tensors.dtypes import dtype_of
from dscc.runtime.tensors.parts import put, select

BATCH_BYTES = 2**28
"""Rank 0 puts about so much together at a time, while the others wait on their hosts and not in a send."""


def assemble(layouts: Iterable[Layout], part_for: Callable[[Layout], Tensor], mesh: Mesh) -> dict[str, Tensor]:
    """Unsharded tensors on rank 0's CPU, from their owners' parts. Every rank calls it, and the others get nothing.

    All ranks that hold a part of a tensor call `part_for`, a tensor at a time, so it may be a collective.
    """
    unsharded: dict[str, Tensor] = {}
    for batch in _batches(layouts):
        received = [(layout, _parts_on_rank_0(layout, part_for, mesh)) for layout in batch]
        with mesh.hosts.patiently():
            if mesh.rank == 0:
                for layout, parts in received:
                    unsharded[layout.name] = torch.empty(layout.shape, dtype=dtype_of(layout.dtype))
                    for owned, part in parts:
                        put(unsharded[layout.name], owned, part)
    return unsharded


def _batches(layouts: Iterable[Layout]) -> Iterator[list[Layout]]:
    batch, size = list[Layout](), 0
    for layout in layouts:
        batch.append(layout)
        size += math.prod(layout.shape) * dtype_of(layout.dtype).itemsize
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _parts_on_rank_0(
    layout: Layout, part_for: Callable[[Layout], Tensor], mesh: Mesh
) -> list[tuple[Selection, Tensor]]:
    dtype = dtype_of(layout.dtype)
    held = torch.empty(0) if layout.held(mesh.place) is None else part_for(layout)
    parts = []
    for place, owned in _owners(layout, mesh):
        owner = mesh.first_rank_at(place)
        if mesh.rank not in (0, owner):
            continue
        if mesh.rank == owner:
            part = select(held, layout.owned_locally(place) or {})
        else:
            part = torch.empty(selected_shape(layout.shape, owned), dtype=dtype, device=mesh.device)
            dist.recv(part, owner)
        if mesh.rank == 0:
            parts.append((owned, part.cpu()))
        else:
            dist.send(part.to(mesh.device, dtype).contiguous(), 0)
    return parts


def gather_on(
    receivers: Sequence[int], layout: Layout, part_for: Callable[[Layout], Tensor], mesh: Mesh
) -> Tensor | None:
    """One unsharded tensor on the device of each of the `receivers`. Every rank calls it, and the others get None.

    A receiver takes its parts from its own copy of the model, so nothing is sent to one that holds all of the tensor.
    """
    dtype = dtype_of(layout.dtype)
    held = torch.empty(0) if layout.held(mesh.place) is None else part_for(layout)
    transfers, arriving = list[dist.P2POp](), list[tuple[Selection, Tensor]]()

    @cache
    def own_part(place: Place) -> Tensor:
        return select(held, layout.owned_locally(place) or {}).to(mesh.device, dtype).contiguous()

    for receiver in receivers:
        if layout.held(_place_of(receiver, mesh)) == {}:
            arriving += [({}, held)] if receiver == mesh.rank else []
            continue
        for place, owned in _owners(layout, mesh):
            sender = _rank_beside(receiver, place, layout, mesh)
            if sender == receiver == mesh.rank:
                arriving.append((owned, own_part(place)))
            elif sender == mesh.rank:
                transfers.append(dist.P2POp(dist.isend, own_part(place), receiver))
            elif receiver == mesh.rank:
                part = torch.empty(selected_shape(layout.shape, owned), dtype=dtype, device=mesh.device)
                arriving.append((owned, part))
                transfers.append(dist.P2POp(dist.irecv, part, sender))
    for transfer in dist.batch_isend_irecv(transfers) if transfers else ():
        transfer.wait()
    if mesh.rank not in receivers:
        return None
    unsharded = torch.empty(layout.shape, dtype=dtype, device=mesh.device)
    for selection, part in arriving:
        put(unsharded, selection, part)
    return unsharded


def _place_of(rank: int, mesh: Mesh) -> Place:
    return Place(*(mesh.topology.index(rank, axis) for axis in (Axes.PP, Axes.TP, Axes.EP)))


def _rank_beside(rank: int, place: Place, layout: Layout, mesh: Mesh) -> int:
    """The rank that holds the tensor's part at `place`, in the same copy of the model as `rank`."""
    own = _place_of(rank, mesh)
    wanted = place if layout.spread else replace(place, ep=own.ep)
    return rank - mesh.first_rank_at(own) + mesh.first_rank_at(wanted)


def _owners(layout: Layout, mesh: Mesh) -> Iterator[tuple[Place, Selection]]:
    """Each place that answers for a part of the tensor, with that part."""
    ranks = layout.spread.ranks if layout.spread else 1
    for place in (Place(layout.stages[0], tp, ep) for ep in range(ranks) for tp in range(mesh.plan.tp)):
        if (owned := layout.owned(place)) is not None:
            yield place, owned


def state_dict(manifest: Manifest, part_for: Callable[[Layout], Tensor], mesh: Mesh) -> dict[str, Tensor]:
    """`assemble` for the original model's state dict, with each tied name."""
    layouts = [*manifest.parameters, *(layout for layout in manifest.buffers if layout.name in manifest.persistent)]
    unsharded = assemble(layouts, part_for, mesh)
    return {name: unsharded[layout.name] for layout in layouts if unsharded for name in layout.names}

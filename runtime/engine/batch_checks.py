"""Checks that ranks were given batches that they can train on together.

Each check is a term for a sum over the ranks, so that it can ride on an all-reduce that a step makes anyway.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dscc.runtime.comm.group import Group
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.manifest import Code
from dscc.runtime.spec.topology import DATA

_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PRIME = 2**31 - 1


@dataclass(frozen=True)
class Check:
    """A check that some ranks have equal values."""

    term: int
    """This rank's. The terms add up to zero if the check holds."""
    refusal: Callable[[], DsccError]

    def require(self, total: float) -> None:
        """`total` is the sum of the terms."""
        if total:
            raise self.refusal()

    def run(self, group: Group, device: torch.device) -> None:
        """Runs the check in an all-reduce of its own, among the ranks that it compares."""
        if group.size > 1:
            term = torch.full((), self.term, dtype=torch.int64, device=device)
            self.require(group.summed(term)().item())


def equal_batches(batches: Iterable[Mapping[str, Tensor]], mesh: Mesh) -> Check:
    """The check that the ranks of one data shard have the same batches."""
    ranks = mesh.size(~DATA)
    if ranks == 1:
        return Check(0, _unequal_batches)
    digest = checksum(batches, mesh.data_rank)
    return Check(_deviation(digest, mesh.index(~DATA), ranks), _unequal_batches)


def equal_orders(codes: Sequence[Code], usual: Code, peers: Group) -> Check:
    """The check that the micro-batches of `peers` use the parameters in the same order. Format 1 recorded none."""
    orders = [code.order or usual.order for code in codes or [usual]]
    text = repr(orders if len(set(orders)) > 1 else orders[0])
    digest = zlib.crc32(text.encode(), peers.number)
    return Check(_deviation(digest, peers.rank, peers.size), _unequal_orders)


def checksum(batches: Iterable[Mapping[str, Tensor]], salt: int) -> int:
    """A number below 2^31, for batches on the host."""
    entries = [entry for batch in batches for entry in sorted(batch.items())]
    form = zlib.crc32(repr([(key, x.dtype, tuple(x.shape)) for key, x in entries]).encode())
    start = torch.full((1,), form, dtype=torch.int64)
    sums = torch.cat([start, *(margin for _, x in entries for margin in _margins(x))]) % _PRIME
    places = torch.arange(1, len(sums) + 1)
    # Squaring keeps one rank's difference from cancelling another's.
    mixed = (sums + places * (48_271 + salt)) % _PRIME
    return int((mixed * mixed % _PRIME * mixed % _PRIME).sum()) % _PRIME


def _deviation(value: int, rank: int, ranks: int) -> int:
    """Summed over a group of so many `ranks`, it is zero if all have the first one's `value`."""
    return value * (ranks - 1 if rank == 0 else -1)


def _unequal_batches() -> DsccError:
    return DsccError(
        "ranks with the same dp_rank were given different batches",
        "seed and shard the data by dp_rank and dp_size, not by the rank; a DistributedSampler takes them as "
        "rank and num_replicas",
    )


def _unequal_orders() -> DsccError:
    return DsccError(
        "the batches of the data-parallel ranks take branches that use the model's modules in different orders, "
        "and ZeRO-2, ZeRO-3, overlap_comm and ep exchange tensors in that order",
        "give all ranks batches of the same sizes, or use a plan with zero1 and without ep",
    )


def _margins(x: Tensor) -> Iterator[Tensor]:
    """The sums of its bits along the last dim, and along all others. They tell a reordering too, in little memory."""
    x = torch.view_as_real(x) if x.is_complex() else x
    rows = x.detach().reshape(-1, x.size(-1) if x.ndim else 1).view(_AS_INTEGERS[x.itemsize])
    return (rows.sum(dim, dtype=torch.int64) for dim in (0, 1))

"""Checks that ranks were given batches that they can train on together.

Each check is a term for a sum over the ranks, so that it rides on an all-reduce that a step makes anyway.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.manifest import Code

_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PRIME = 2**31 - 1


def checksum(batches: Iterable[Mapping[str, Tensor]], salt: int, device: torch.device) -> Tensor:
    """A number below 2^31, made on the device, for which the host does not wait."""
    entries = [entry for batch in batches for entry in sorted(batch.items())]
    form = zlib.crc32(repr([(key, x.dtype, tuple(x.shape)) for key, x in entries]).encode())
    start = torch.full((1,), form, dtype=torch.int64, device=device)
    sums = torch.cat([start, *(margin for _, x in entries for margin in _margins(x))]) % _PRIME
    places = torch.arange(1, len(sums) + 1, device=device)
    # Squaring keeps one rank's difference from cancelling another's.
    mixed = (sums + places * (48_271 + salt)) % _PRIME
    return (mixed * mixed % _PRIME * mixed % _PRIME).sum() % _PRIME


def deviation(value: Tensor | int, *, is_first: bool, ranks: int) -> Tensor | int:
    """Summed over some `ranks`, it is zero if all have the first one's `value`."""
    return value * (ranks - 1 if is_first else -1)


def order_of(codes: Sequence[Code], usual: Code, salt: int = 0) -> int:
    """A number for the order in which these micro-batches use the parameters. Format 1 recorded none."""
    orders = [code.order or usual.order for code in codes or [usual]]
    return zlib.crc32(repr(orders if len(set(orders)) > 1 else orders[0]).encode(), salt)


def unequal_batches() -> DsccError:
    return DsccError(
        "ranks with the same dp_rank were given different batches",
        "seed and shard the data by dp_rank and dp_size, not by the rank; a DistributedSampler takes them as "
        "rank and num_replicas",
    )


def unequal_orders() -> DsccError:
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

"""Regroups a step's rows by their cost, so that no rank waits for the one with the long rows.

A step's loss is a plain sum, so it does not matter where a row runs. Each micro-batch keeps its number of rows, and
takes rows of other lengths only if the compiler has shown that they may be padded. Rows that share much of a prefix
stay together.
"""

import heapq
import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dscc.runtime.comm.group import Group
from dscc.runtime.ops.tokens.live import WORTHWHILE, LiveTokens
from dscc.runtime.rank.micro_batch import Batch, MicroBatch
from dscc.runtime.tensors.counts import queued_copy

_TIED = 0.25
"""The share of its tokens that a row must have from another for the two to stay together."""


class Origin(NamedTuple):
    rank: int
    micro_batch: int
    row: int


class Entry(NamedTuple):
    """An entry of a batch. The shape is that of one row, or None for a single number that the whole step shares."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...] | None
    filler: int | None = None
    """What its first dim may be padded with."""

    @property
    def kind(self) -> Hashable:
        """Equal for rows that can be in one batch."""
        return self if self.filler is None or self.shape is None else self._replace(shape=self.shape[1:])

    @property
    def bytes(self) -> int:
        return 0 if self.shape is None else torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(frozen=True)
class Bundle:
    """Rows that stay together."""

    rows: tuple[Origin, ...]
    cost: float
    entries: tuple[Entry, ...]


@dataclass(frozen=True)
class Load:
    """A micro-batch, as the other ranks hear of it."""

    bundles: tuple[Bundle, ...]
    code: Hashable = None
    """Rows move only among micro-batches that run the same."""
    order: str | None = None
    """In which that reads the parameters."""

    @property
    def rows(self) -> list[Origin]:
        return [row for bundle in self.bundles for row in bundle.rows]

    @property
    def cost(self) -> float:
        return sum(bundle.cost for bundle in self.bundles)


def balanced(micro_batches: Sequence[MicroBatch], group: Group, device: torch.device) -> list[Batch] | None:
    """This rank's batches after all of `group` have regrouped theirs. None if that is not possible, or of no use."""
    own = [_load(micro_batch, group.rank, number) for number, micro_batch in enumerate(micro_batches)]
    everyones: list[Any] = [own] * group.size
    if group.size > 1:
        dist.all_gather_object(everyones, own, group=group.processes)
    loads = [load for of_rank in everyones for load in of_rank]
    if None in loads or len({load.order for load in loads}) > 1:
        return None
    plan = regrouped(everyones)
    return _exchanged([micro_batch.batch for micro_batch in micro_batches], plan, group, device) if plan else None


def regrouped(by_rank: Sequence[Sequence[Load]]) -> list[list[Load]] | None:
    """Each rank's micro-batches, the dearest first, so that those which run at the same time are alike."""
    alike = defaultdict[Hashable, list[Load]](list)
    for load in (load for loads in by_rank for load in loads):
        alike[load.code, *(entry.kind for entry in load.bundles[0].entries)].append(load)
    evened = [load for loads in alike.values() for load in _evened(loads)]
    shares = _dealt([(load.cost, 1) for load in evened], [len(loads) for loads in by_rank])
    assert shares is not None, "every micro-batch takes one place"
    plan = [[evened[number] for number in share] for share in shares]
    gains = [1 - new / old for new, old in zip(_peaks(plan), _peaks(by_rank), strict=True) if old]
    return plan if max(gains, default=0) > WORTHWHILE and gains[0] > -1e-9 else None


def _peaks(by_rank: Sequence[Sequence[Load]]) -> tuple[float, float]:
    """The cost of the busiest rank, and that of the largest micro-batch."""
    costs = [[load.cost for load in loads] for loads in by_rank]
    return max(map(sum, costs)), max(map(max, costs))


def _evened(loads: list[Load]) -> list[Load]:
    """Micro-batches of one kind of row, with their rows spread evenly."""
    bundles = [bundle for load in loads for bundle in load.bundles]
    shares = _dealt([(bundle.cost, len(bundle.rows)) for bundle in bundles], [len(load.rows) for load in loads])
    if shares is None:
        return loads
    evened = [replace(loads[0], bundles=tuple(bundles[number] for number in share)) for share in shares]
    return min(loads, evened, key=lambda option: max(load.cost for load in option))


def _dealt(items: Sequence[tuple[float, int]], rooms: Sequence[int]) -> list[list[int]] | None:
    """Each bin's items, which have a cost and a size. The next largest goes to the lightest bin that has room."""
    bins = [(0.0, number, room) for number, room in enumerate(rooms)]
    shares: list[list[int]] = [[] for _ in rooms]
    for item in sorted(range(len(items)), key=lambda item: items[item][::-1], reverse=True):
        (cost, size), passed = items[item], []
        while bins and bins[0][2] < size:
            passed.append(heapq.heappop(bins))
        if not bins:
            return None
        load, number, room = heapq.heappop(bins)
        shares[number].append(item)
        for entry in (*passed, (load + cost, number, room - size)):
            if entry[2]:
                heapq.heappush(bins, entry)
    return shares


def _load(micro_batch: MicroBatch, rank: int, number: int) -> Load | None:
    live, code = micro_batch.live, micro_batch.variant.code
    if live is None or live.costs is None:
        return None
    entries = tuple(
        Entry(name, x.dtype, None if name in code.scales else tuple(x.shape[1:]), (live.fillers or {}).get(name))
        for name, x in sorted(micro_batch.batch.items())
    )
    bundles = (
        Bundle(tuple(Origin(rank, number, row) for row in rows), sum(live.costs[row] for row in rows), entries)
        for rows in _tied_rows(live)
    )
    return Load(tuple(bundles), zlib.crc32(repr(code.digest).encode()), code.order)


def _tied_rows(live: LiveTokens) -> list[list[int]]:
    bundles: list[list[int]] = []
    for row, shared in live.order:
        places = live.live_places[row]
        if not shared or places[:shared].sum() <= _TIED * places.sum():
            bundles.append([])
        bundles[-1].append(row)
    return bundles


def _exchanged(batches: Sequence[Batch], plan: list[list[Load]], group: Group, device: torch.device) -> list[Batch]:
    """Rows travel as their bytes, in one all-to-all."""

    def moving(source: int, target: int) -> list[tuple[Origin, Sequence[Entry]]]:
        bundles = (bundle for load in plan[target] for bundle in load.bundles)
        return [(row, bundle.entries) for bundle in bundles for row in bundle.rows if row.rank == source]

    def parts(origin: Origin, entries: Sequence[Entry]) -> list[Tensor]:
        return [batches[origin.micro_batch][x.name][origin.row] for x in entries if x.shape is not None]

    own, ranks = group.rank, range(group.size)
    rows = {origin: parts(origin, entries) for origin, entries in moving(own, own)}
    if group.size > 1:
        outgoing = [[x for row in moving(own, rank) for x in parts(*row)] if rank != own else [] for rank in ranks]
        incoming = [moving(rank, own) if rank != own else [] for rank in ranks]
        sizes = [sum(entry.bytes for _, entries in items for entry in entries) for items in incoming]
        received = _all_to_all(outgoing, sizes, group, device)
        for origin, entries in (item for items in incoming for item in items):
            *rows[origin], received = _unpacked(received, entries)
    return [_assembled(load, rows, batches[0]) for load in plan[own]]


def _all_to_all(outgoing: list[list[Tensor]], sizes: list[int], group: Group, device: torch.device) -> Tensor:
    flat = [x.detach().reshape(-1).contiguous().view(torch.uint8) for tensors in outgoing for x in tensors]
    sent = queued_copy(torch.cat([torch.empty(0, dtype=torch.uint8), *flat]), device)
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [sum(x.nbytes for x in each) for each in outgoing], group.processes)
    return received.cpu()


def _unpacked(data: Tensor, entries: Sequence[Entry]) -> list[Tensor]:
    """One row's tensors, and then the bytes that are left."""
    tensors = []
    for entry in entries:
        if entry.shape is not None:
            tensors.append(data[: entry.bytes].clone().view(entry.dtype).view(entry.shape))
            data = data[entry.bytes :]
    return [*tensors, data]


def _assembled(load: Load, rows: dict[Origin, list[Tensor]], any_batch: Batch) -> Batch:
    entries = load.bundles[0].entries
    batch = {entry.name: any_batch[entry.name] for entry in entries if entry.shape is None}
    columns = zip(*(rows[origin] for origin in load.rows), strict=True)
    for entry, column in zip((entry for entry in entries if entry.shape is not None), columns, strict=True):
        batch[entry.name] = torch.stack(column) if entry.filler is None else pad_sequence([*column], True, entry.filler)
    return batch

"""A rank's share of a micro-batch's lists of tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from dscc.runtime.comm.group import Group
from dscc.runtime.ops.context.exchange import Entries, Exchange, Index, Shares, as_index
from dscc.runtime.ops.context.workloads import SharedSegments
from dscc.runtime.ops.tokens.live import LiveTokens, TokenList
from dscc.runtime.tensors.counts import queued_copy
from dscc.runtime.tensors.rng import next_seed, seeded


class Return(NamedTuple):
    """The way from a mixer's result, on rows, to the shares of a list."""

    listed: Index
    """The places of this rank's result that are on the list."""
    exchange: Exchange


@dataclass(frozen=True, kw_only=True)
class SharedTokens(LiveTokens):
    """What emitted code calls `live` under cp. Its two lists are this rank's shares, so token-wise code is the same.

    Each exchange is worked out when the first layer asks for it, and is kept for the others.
    """

    whole: LiveTokens
    """On the host."""
    group: Group
    device: torch.device
    masks: tuple[SharedSegments, ...]
    """These take the place of `segments`."""
    to_labelled: Exchange | None
    """None if the two lists are one."""
    _to_rows: dict[tuple[bool, bool], Exchange] = field(default_factory=dict)
    _from_rows: dict[tuple[bool, bool], Return] = field(default_factory=dict)

    @property
    def queries(self) -> int:
        """How many places of each row this rank computes, of a mixer that is split by its queries."""
        return self._columns(by_queries=True).count(self.group.rank)

    def shares(self, labelled: bool) -> Shares:
        return Shares.even(len(self._list(labelled).places), self.group.size)

    def has_stand_in(self, labelled: bool) -> bool:
        return not self.shares(labelled).owned(self.group.rank)

    def to_rows(self, labelled: bool, by_queries: bool) -> Exchange:
        """It fetches all places row by row or, `by_queries`, this rank's places of each row."""
        if (labelled, by_queries) not in self._to_rows:
            entries, columns = self._list(labelled).entries.numpy(), self._columns(by_queries)
            wanted = [entries[:, columns.computed(number)].ravel() for number in self._numbers(by_queries)]
            self._to_rows[labelled, by_queries] = self._exchange(labelled, wanted)
        return self._to_rows[labelled, by_queries]

    def from_rows(self, labelled: bool, by_queries: bool) -> Return:
        if (labelled, by_queries) not in self._from_rows:
            listed, columns, numbers = self._list(labelled), self._columns(by_queries), self._numbers(by_queries)
            rows, places = np.divmod(listed.places.numpy(), listed.entries.size(1))
            owners = np.searchsorted(columns.bounds, places, side="right") - 1
            given = [np.flatnonzero(owners == number) for number in numbers]
            own, number = given[self.group.rank], numbers[self.group.rank]
            local = rows[own] * columns.count(number) + places[own] - columns.bounds[number]
            self._from_rows[labelled, by_queries] = Return(
                as_index(local, self.device), self._exchange(labelled, given)
            )
        return self._from_rows[labelled, by_queries]

    @contextmanager
    def own_rng(self) -> Iterator[None]:
        """Random numbers that differ between the ranks, while the stream that they share stays in step."""
        with seeded(self.device, next_seed(), self.group.rank):
            yield

    def _list(self, labelled: bool) -> TokenList:
        return self.whole.scored if labelled else self.whole.distinct

    def _columns(self, by_queries: bool) -> Shares:
        return Shares.even(self.whole.distinct.entries.size(1), self.group.size if by_queries else 1)

    def _numbers(self, by_queries: bool) -> list[int]:
        """Which share of `_columns` each rank has."""
        return [rank if by_queries else 0 for rank in range(self.group.size)]

    def _exchange(self, labelled: bool, wanted: list[Entries]) -> Exchange:
        return Exchange.of(self.shares(labelled), wanted, self.group, self.device)


def share_of(whole: LiveTokens, group: Group, device: torch.device) -> LiveTokens:
    """What a rank of `group` runs on, on its device."""
    if group.size == 1:
        return whole.to(device)

    def own(listed: TokenList) -> TokenList:
        places = listed.places[Shares.even(len(listed.places), group.size).computed(group.rank)]
        return replace(listed, places=queued_copy(places, device), is_complete=False)

    shares, to_labelled = Shares.even(whole.tokens, group.size), None
    if whole.labelled_entries is not None:
        labelled = Shares.even(whole.labelled, group.size)
        wanted = [whole.labelled_entries.numpy()[labelled.computed(rank)] for rank in range(group.size)]
        to_labelled = Exchange.of(shares, wanted, group, device)
    return SharedTokens(
        *(own(whole.distinct), own(whole.scored), None, (), whole.order, whole.live_places),
        whole=whole,
        group=group,
        device=device,
        to_labelled=to_labelled,
        masks=tuple(SharedSegments(replace(x, device=device), shares, group, device) for x in whole.segments),
    )

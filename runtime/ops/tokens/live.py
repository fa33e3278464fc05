"""The tokens that a micro-batch runs on. The host lists them before the step, so the device is never asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dscc.runtime.ops.tokens.prefixes import Row, rows_by_prefix
from dscc.runtime.ops.tokens.reach import Reach, live_places
from dscc.runtime.ops.tokens.segments import Segments
from dscc.runtime.tensors.counts import queued_copy

WORTHWHILE = 1 / 32
"""The share of a list that must go for the copies to pay that shortening it takes."""


@dataclass(frozen=True)
class TokenList:
    """Some places of a micro-batch, which are numbered row by row."""

    places: Tensor
    """The place of each entry."""
    entries: Tensor
    """`[rows, length]`: the entry of each place. A dead place gets any, so that no op meets a made-up value there."""
    is_complete: bool
    """Whether it has every place, in order."""

    def to(self, device: torch.device) -> "TokenList":
        return replace(self, places=queued_copy(self.places, device), entries=queued_copy(self.entries, device))


@dataclass(frozen=True)
class LiveTokens:
    """What emitted code calls `live`. Neither list is ever empty."""

    distinct: TokenList
    """The places that the loss depends on. A prefix that rows share is there once."""
    scored: TokenList
    """The places that the loss reads itself."""
    labelled_entries: Tensor | None
    """Where in `distinct` those are. None if the two lists are one."""
    segments: tuple[Segments, ...]
    """For each reach, how attention under it divides `distinct`."""
    order: tuple[Row, ...]
    live_places: Tensor
    """`[rows, length]`, on the host."""
    costs: tuple[float, ...] | None = None
    """Each row's FLOPs, if the rows of a step may be regrouped."""
    fillers: Mapping[str, int] | None = None
    """What each entry of the batch that has places may be padded with, if a row may be made longer."""

    @property
    def tokens(self) -> int:
        return len(self.distinct.places)

    @property
    def labelled(self) -> int:
        return len(self.scored.places)

    @property
    def span(self) -> float:
        """The live places in a token's row, on average."""
        return float((self.own_tokens() * self.live_places.sum(1)).sum()) / self.tokens

    def own_tokens(self) -> Tensor:
        """How many entries of `distinct` each row adds. On the host only."""
        rows, length = self.live_places.shape
        return torch.bincount(self.distinct.places // length, minlength=rows)

    def to(self, device: torch.device) -> "LiveTokens":
        distinct = self.distinct.to(device)
        return replace(
            self,
            distinct=distinct,
            scored=distinct if self.scored is self.distinct else self.scored.to(device),
            labelled_entries=None if self.labelled_entries is None else queued_copy(self.labelled_entries, device),
            segments=tuple(replace(segments, device=device) for segments in self.segments),
        )


def list_tokens(
    labelled: Tensor,
    reaches: Sequence[Reach] = (),
    *,
    wanted: Tensor | None = None,
    inputs: Sequence[Tensor] | None = None,
) -> LiveTokens:
    """The tokens that the `labelled` places, and any others that are `wanted`, depend on through these mixers.

    With `inputs`, which are all that the model is given for each place, a prefix that rows share is listed once.
    """
    if not labelled.any():  # Every op still runs, and with it every collective.
        labelled = labelled.clone()
        labelled[0, 0] = True
    live = live_places(labelled if wanted is None else labelled | wanted, reaches)
    has_padding = any(mixer.keys is not None and not mixer.keys.all() for mixer in reaches)
    if not has_padding and (_is_dense(live) or _is_nearly(int(live.sum()), live.numel())):
        live = torch.ones_like(live)

    order = _order(live, reaches, inputs)
    places, entries = _listed(live.numpy(), order)
    is_shared = any(row.shared for row in order)
    distinct = _token_list(places, entries, is_complete=bool(live.all()) and not is_shared)
    segments = tuple(Segments(mixer, live.numpy(), entries, order) for mixer in reaches)
    if not is_shared and (_is_dense(labelled) or _is_nearly(int(labelled.sum()), len(places))):
        return LiveTokens(distinct, distinct, None, segments, order, live)
    scored = _token_list(*_listed(labelled.numpy(), _unshared(live)), is_complete=bool(labelled.all()))
    return LiveTokens(distinct, scored, distinct.entries.flatten()[scored.places], segments, order, live)


def weigh_rows(
    live: LiveTokens, *, token: float, label: float, pair: float, fillers: Mapping[str, int] | None = None
) -> LiveTokens:
    """`live` with its rows' costs, from the FLOPs of a token, of a labelled place, and of a query with a key."""
    rows, length = live.live_places.shape
    tokens, labels = live.own_tokens().double(), torch.bincount(live.scored.places // length, minlength=rows).double()
    costs = tokens * (token + pair * live.live_places.sum(1)) + label * labels
    return replace(live, costs=tuple(costs.tolist()), fillers=fillers)


def _is_nearly(count: int, total: int) -> bool:
    return count >= (1 - WORTHWHILE) * total


def _is_dense(places: Tensor) -> bool:
    """Whether it has all but each row's last, which predicts nothing."""
    return bool(places[:, :-1].all()) and places.size(1) > 1


def _unshared(live: Tensor) -> tuple[Row, ...]:
    return tuple(Row(number, 0) for number in range(len(live)))


def _order(live: Tensor, reaches: Sequence[Reach], inputs: Sequence[Tensor] | None) -> tuple[Row, ...]:
    """The rows as they are listed, each with the prefix that it shares."""
    if inputs is None or len(live) == 1 or not all(_reads_only_earlier(mixer, live) for mixer in reaches):
        return _unshared(live)
    by_place = [x.expand(*live.shape, *x.shape[2:]) for x in inputs]
    order = rows_by_prefix([*by_place, *(x for mixer in reaches for x in mixer.tensors), live])
    own = sum(int(live[row.number, row.shared :].sum()) for row in order)
    return _unshared(live) if _is_nearly(own, int(live.sum())) else tuple(order)


def _reads_only_earlier(mixer: Reach, live: Tensor) -> bool:
    return mixer.is_causal and not mixer.leaking_rows(live).any()


def _listed(live: NDArray[np.bool_], order: Sequence[Row]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The place of each entry, and the entry of each place, or -1 for a dead one."""
    entries, places, count, before = np.full(live.shape, -1), [], 0, 0
    for row, shared in order:
        own = np.flatnonzero(live[row, shared:]) + shared
        entries[row, :shared] = entries[before, :shared]
        entries[row, own] = np.arange(count, count + len(own))
        places.append(row * live.shape[1] + own)
        count, before = count + len(own), row
    return np.concatenate(places), entries


def _token_list(places: NDArray[np.int64], entries: NDArray[np.int64], *, is_complete: bool) -> TokenList:
    # Dead places are spread over the entries, or backward's atomic additions of their zeros would all queue at one.
    spread = np.arange(entries.size).reshape(entries.shape) % len(places)
    return TokenList(torch.from_numpy(places), torch.from_numpy(np.where(entries < 0, spread, entries)), is_complete)

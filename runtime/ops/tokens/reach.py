"""Which places of its row a mixer lets each place read, and so which places are live."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Reach:
    """A place reads only those that pass every test that is given. Each tensor is `[rows, length]`."""

    behind: int | None
    ahead: int | None
    """How many places it reads on each side. A causal mixer reads 0 ahead."""
    keys: Tensor | None
    """The places that can be read at all."""
    documents: tuple[Tensor, Tensor] | None
    """A number for each place as a query, and one as a key. The two must be equal."""
    positions: Tensor | None
    """What `behind` and `ahead` are measured in, if that gives another mask than the places' own order does."""
    leaks: bool
    """Whether a place that is left nothing to read reads its entire row, as under a finite additive mask."""

    @property
    def is_causal(self) -> bool:
        return self.ahead == 0 and self.positions is None

    @property
    def tensors(self) -> list[Tensor]:
        return [*([] if self.keys is None else [self.keys]), *(self.documents or ())]

    def read_by(self, places: Tensor) -> Tensor:
        """At least all that `places` read."""
        if self.is_causal:
            read = places.flip(1).cummax(1).values.flip(1)
        else:
            read = places.any(1, keepdim=True).expand_as(places)
        if self.keys is not None:
            read = read & self.keys
        return read | self.leaking_rows(places)[:, None]

    def leaking_rows(self, places: Tensor) -> Tensor:
        """The rows in which one of `places` may be left nothing to read. One that can read itself never is."""
        blind = torch.zeros_like(places)
        if self.leaks and self.keys is not None:
            blind |= ~self.keys
        if self.leaks and self.documents:
            blind |= self.documents[0] != self.documents[1]
        return (places & blind).any(1)


def reach(
    rows: int,
    length: int,
    *,
    behind: int | None = None,
    ahead: int | None = None,
    keys: Tensor | None = None,
    documents: Sequence[Tensor] | None = None,
    positions: Tensor | None = None,
    leaks: bool = False,
) -> Reach:
    """A `Reach`. The tensors may have further dims of size 1, and may have one row for all."""

    def by_place(x: Tensor) -> Tensor:
        return x.reshape(-1, length).expand(rows, length)

    numbers = (by_place(documents[0]), by_place(documents[1])) if documents else None
    if positions is not None:
        positions = None if _run_as_places(by_place(positions), numbers) else by_place(positions)
    return Reach(behind, ahead, None if keys is None else by_place(keys), numbers, positions, leaks)


def _run_as_places(positions: Tensor, documents: tuple[Tensor, Tensor] | None) -> bool:
    """Whether they rise by one from place to place, but where a document begins that the row has not had."""
    is_next = positions.diff() == 1
    if documents and torch.equal(*documents) and bool(((steps := documents[0].long().diff()) >= 0).all()):
        is_next |= steps > 0
    return bool(is_next.all())


def live_places(wanted: Tensor, reaches: Sequence[Reach]) -> Tensor:
    """The `wanted` places, and all that they depend on through any number of these mixers."""
    while True:
        live = wanted
        for mixer in reaches:
            live = live | mixer.read_by(live)
        if torch.equal(live, wanted):
            return live
        wanted = live

"""What the routers and other branches did in a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from dscc.runtime.rank.usage import Passage, input_gate, rows_gate


@dataclass(frozen=True)
class Routing:
    """What the routers did over the global batch. Layers are named by the paths of their modules."""

    balancing_loss: float
    """The routers' own terms of the loss, with their weights."""
    load: dict[str, list[int]]
    """How many tokens each expert of a layer got."""
    dropped: dict[str, int]
    """How many of a layer's routes found their expert full."""


class Tally:
    """This rank's counts, in one tensor on the device, so that counting waits for nothing."""

    def __init__(self, experts: Mapping[str, int], device: torch.device) -> None:
        sizes = [1, *(count + 1 for count in experts.values())]
        self.values = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
        self._balancing, *layers = self.values.split(sizes)
        self._layers = dict(zip(experts, layers, strict=True))
        self.passage = Passage()
        """Of the micro-batch whose forward pass is running."""
        self.metrics: dict[str, list[Tensor | float]] = {}
        """The terms that it has reported of each metric."""

    @_disable_dynamo
    def add_rows(self, path: str, number: int, rows: int) -> None:
        if not _recomputing():
            self.passage.report(rows_gate(path, number), rows > 0)

    @_disable_dynamo
    def watch_inputs(self, path: str, places: Sequence[int], entered: Tensor) -> None:
        """Has the door that made `entered` report which of a module's tensors get a gradient from its own code."""
        passage = Passage() if _recomputing() else self.passage

        def report(reached: Sequence[bool]) -> None:
            for place, is_open in zip(places, reached, strict=True):
                passage.report(input_gate(path, place), is_open)

        report([False] * len(places))
        door: Any = entered.grad_fn
        door.report = report

    @torch.no_grad()
    def add_load(self, path: str, counts: Tensor, routes: int | None) -> None:
        layer = self._layers.get(f"{path}#{len(counts)}", self._layers.get(path))
        if layer is not None and not _recomputing():
            layer[:-1] += counts
            if routes is not None:
                layer[-1] += routes - counts.sum()

    @torch.no_grad()
    def add_term(self, term: Tensor) -> None:
        if not _recomputing():
            self._balancing += term

    def read(self, totals: Tensor) -> Routing | None:
        """`totals` is the sum of the ranks' `values`."""
        if not self._layers:
            return None
        balancing, *layers = totals.cpu().split([1, *map(len, self._layers.values())])
        counts = dict(zip(self._layers, (layer.long().tolist() for layer in layers), strict=True))
        loads, dropped = {path: x[:-1] for path, x in counts.items()}, {path: x[-1] for path, x in counts.items()}
        return Routing(float(balancing), loads, dropped)


def _recomputing() -> bool:
    """Whether forward is running a second time, inside a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)

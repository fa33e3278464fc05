"""What a run reports of each source of a mixture."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from dscc.runtime.data.batches import Batches
from dscc.runtime.data.mixture import Mixture
from dscc.runtime.engine.engine import Engine
from dscc.runtime.spec.errors import DsccError

Report = dict[str, dict[str, float | None]]
"""By the name of a source, its `epoch`, and at some steps its `loss`."""
LOSS_EVERY = 20
"""In steps. Each time costs about the forward pass of one."""


@dataclass(frozen=True)
class Sources:
    """A step has one loss for all its rows, so a source's is measured apart, on the rows that it gives next."""

    data: Batches
    """With the lengths that the model has evaluation code for."""
    mixture: Mixture
    rows: int
    """How many of each are measured."""

    def report(self, engine: Engine, position: int, *, with_losses: bool) -> Report:
        """Every rank calls it."""
        epochs = self.mixture.epochs(position, self.data.held_out)
        report: Report = {name: {"epoch": epoch} for name, epoch in epochs.items()}
        for source, name in enumerate(self.mixture.names if with_losses else ()):
            try:
                loss = float(engine.eval_batch(self._upcoming(engine, source, position)))
            except DsccError:  # The step that takes those rows says what is wrong with them, and saves.
                loss = math.nan
            report[name]["loss"] = loss if math.isfinite(loss) else None
        return report

    def _upcoming(self, engine: Engine, source: int, position: int) -> Iterator[dict[str, Tensor]]:
        data, micro_batch = self.data, engine.config.values["train_micro_batch_size_per_gpu"]
        indices = self.mixture.upcoming(source, position, self.rows, data.held_out, (data.seed,))
        yield from data.share_of(indices, dp_rank=engine.dp_rank, dp_size=engine.dp_size, rows=micro_batch)

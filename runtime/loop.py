"""The training loop of `dscc train`."""

import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from dscc.runtime import report
from dscc.runtime.data import Batches
from dscc.runtime.engine import Engine
from dscc.runtime.errors import DsccError, RunError
from dscc.runtime.hosts import hosts
from dscc.runtime.rates import keeping_rates
from dscc.runtime.run_folder import RunFolder
from dscc.runtime.timeout import naming_timeouts


@dataclass(frozen=True)
class Saving:
    folder: RunFolder
    every: int | None
    keep: int
    resume: bool
    """Whether there is a checkpoint to start from."""
    state: Mapping[str, Any]
    """Goes into each checkpoint, beside the step and the position in the data."""


@dataclass(frozen=True)
class Evaluation:
    data: Batches
    """Its held-out rows are those evaluated."""
    every: int | None


@dataclass(frozen=True)
class Loop:
    data: Batches
    steps: int
    length: int | None
    flops: float
    """Of a step, for each device."""
    evaluation: Evaluation | None
    saving: Saving | None

    @naming_timeouts()
    def run(self, engine: Engine) -> int:
        """Train up to step `steps`. Returns the number of the signal that ended it sooner, or 0."""
        rows, micro = (engine.config.values[key] for key in ("train_batch_size", "train_micro_batch_size_per_gpu"))
        where = {"dp_rank": engine.dp_rank, "dp_size": engine.dp_size, "rows": micro}
        position, meter, stop = self._start(engine), report.Meter(rows, self.length, self.flops), 0
        with ExitStack() as stack:
            signals = stack.enter_context(_deferred_signals()) if self.saving else []
            reporters = self._reporters(engine, stack) if engine.rank == 0 else []
            while engine.global_step < self.steps and not stop:
                started, lr = time.perf_counter(), engine.lr
                loss = _step(engine, self.data.share(position, rows, **where))
                seconds, position, eval_loss = time.perf_counter() - started, position + rows, None
                if self.evaluation and self._is_due(engine, self.evaluation.every):
                    eval_loss = float(engine.eval_batch(self.evaluation.data.held_out_share(**where)))
                # A signal reaches the ranks at different moments, or only one of them.
                stop, memory = _largest(engine, max(signals, default=0), report.peak_memory(engine.device))
                metrics = meter.measure(engine, loss=loss, lr=lr, seconds=seconds, memory=memory, eval_loss=eval_loss)
                for tell in reporters:
                    tell(metrics)
                if self.saving and (stop or self._is_due(engine, self.saving.every)):
                    _save(engine, self.saving, position)
        return stop if engine.global_step < self.steps else 0

    def _start(self, engine: Engine) -> int:
        """Load the checkpoint, if there is one, and return the position in the data."""
        saving = self.saving
        _require_agreement([self.data.rows.identity, self.data.seed, self.steps, saving and saving.resume])
        position = 0
        if saving and saving.resume:
            with keeping_rates(engine):
                position = engine.load_checkpoint(saving.folder.path)["position"]
        with hosts().patiently():
            if saving and engine.rank == 0:
                saving.folder.begin(engine.global_step, engine.config.values)
        return int(position)

    def _reporters(self, engine: Engine, stack: ExitStack) -> list[Callable[[report.Metrics], None]]:
        show = stack.enter_context(report.display(engine.global_step, self.steps))
        return [*([self.saving.folder.log] if self.saving else []), show, lambda x: report.monitor(engine, x)]

    def _is_due(self, engine: Engine, every: int | None) -> bool:
        return engine.global_step == self.steps or (every is not None and engine.global_step % every == 0)


def _step(engine: Engine, batches: Iterator[Mapping[str, Any]]) -> float:
    step = engine.global_step + 1
    try:
        loss = float(engine.train_batch(batches))
    except RunError as error:
        raise RunError(f"at step {step}, {error}") from error
    except DsccError as error:
        raise DsccError(f"at step {step}, {error}") from error
    if not math.isfinite(loss):
        raise RunError(f"at step {step}, the loss is {loss}")
    return loss


def _save(engine: Engine, saving: Saving, position: int) -> None:
    with hosts().patiently():
        if engine.rank == 0:
            saving.folder.settle()
    state = {**saving.state, "step": engine.global_step, "position": position}
    engine.save_checkpoint(saving.folder.path, state, keep=saving.keep)
    if engine.rank == 0:
        report.say(f"saved step {engine.global_step} in {saving.folder.path}")


def _largest(engine: Engine, *values: int) -> list[int]:
    """Each value's maximum over the ranks."""
    largest = torch.tensor(values, device=engine.device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.tolist()


def _require_agreement(facts: list[Any]) -> None:
    everyones = hosts().share(facts)
    for name, seen in zip(("data", "--seed", "--steps", "checkpoint"), zip(*everyones, strict=True), strict=True):
        if other := next((rank for rank, value in enumerate(seen) if value != seen[0]), 0):
            raise DsccError(
                f"rank {other} and rank 0 differ in their {name}",
                "give every host the same command and data, and an --out that all of them share",
            )


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """The requests to end that have come. A second Ctrl-C ends the process at once, even inside a collective."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

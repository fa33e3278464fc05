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

from dscc.runtime.comm.hosts import hosts
from dscc.runtime.data.batches import Batches
from dscc.runtime.data.rows import Synthetic
from dscc.runtime.engine.engine import Engine
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.spec.terminal import say
from dscc.runtime.system.signals import catching
from dscc.runtime.system.timeout import naming_timeouts
from dscc.runtime.train import report
from dscc.runtime.train.learning_rate import keeping_settings
from dscc.runtime.train.run_folder import RunFolder
from dscc.runtime.train.trackers import Tracking


@dataclass(frozen=True)
class Saving:
    folder: RunFolder
    steps: int | None
    seconds: float | None
    """A checkpoint is due after so many steps, or so many seconds. With neither, the folder gets only the metrics."""
    keep: int
    resume: bool
    """Whether there is a checkpoint to start from."""
    state: Mapping[str, Any]
    """Goes into each checkpoint, beside the step and the position in the data."""

    @property
    def has_checkpoints(self) -> bool:
        return self.steps is not None or self.seconds is not None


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
    """The tokens in the longest row."""
    evaluation: Evaluation | None
    saving: Saving | None
    tracking: Tracking | None = None

    @naming_timeouts()
    def run(self, engine: Engine) -> int:
        """Train up to step `steps`. Returns the number of the signal that ended it sooner, or 0."""
        rows, micro = (engine.config.values[key] for key in ("train_batch_size", "train_micro_batch_size_per_gpu"))
        where = {"dp_rank": engine.dp_rank, "dp_size": engine.dp_size, "rows": micro}
        position, meter, stop = self._start(engine), report.Meter(dist.get_world_size()), 0
        saving = self.saving if self.saving and self.saving.has_checkpoints else None
        saved_step, saved_at = engine.global_step, time.monotonic()
        epoch_size = epoch_rows(self.data)
        with ExitStack() as stack:
            signals = stack.enter_context(_deferred_signals()) if saving else []
            with hosts().patiently():  # A tracker may take long to reach its server.
                reporters = self._reporters(engine, stack) if engine.rank == 0 else []
            while engine.global_step < self.steps and not stop:
                padding = [0] * engine.dp_size
                batches = _counting_padding(self.data.share(position, rows, **where), padding, engine.dp_rank)
                started, lr = time.perf_counter(), engine.lr
                try:
                    loss = _step(engine, batches)
                except DsccError:  # All ranks have refused the batch, and the steps before it are good.
                    if saving and engine.global_step > saved_step:
                        _save(engine, saving, position)
                    raise
                seconds, position, eval_loss = time.perf_counter() - started, position + rows, None
                reported = engine.metrics
                if self.evaluation and self._is_due(engine, self.evaluation.every):
                    eval_loss = float(engine.eval_batch(self.evaluation.data.held_out_share(**where)))
                    reported |= {f"eval_{name}": x for name, x in engine.metrics.items()}
                # A signal reaches the ranks at different moments, or only one of them, and their clocks differ.
                is_late = bool(saving and saving.seconds is not None and time.monotonic() - saved_at >= saving.seconds)
                stop, late, memory, *padding = _largest(
                    engine, max(signals, default=0), is_late, report.peak_memory(engine.device), *padding
                )
                epoch = epoch_size and position / epoch_size
                samples, tokens = self._amount(position - rows, rows, sum(padding))
                metrics = meter.measure(
                    engine,
                    samples=samples,
                    tokens=tokens,
                    epoch=epoch,
                    loss=loss,
                    lr=lr,
                    seconds=seconds,
                    memory=memory,
                    eval_loss=eval_loss,
                    reported=reported,
                )
                for tell in reporters:
                    tell(metrics)
                if saving and (stop or late or self._is_due(engine, saving.steps)):
                    _save(engine, saving, position)
                    saved_step, saved_at = engine.global_step, time.monotonic()
        return stop if engine.global_step < self.steps else 0

    def _amount(self, position: int, rows: int, padding: int) -> tuple[int, int | None]:
        """A step's samples and tokens. The `padding` of their masks is all that is known of a data set's tensors."""
        return self.data.amount(position, rows) or (rows, self.length and rows * self.length - padding)

    def _start(self, engine: Engine) -> int:
        """Load the checkpoint, if there is one, and return the position in the data."""
        saving = self.saving
        _require_agreement([self.data.rows.identity, self.data.seed, self.steps, saving and saving.resume])
        position = 0
        if saving and saving.resume:
            with keeping_settings(engine):
                position = engine.load_checkpoint(saving.folder.path)["position"]
        with hosts().patiently():
            if saving and engine.rank == 0:
                saving.folder.begin(engine.global_step, engine.config.values)
        if saving and saving.has_checkpoints:
            _require_shared(saving.folder)
            every = saving.steps or self.steps
            due = {self.steps, *range((engine.global_step // every + 1) * every, self.steps, every)}
            engine.rehearse_checkpoint(saving.folder.path, dict(saving.state), steps=due)
        return int(position)

    def _reporters(self, engine: Engine, stack: ExitStack) -> list[Callable[[report.Metrics], None]]:
        reporters: list[Callable[[report.Metrics], None]] = [self.saving.folder.log] if self.saving else []
        if self.saving and self.tracking:
            track = stack.enter_context(self.tracking.started(self.saving.folder, engine.global_step))
            reporters.append(lambda metrics: track(report.scalars(metrics), metrics["step"]))
        show = stack.enter_context(report.display(engine.global_step, self.steps))
        return [*reporters, show, lambda metrics: report.monitor(engine, metrics)]

    def _is_due(self, engine: Engine, every: int | None) -> bool:
        return engine.global_step == self.steps or (every is not None and engine.global_step % every == 0)


def epoch_rows(data: Batches) -> int | None:
    """The rows in an epoch, or None for synthetic tokens, which never end."""
    return None if isinstance(data.rows, Synthetic) else data.rows.count - data.held_out


def _counting_padding(
    batches: Iterator[dict[str, torch.Tensor]], padding: list[int], dp_rank: int
) -> Iterator[dict[str, torch.Tensor]]:
    """`batches`, whose masked places are added to this rank's entry of `padding` as they are drawn."""
    for batch in batches:
        mask = batch.get("attention_mask")
        if mask is not None and mask.ndim == 2:
            padding[dp_rank] += int((mask == 0).sum())
        yield batch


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
        say(f"saved step {engine.global_step} in {saving.folder.path}")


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


def _require_shared(folder: RunFolder) -> None:
    """Now, as the first save may be half an hour away."""
    seen = hosts().share(folder.has_begun())
    if not all(seen):
        raise DsccError(
            f"rank {seen.index(False)} does not see {folder.path}, so no checkpoint could be saved",
            "give an --out that all hosts share, or --no-save for a trial",
        )


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """The requests to end that have come. A second Ctrl-C ends the process at once, even inside a collective."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    with catching(note):
        yield received

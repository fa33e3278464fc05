"""The training loop of `dscc train`."""

import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from dscc.runtime.comm.hosts import hosts
from dscc.runtime.data.batches import Batches
from dscc.runtime.data.skipping import show_span
from dscc.runtime.engine.engine import Engine
from dscc.runtime.spec.errors import DsccError, NonFiniteError, RunError
from dscc.runtime.spec.terminal import say
from dscc.runtime.system.signals import catching
from dscc.runtime.system.timeout import naming_timeouts
from dscc.runtime.train import report
from dscc.runtime.train.profile import Profiler
from dscc.runtime.train.progress import End, Progress
from dscc.runtime.train.saving import Saver, Saving
from dscc.runtime.train.sources import LOSS_EVERY, Sources
from dscc.runtime.train.trackers import Tracking


@dataclass(frozen=True)
class Evaluation:
    data: Batches
    """Its held-out rows are those evaluated."""
    every: int | None


@dataclass(frozen=True)
class Loop:
    data: Batches
    start: Progress
    end: End
    length: int | None
    """The tokens in the longest row."""
    evaluation: Evaluation | None
    skip_bad_steps: int
    """How many steps in a row may be skipped because they are not finite."""
    profiled: range = range(0)
    saving: Saving | None = None
    tracking: Tracking | None = None
    sources: Sources | None = None

    @naming_timeouts()
    def run(self, engine: Engine) -> int:
        """Train up to the `end`. Returns the number of the signal that ended it sooner, or 0."""
        _require_agreement(self)
        saver = Saver(engine, self.saving, self.data, self.start, self.end)
        with ExitStack() as stack:
            signals = stack.enter_context(_deferred_signals()) if saver.saves else []
            with hosts().patiently():  # A tracker may take long to reach its server.
                reporters = self._reporters(engine, stack) if engine.rank == 0 else []
            return _Run(self, engine, saver, signals, reporters).train()

    def _reporters(self, engine: Engine, stack: ExitStack) -> list[report.Reporter]:
        reporters: list[report.Reporter] = [self.saving.folder.log] if self.saving else []
        if self.saving and self.tracking:
            track = stack.enter_context(self.tracking.started(self.saving.folder, engine.global_step))
            reporters.append(lambda metrics: track(report.scalars(metrics), metrics["step"]))
        show = stack.enter_context(report.display(engine.global_step, self.end.step))
        return [*reporters, show, lambda metrics: report.monitor(engine, metrics)]


class _Run:
    """A loop under way on one rank."""

    def __init__(
        self, loop: Loop, engine: Engine, saver: Saver, signals: list[int], reporters: list[report.Reporter]
    ) -> None:
        self._loop, self._engine, self._saver, self._signals, self._reporters = loop, engine, saver, signals, reporters
        config = engine.config.values
        self._rows, micro = config["train_batch_size"], config["train_micro_batch_size_per_gpu"]
        self._where = {"dp_rank": engine.dp_rank, "dp_size": engine.dp_size, "rows": micro}
        self._meter = report.Meter(dist.get_world_size())
        self._profiler = Profiler(loop.profiled, loop.saving.folder if loop.saving else None, engine.rank)
        self._progress, self._stop = loop.start, 0

    def train(self) -> int:
        position, bad_steps = self._progress.position, 0
        while not self._is_over and not self._stop:
            span = self._loop.data.skips.covering(position, self._rows)
            try:
                self._step(span, bad_steps)
                bad_steps = 0
            except NonFiniteError as error:
                bad_steps += 1
                self._skip_or_raise(error, span, bad_steps)
            position = span.stop
        self._profiler.write()
        self._saver.finish(self._progress)
        return 0 if self._is_over else self._stop

    @property
    def _is_over(self) -> bool:
        return self._loop.end.is_reached(self._progress)

    def _step(self, span: range, bad_steps: int) -> None:
        """Trains on the rows of `span`, which follow so many `bad_steps`. It evaluates, reports and saves."""
        loop, engine, rows = self._loop, self._engine, self._rows
        padding = [0] * engine.dp_size
        batches = _counting_padding(loop.data.share(span.start, rows, **self._where), padding, engine.dp_rank)
        with self._profiler.step(engine.global_step + 1):
            started, lr = time.perf_counter(), engine.lr
            loss = self._train_batch(batches, span)
            seconds, reported = time.perf_counter() - started, engine.metrics
        self._profiler.write(next_step=engine.global_step + 1)
        is_late, memory, *padding = self._agree(self._saver.is_late(), report.peak_memory(engine.device), *padding)
        # The padding of their masks is all that is known of a data set's tensors.
        samples, tokens = loop.data.amount(span.start, rows) or (
            rows,
            loop.length and rows * loop.length - sum(padding),
        )
        self._progress = self._progress.after(span, rows, tokens, bad_steps)
        eval_loss = None
        if loop.evaluation and self._is_due(loop.evaluation.every):
            eval_loss = float(engine.eval_batch(loop.evaluation.data.held_out_share(**self._where)))
            reported |= {f"eval_{name}": x for name, x in engine.metrics.items()}
            is_late, memory = self._agree(self._saver.is_late(), report.peak_memory(engine.device))
        epoch_size = loop.data.epoch_rows
        metrics = self._meter.measure(
            engine,
            self._progress,
            rows=span,
            samples=samples,
            tokens=tokens,
            epoch=epoch_size and span.stop / epoch_size,
            loss=loss,
            lr=lr,
            seconds=seconds,
            memory=memory,
            eval_loss=eval_loss,
            reported=reported,
        )
        if loop.sources:
            with_losses = self._is_due(LOSS_EVERY) or self._progress.step == 1 or eval_loss is not None
            metrics["sources"] = loop.sources.report(engine, span.stop, with_losses=with_losses)
        for tell in self._reporters:
            tell(metrics)
        if not self._is_over and not self._stop:
            self._saver.after_step(self._progress, is_late=bool(is_late))

    def _train_batch(self, batches: Iterator[dict[str, torch.Tensor]], span: range) -> float:
        step = self._engine.global_step + 1
        try:
            return float(self._engine.train_batch(batches))
        except NonFiniteError:
            raise
        except RunError as error:
            raise RunError(f"at step {step}, {error}") from error
        except DsccError as error:  # All ranks have refused the batch, and the steps before it are good.
            self._profiler.write()
            self._saver.finish(self._progress)
            raise DsccError(f"at step {step}, {error}\n  {self._way_past(span)}") from error

    def _skip_or_raise(self, error: NonFiniteError, span: range, bad_steps: int) -> None:
        allowed = self._loop.skip_bad_steps
        if bad_steps <= allowed:
            if self._engine.rank == 0:
                say(f"{error}; skipped the rows {show_span(span)} ({bad_steps} of up to {allowed} steps in a row)")
            self._agree()
            return
        lines = [f"at {error}", self._way_past(span)]
        if allowed:
            lines.append(f"that makes {bad_steps} such steps in a row, and --skip-bad-steps allows {allowed}")
        else:
            lines.append("to skip such steps as they come, add --skip-bad-steps N")
        self._profiler.write()
        try:
            self._saver.finish(self._progress, prune=False)  # The weights may have diverged, and be of no use.
        except RunError as failure:
            lines.append(str(failure))
        raise NonFiniteError("\n  ".join(lines)) from error

    def _agree(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks. It also settles whether to stop, as a signal may reach only one."""
        largest = torch.tensor([max(self._signals, default=0), *values], device=self._engine.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        self._stop, *others = largest.tolist()
        return others

    def _way_past(self, span: range) -> str:
        """From the last step that was taken, as no checkpoint has what was skipped since."""
        return f"to leave its rows out, add --skip-rows {show_span(range(self._progress.position, span.stop))}"

    def _is_due(self, every: int | None) -> bool:
        return self._is_over or (every is not None and self._progress.step % every == 0)


def masked_places(batch: Mapping[str, torch.Tensor]) -> int:
    mask = batch.get("attention_mask")
    return int((mask == 0).sum()) if mask is not None and mask.ndim == 2 else 0


def _counting_padding(
    batches: Iterator[dict[str, torch.Tensor]], padding: list[int], dp_rank: int
) -> Iterator[dict[str, torch.Tensor]]:
    """`batches`, whose masked places are added to this rank's entry of `padding` as they are drawn."""
    for batch in batches:
        padding[dp_rank] += masked_places(batch)
        yield batch


def _require_agreement(loop: Loop) -> None:
    facts = {
        "data": loop.data.rows.identity,
        "--seed": loop.data.seed,
        "checkpoint": (loop.start, loop.saving and loop.saving.resume),
        "--skip-rows": loop.data.skips,
        "--steps": loop.end,
        "--skip-bad-steps": loop.skip_bad_steps,
        "--profile": loop.profiled,
    }
    everyones = hosts().share(facts)
    for name, first in everyones[0].items():
        if other := next((rank for rank, theirs in enumerate(everyones) if theirs[name] != first), 0):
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

    with catching(note):
        yield received

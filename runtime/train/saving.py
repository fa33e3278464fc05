"""When `dscc train` saves, and how it starts from a checkpoint."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dscc.runtime.comm.hosts import hosts
from dscc.runtime.data.batches import Batches
from dscc.runtime.engine.engine import Engine
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.terminal import say
from dscc.runtime.train.learning_rate import keeping_settings
from dscc.runtime.train.progress import End, Progress
from dscc.runtime.train.run_folder import RunFolder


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
    """Goes into each checkpoint, beside the run's progress."""
    new_schedule: bool
    """Whether the learning rate has a schedule, and had none until that checkpoint."""

    @property
    def has_checkpoints(self) -> bool:
        return self.steps is not None or self.seconds is not None


class Saver:
    """Every rank calls each method. Training waits only for the last save of a run."""

    def __init__(self, engine: Engine, saving: Saving | None, data: Batches, start: Progress, end: End) -> None:
        """Loads the checkpoint, if there is one, and rehearses a save."""
        if saving:
            _begin(engine, saving, end)
        self._engine, self._saving = engine, saving if saving and saving.has_checkpoints else None
        self._step, self._time = start.step, time.monotonic()
        """Of the last save that has begun."""
        self._data, self._is_under_way = data, False

    @property
    def saves(self) -> bool:
        return self._saving is not None

    def is_late(self) -> bool:
        """Whether a save is due by this rank's clock."""
        seconds = self._saving.seconds if self._saving else None
        return seconds is not None and time.monotonic() - self._time >= seconds

    def after_step(self, progress: Progress, *, is_late: bool) -> None:
        saving = self._saving
        self._settle(wait=False)
        if saving and (is_late or (saving.steps and progress.step % saving.steps == 0)):
            self._save(saving, progress, saving.keep, wait=False)

    def finish(self, progress: Progress, *, prune: bool = True) -> None:
        """Returns once all steps that were taken are on the disk."""
        if self._saving and progress.step > self._step:
            self._save(self._saving, progress, self._saving.keep if prune else None, wait=True)
        self._settle(wait=True)

    def _save(self, saving: Saving, progress: Progress, keep: int | None, *, wait: bool) -> None:
        self._settle(wait=True)
        with hosts().patiently():
            if self._engine.rank == 0:
                saving.folder.settle()
        state = {**saving.state, **asdict(progress), "checksums": self._data.checksums(progress.position)}
        self._engine.save_checkpoint(saving.folder.path, state, keep=keep, wait=wait)
        self._step, self._time, self._is_under_way = progress.step, time.monotonic(), True

    def _settle(self, *, wait: bool) -> None:
        if self._saving and self._is_under_way and self._engine.settle_checkpoint(wait=wait):
            self._is_under_way = False
            if self._engine.rank == 0:
                say(f"saved step {self._step} in {self._saving.folder.path}")


def _begin(engine: Engine, saving: Saving, end: End) -> None:
    if saving.resume:
        with keeping_settings(engine, new_schedule=saving.new_schedule):
            engine.load_checkpoint(saving.folder.path)
    with hosts().patiently():
        if engine.rank == 0:
            saving.folder.begin(engine.global_step, engine.config.values)
    if saving.has_checkpoints:
        _require_shared(saving.folder)
        every = saving.steps or end.step
        due = {end.step, *range((engine.global_step // every + 1) * every, end.step, every)}
        engine.rehearse_checkpoint(saving.folder.path, dict(saving.state), steps=due)


def _require_shared(folder: RunFolder) -> None:
    """Now, as the first save may be half an hour away."""
    seen = hosts().share(folder.has_begun())
    if not all(seen):
        raise DsccError(
            f"rank {seen.index(False)} does not see {folder.path}, so no checkpoint could be saved",
            "give an --out that all hosts share, or --no-save for a trial",
        )

"""`--report-to`: a run's metrics in TensorBoard, Weights & Biases or MLflow. Each is set up by its own variables.

DeepSpeed's monitors have no MLflow, and begin a new run of W&B at each resume.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from dscc.runtime.spec.credentials import without_credentials
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.terminal import say

if TYPE_CHECKING:
    from dscc.runtime.train.run_folder import RunFolder

Track = Callable[[dict[str, float], int], None]
"""Takes the numbers of a step, and the step."""


@contextmanager
def _tensorboard(folder: "RunFolder", step: int, options: dict[str, Any]) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    # The steps after the checkpoint are about to be taken again.
    with SummaryWriter(str(folder.path / "tensorboard"), purge_step=step + 1) as writer:

        def track(scalars: dict[str, float], step: int) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield track


@contextmanager
def _wandb(folder: "RunFolder", step: int, options: dict[str, Any]) -> Iterator[Track]:
    import wandb

    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "dscc"),
        name=os.environ.get("WANDB_NAME", folder.path.absolute().name),
        dir=os.environ.get("WANDB_DIR", folder.path),
        id=folder.tracker_ids().get("wandb") if step else None,
        resume="allow",
        config=options,
    ) as run:
        folder.keep_tracker_id("wandb", run.id)
        yield lambda scalars, step: run.log(scalars, step=step, commit=True)


@contextmanager
def _mlflow(folder: "RunFolder", step: int, options: dict[str, Any]) -> Iterator[Track]:
    import mlflow

    earlier = folder.tracker_ids().get("mlflow") if step else None
    with mlflow.start_run(run_id=earlier, run_name=folder.path.absolute().name) as run:
        folder.keep_tracker_id("mlflow", run.info.run_id)
        if not run.data.params:  # They can be written only once.
            mlflow.log_params(options)

        def track(scalars: dict[str, float], step: int) -> None:
            mlflow.log_metrics(scalars, step=step, synchronous=False)

        try:
            yield track
        finally:
            mlflow.flush_async_logging()


TRACKERS: dict[str, Callable[["RunFolder", int, dict[str, Any]], AbstractContextManager[Track]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
    "mlflow": _mlflow,
}
"""By the name of their package."""


def tracker_names(given: Iterable[str]) -> tuple[str, ...]:
    """The trackers that `--report-to` names. Each of its values may have several, with commas between them."""
    names = tuple(dict.fromkeys(name.strip().lower() for text in given for name in text.split(",")))
    if names == ("none",):
        return ()
    for name in names:
        if name not in TRACKERS:
            known = ", ".join(TRACKERS)
            raise DsccError(f"--report-to does not know {name!r}", f"it takes any of {known}; or none alone")
    return names


def require_trackers(names: Iterable[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise DsccError(f"--report-to {name} needs that package", f"pip install {name}, or give --report-to none")


@dataclass(frozen=True)
class Tracking:
    names: tuple[str, ...]
    options: Mapping[str, Any]
    """Those of the run, which a tracker shows beside its curves."""

    @contextmanager
    def started(self, folder: "RunFolder", step: int) -> Iterator[Track]:
        """Starts the trackers for the steps after `step`. One that fails later is left behind, and the run goes on."""
        options, tracks = without_credentials(dict(self.options)), dict[str, Track]()

        def track(scalars: dict[str, float], step: int) -> None:
            for name in list(tracks):
                try:
                    tracks[name](scalars, step)
                except Exception as error:  # Each has errors of its own, and so has its HTTP client.
                    del tracks[name]
                    say(f"{name} gets no metrics from step {step} on: {_cause(error)}", file=sys.stderr)

        with ExitStack() as stack:
            for name in self.names:
                try:
                    tracks[name] = stack.enter_context(TRACKERS[name](folder, step, options))
                except Exception as error:
                    raise DsccError(f"cannot report to {name}", _cause(error), "or give --report-to none") from error
            yield track


def _cause(error: Exception) -> str:
    return without_credentials(str(error).strip()) or type(error).__name__

"""The options of `dscc train`."""

from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from dscc.cli.options import DataOptions, DeviceOptions, ModelOptions, PlanText, data_option, in_panel, spelled
from dscc.runtime.spec import limits
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.init import Init
from dscc.runtime.train.trackers import TRACKERS, tracker_names


class Decay(StrEnum):
    linear = "linear"
    cosine = "cosine"


_recipe, _evaluation, _run = (partial(in_panel, panel) for panel in ("Recipe", "Evaluation", "The run"))


def train(
    *,
    plan: PlanText = None,
    data: DataOptions,
    batch: Annotated[
        int | None, data_option("Rows in a step, over all ranks.", min=1, max=limits.ROWS, default="8")
    ] = None,
    micro_batch: Annotated[int | None, data_option("Rows in one forward pass.", min=1, max=limits.MICRO_ROWS)] = None,
    seed: Annotated[
        int | None, data_option("Fixes the data, the initial weights and dropout.", min=0, max=2**32 - 1, default="0")
    ] = None,
    init: Annotated[
        Init | None, _recipe("Draw new weights from one stream, or faster, with a seed for each.", default="serial")
    ] = None,
    steps: Annotated[int | None, _recipe("The step to end at, also on a resume.", min=1, default="20")] = None,
    epochs: Annotated[float | None, _recipe("End after so many passes over the data, in place of --steps.")] = None,
    lr: Annotated[float | None, _recipe("The learning rate.", min=0, default="1e-4")] = None,
    weight_decay: Annotated[float | None, _recipe("For all but biases and norms.", min=0, default="0")] = None,
    warmup: Annotated[int | None, _recipe("Steps over which the rate rises.", min=0)] = None,
    decay: Annotated[Decay | None, _recipe("How the rate then falls to 0.")] = None,
    decay_steps: Annotated[int | None, _recipe("The step at which it has.", min=1, default="--steps")] = None,
    ds_config: Annotated[Path | None, _recipe("A DeepSpeed config.")] = None,
    eval_every: Annotated[int | None, _evaluation("Evaluate every N steps, and at the last.", min=1)] = None,
    eval_data: Annotated[
        list[str] | None, _evaluation("Given as --data is.", metavar="D", default="rows held out of --data")
    ] = None,
    eval_rows: Annotated[
        int | None, _evaluation("How many rows to evaluate on.", min=1, max=limits.ROWS, default="up to 256")
    ] = None,
    out: Annotated[Path | None, _run("A folder for checkpoints and metrics.", default="a new one in runs/")] = None,
    no_save: Annotated[bool, _run("Save no checkpoint, for a trial.", "--no-save")] = False,
    save_every: Annotated[int | None, _run("Save every N steps, and at the last.", min=1, default="30 minutes")] = None,
    keep: Annotated[int | None, _run("How many checkpoints to keep.", min=1, default="3")] = None,
    resume: Annotated[bool, _run("Go on from the newest checkpoint, under any plan.", "--resume")] = False,
    report_to: Annotated[
        list[str] | None, _run(f"Send the metrics to {', '.join(TRACKERS)}, or none.", metavar="NAME")
    ] = None,
    timeout: Annotated[int | None, _run("Seconds that a rank waits for the others.", min=1, default="600")] = None,
    model: ModelOptions,
    devices: DeviceOptions,
) -> None:
    """Train on local ranks, or on those that torchrun, deepspeed, srun or mpirun started."""
    request = model.request(plan)
    if steps and epochs is not None:
        raise DsccError("--steps and --epochs both say where the run ends", "drop one")
    settings = replace(
        data.settings(),
        steps=steps,
        epochs=epochs,
        batch=batch,
        micro_batch=micro_batch,
        seed=seed,
        init=init.value if init else None,
        lr=lr,
        weight_decay=weight_decay,
        warmup=warmup,
        decay=decay.value if decay else None,
        decay_steps=decay_steps,
        config=ds_config,
        eval_data=spelled("--eval-data", eval_data),
        eval_every=eval_every,
        eval_rows=eval_rows,
        out=out,
        no_save=no_save,
        save_every=save_every,
        keep=keep,
        resume=resume,
        report_to=tracker_names(report_to) if report_to else None,
        timeout=timeout,
    )
    target = replace(devices.target(), here=True).only_for(request)
    from dscc.commands.train.run import run

    run(request, settings, target)

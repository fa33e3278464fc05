"""The options of `dscc verify`."""

from dataclasses import replace
from typing import Annotated

import typer

from dscc.cli.errors import FAILED
from dscc.cli.options import DeviceOptions, Length, ModelOptions, PlanText


def verify(
    *,
    plan: PlanText = None,
    steps: Annotated[int, typer.Option(min=1, help="The step to end at.")] = 3,
    seq_len: Length = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes the data and the initial weights.")] = 0,
    model: ModelOptions,
    devices: DeviceOptions,
) -> None:
    """Train a few steps beside the original, and compare the loss, the gradient norm and every gradient."""
    request = model.request(plan)
    target = replace(devices.target(), here=True).only_for(request)
    from dscc.commands.plan.run import settled
    from dscc.commands.verify.run import run

    request, _ = settled(request, replace(target, length=seq_len))
    if not run(request, steps=steps, length=seq_len, seed=seed):
        raise typer.Exit(FAILED)

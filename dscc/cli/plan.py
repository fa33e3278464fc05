"""The options of `dscc plan`."""

from dataclasses import replace
from typing import Annotated

import typer

from dscc.cli.options import DeviceOptions, Json, Length, MicroRows, ModelOptions, Rows


def plan(
    *,
    devices: DeviceOptions,
    seq_len: Length = None,
    batch: Rows = None,
    micro_batch: MicroRows = None,
    measure: Annotated[int | None, typer.Option(min=1, metavar="K", help="Time the best K on this machine.")] = None,
    as_json: Json = False,
    model: ModelOptions,
) -> None:
    """Rank the plans for some devices by predicted step time, and print the command that runs the best."""
    request = model.request(None)
    target = replace(devices.target(), length=seq_len, batch=batch, micro_batch=micro_batch, here=bool(measure))
    from dscc.commands.plan.run import run

    run(request, target, measure=measure, as_json=as_json)

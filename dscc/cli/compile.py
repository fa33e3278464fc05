"""The options of `dscc compile`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dscc.cli.options import DeviceOptions, ModelOptions, PlanText, planning_option
from dscc.compiler.capture.collector import uncollected
from dscc.runtime.spec import limits


def compile(
    *,
    plan: PlanText = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", show_default="build/NAME-PLAN")] = None,
    dump_graphs: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the graph after each pass.")] = None,
    model: ModelOptions,
    devices: DeviceOptions,
    seq_len: Annotated[int | None, planning_option(min=1, max=limits.TOKENS, help="Tokens in a row.")] = None,
    batch: Annotated[
        int | None, planning_option(min=1, max=limits.ROWS, help="Rows in a step, over all ranks.")
    ] = None,
) -> None:
    """Write the program, and print what was sharded, cut and replicated."""
    request = model.request(plan)
    target = replace(devices.target(), length=seq_len, batch=batch).only_for(request)
    with uncollected(lasting=True):
        from dscc.commands.compile import run
        from dscc.commands.plan.run import settled

        request, _ = settled(request, target)
        run(request, output, dump_graphs)

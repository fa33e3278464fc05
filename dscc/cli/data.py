"""The options of `dscc data`."""

from typing import Annotated

import typer

from dscc.cli.options import Args, DataOptions, Json, Model
from dscc.commands.request import Request


def data(
    *,
    model: Model,
    data: DataOptions,
    rows: Annotated[
        int | None, typer.Option(min=0, help="How many to show.", show_default="3; all with --json")
    ] = None,
    as_json: Json = False,
    arg: Args = None,
) -> None:
    """Show rows as training gets them, with the tokens that are trained, and count them."""
    request, settings = Request(model, args=tuple(arg or ())), data.settings()
    from dscc.commands.data import run

    run(request, settings, rows=rows, as_json=as_json)

"""The command line, with a file for each command's options. Nothing here imports torch until a command runs."""

import atexit
import gc
from importlib.metadata import version
from typing import Annotated

import typer

from dscc.cli import compile, data, explain, export, plan, train, verify
from dscc.cli.command import as_command
from dscc.cli.parsing import Command

COMMANDS = (compile.compile, plan.plan, explain.explain, verify.verify, train.train, data.data, export.export)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for function in COMMANDS:
    app.command(cls=Command)(as_command(function))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dscc {version('dscc')}")
        raise typer.Exit


@app.callback()
def dscc(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
    # The deepspeed launcher puts this ahead of all other arguments.
    local_rank: Annotated[int | None, typer.Option("--local_rank", hidden=True)] = None,
) -> None:
    """Compile an unmodified PyTorch model for many ranks, and train it on DeepSpeed."""


def main() -> None:
    atexit.register(gc.freeze)  # The last collections would walk all of torch's objects, for a second or more.
    app(prog_name="dscc")

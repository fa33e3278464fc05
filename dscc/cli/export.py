"""The options of `dscc export`."""

from pathlib import Path
from typing import Annotated

import typer

from dscc.cli.options import Dtype


def export(
    run: Annotated[Path, typer.Argument(help="The folder of a run, as given to train's --out.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder to write.")],
    dtype: Annotated[Dtype | None, typer.Option(help="What to write in.", show_default="the training dtype")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge LoRA adapters into the weights.")] = False,
    module: Annotated[
        str | None, typer.Option(metavar="PATH", help="Write only this part of the model, such as policy.")
    ] = None,
    average: Annotated[int, typer.Option(metavar="N", min=1, help="Write the mean of the last N checkpoints.")] = 1,
) -> None:
    """Write a run's newest checkpoint as safetensors, under the model's original names."""
    from dscc.commands.export import run as exporting

    exporting.run(run, output, dtype.value if dtype else None, merge, module, average)

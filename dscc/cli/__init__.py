"""The command line. Nothing here imports torch."""

import atexit
import gc
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from dscc.cli.errors import FAILED, reporting
from dscc.cli.options import (
    Args,
    ChatTemplate,
    Data,
    Derive,
    Devices,
    Disable,
    Dtype,
    Json,
    Length,
    Lora,
    Memory,
    MicroRows,
    Model,
    Moe,
    PlanText,
    Precision,
    Profile,
    Repeats,
    RowLength,
    Rows,
    RunFile,
    Seed,
    Steps,
    Tokenizer,
    TorchCompile,
    Traceback,
    joined,
    planning_option,
    spelled,
)
from dscc.cli.parsing import Command
from dscc.cli.train import train
from dscc.commands.plan.target import Target
from dscc.commands.request import Request
from dscc.compiler.capture.collector import uncollected
from dscc.runtime.spec import limits

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_command = partial(app.command, cls=Command)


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


@_command()
def compile(
    model: Model,
    plan: PlanText = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", show_default="build/NAME-PLAN")] = None,
    arg: Args = None,
    dtype: Precision = None,
    moe: Moe = None,
    lora: Lora = None,
    derive: Derive = True,
    recompute: Repeats = None,
    torch_compile: TorchCompile = False,
    disable: Disable = None,
    devices: Devices = None,
    device: Profile = None,
    memory: Memory = None,
    seq_len: Annotated[int | None, planning_option(min=1, max=limits.TOKENS, help="Tokens in a row.")] = None,
    batch: Annotated[
        int | None, planning_option(min=1, max=limits.ROWS, help="Rows in a step, over all ranks.")
    ] = None,
    traceback: Traceback = False,
) -> None:
    """Write the program, and print what was split, cut and left whole."""
    with reporting(traceback):
        request = Request.of(
            model, plan, arg, dtype, derive, joined(moe), joined(lora), recompute, torch_compile, disable
        )
        target = Target(devices, device, memory, seq_len, batch).only_for(request)
        with uncollected(lasting=True):
            from dscc.commands import compile
            from dscc.commands.plan.run import settled

            compile.run(settled(request, target)[0], output)


@_command()
def plan(
    model: Model,
    devices: Devices = None,
    device: Profile = None,
    memory: Memory = None,
    seq_len: Length = None,
    batch: Rows = None,
    micro_batch: MicroRows = None,
    recompute: Repeats = None,
    torch_compile: TorchCompile = False,
    disable: Disable = None,
    measure: Annotated[int | None, typer.Option(min=1, metavar="K", help="Time the best K on this machine.")] = None,
    as_json: Json = False,
    arg: Args = None,
    dtype: Precision = None,
    moe: Moe = None,
    lora: Lora = None,
    derive: Derive = True,
    traceback: Traceback = False,
) -> None:
    """Rank the plans for some devices by predicted step time, and print the command that runs the best."""
    with reporting(traceback):
        request = Request.of(
            model, None, arg, dtype, derive, joined(moe), joined(lora), recompute, torch_compile, disable
        )
        target = Target(devices, device, memory, seq_len, batch, micro_batch, here=bool(measure))
        from dscc.commands.plan import run as plan

        plan.run(request, target, measure=measure, as_json=as_json)


@_command()
def explain(
    model: Model,
    plan: PlanText = None,
    devices: Devices = None,
    device: Profile = None,
    memory: Memory = None,
    seq_len: Length = None,
    batch: Rows = None,
    micro_batch: MicroRows = None,
    recompute: Repeats = None,
    torch_compile: TorchCompile = False,
    disable: Disable = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one self-contained page.")] = None,
    as_json: Json = False,
    arg: Args = None,
    dtype: Precision = None,
    moe: Moe = None,
    lora: Lora = None,
    derive: Derive = True,
    traceback: Traceback = False,
) -> None:
    """Show a plan's layouts and collectives with their reasons, and its predicted memory and time."""
    with reporting(traceback):
        request = Request.of(
            model, plan, arg, dtype, derive, joined(moe), joined(lora), recompute, torch_compile, disable
        )
        target = Target(devices, device, memory, seq_len, batch, micro_batch)
        from dscc.commands.explain import run as explain

        explain.run(request, target, html=html, as_json=as_json)


@_command()
def verify(
    model: Model,
    plan: PlanText = None,
    arg: Args = None,
    steps: Steps = 3,
    seq_len: Length = None,
    seed: Seed = 0,
    dtype: Precision = None,
    moe: Moe = None,
    lora: Lora = None,
    derive: Derive = True,
    recompute: Repeats = None,
    torch_compile: TorchCompile = False,
    disable: Disable = None,
    devices: Devices = None,
    device: Profile = None,
    memory: Memory = None,
    traceback: Traceback = False,
) -> None:
    """Train a few steps beside the original, and compare the loss, the gradient norm and every gradient."""
    with reporting(traceback):
        request = Request.of(
            model, plan, arg, dtype, derive, joined(moe), joined(lora), recompute, torch_compile, disable
        )
        target = Target(devices, device, memory, here=True).only_for(request)
        from dscc.commands.plan.run import settled
        from dscc.commands.verify import run as verify

        request, _ = settled(request, replace(target, length=seq_len))
        if not verify.run(request, steps=steps, length=seq_len, seed=seed):
            raise typer.Exit(FAILED)


_command()(train)


@_command()
def data(
    model: Model,
    config: RunFile = None,
    data: Data = None,
    tokenizer: Tokenizer = None,
    chat_template: ChatTemplate = None,
    seq_len: RowLength = None,
    rows: Annotated[
        int | None, typer.Option(min=0, help="How many to show.", show_default="3; all with --json")
    ] = None,
    as_json: Json = False,
    arg: Args = None,
    traceback: Traceback = False,
) -> None:
    """Show rows as training gets them, with the tokens that are trained, and count them."""
    with reporting(traceback):
        request, spelling = Request.of(model, None, arg, None, True), spelled("--data", data)
        from dscc.commands.data import run

        run(
            request,
            spelling,
            tokenizer=tokenizer,
            chat_template=chat_template,
            length=seq_len,
            rows=rows,
            as_json=as_json,
        )


@_command()
def export(
    run: Annotated[Path, typer.Argument(help="The folder of a run, as given to train's --out.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder to write.")],
    dtype: Annotated[Dtype | None, typer.Option(help="What to write in.", show_default="the training dtype")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge LoRA adapters into the weights.")] = False,
    traceback: Traceback = False,
) -> None:
    """Write a run's newest checkpoint as safetensors, under the model's original names."""
    with reporting(traceback):
        from dscc.commands.export import run as export

        export.run(run, output, dtype and dtype.value, merge)


def main() -> None:
    atexit.register(gc.freeze)  # The last collections would walk all of torch's objects, for a second or more.
    app(prog_name="dscc")

"""The command line: its options, and how errors end it. Nothing here imports torch."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import StrEnum
from functools import partial
from importlib.metadata import version
from pathlib import Path
from traceback import format_exception
from typing import Annotated, Any

import typer
from rich.console import Console

from dscc.commands.request import Request
from dscc.commands.settings import Settings
from dscc.commands.target import Target
from dscc.runtime import limits
from dscc.runtime.errors import DsccError, RunError
from dscc.runtime.init import Init
from dscc.runtime.launch import Stopped
from dscc.runtime.rewrites import Recompute, Rewrite
from dscc.runtime.terminal import say

FAILED, BAD_INPUT, SIGNALLED = 1, 2, 128


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


class Decay(StrEnum):
    linear = "linear"
    cosine = "cosine"


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Model = Annotated[str, typer.Argument(help="A Python file, file.py:NAME, a transformers name or folder, or a program.")]
PlanText = Annotated[str | None, typer.Option("--plan", help="How many ranks on each axis, such as tp4pp2, or auto.")]
Args = Annotated[list[str] | None, typer.Option("--arg", metavar="K=V", help="A constructor argument or config field.")]
Derive = Annotated[bool, typer.Option(help="Derive what the file's schedule leaves open.")]
Precision = Annotated[Dtype | None, typer.Option("--dtype", help="What to train in.", show_default="the model's")]
Moe = Annotated[str | None, typer.Option(help="Turn the feed-forward layers into experts, such as experts=8,top_k=2.")]
Lora = Annotated[str | None, typer.Option(help="Train LoRA adapters only, such as r=16.")]
Length = Annotated[int | None, typer.Option("--seq-len", min=1, max=limits.TOKENS, help="Tokens in a row.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes the data, the initial weights and dropout.")]
Steps = Annotated[int, typer.Option(min=1, help="The step to end at.")]
_speed = partial(typer.Option, rich_help_panel="Speed and memory")
Repeats = Annotated[Recompute | None, _speed(help="What of each layer runs again in backward: the cheap ops, or all.")]
TorchCompile = Annotated[bool, _speed("--torch-compile", help="Run each layer through torch.compile.")]
Disable = Annotated[
    list[str] | None, _speed(metavar="NAME", help=f"Leave a rewrite out: {', '.join(Rewrite)}, or all.")
]
_planning = partial(typer.Option, rich_help_panel="Planning")
Devices = Annotated[int | None, _planning(min=1, max=65_536, help="How many to plan for.", show_default="those here")]
Profile = Annotated[str | None, _planning("--device", help="a100, h100, h200, mi300x, cpu, local, or a file.")]
Memory = Annotated[str | None, _planning(help="What tensors may take on a device, such as 70GB.")]
Rows = Annotated[int | None, typer.Option("--batch", min=1, max=limits.ROWS, help="Rows in a step, over all ranks.")]
MicroRows = Annotated[
    int | None, typer.Option("--micro-batch", min=1, max=limits.MICRO_ROWS, help="Rows in one forward pass.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Traceback = Annotated[bool, typer.Option("--traceback", help="Show the traceback of an error.")]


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


@app.command()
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
    seq_len: Annotated[int | None, _planning(min=1, max=limits.TOKENS, help="Tokens in a row.")] = None,
    batch: Annotated[int | None, _planning(min=1, max=limits.ROWS, help="Rows in a step, over all ranks.")] = None,
    traceback: Traceback = False,
) -> None:
    """Write the program, and print what was split, cut and left whole."""
    with _reporting(traceback):
        request = Request.of(model, plan, arg, dtype, derive, moe, lora, recompute, torch_compile, disable)
        target = Target(devices, device, memory, seq_len, batch).only_for(request)
        from dscc.commands import compile
        from dscc.commands.plan import settled

        compile.run(settled(request, target)[0], output)


@app.command()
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
    with _reporting(traceback):
        request = Request.of(model, None, arg, dtype, derive, moe, lora, recompute, torch_compile, disable)
        target = Target(devices, device, memory, seq_len, batch, micro_batch, here=bool(measure))
        from dscc.commands import plan

        plan.run(request, target, measure=measure, as_json=as_json)


@app.command()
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
    with _reporting(traceback):
        request = Request.of(model, plan, arg, dtype, derive, moe, lora, recompute, torch_compile, disable)
        target = Target(devices, device, memory, seq_len, batch, micro_batch)
        from dscc.commands import explain

        explain.run(request, target, html=html, as_json=as_json)


@app.command()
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
    with _reporting(traceback):
        request = Request.of(model, plan, arg, dtype, derive, moe, lora, recompute, torch_compile, disable)
        target = Target(devices, device, memory, here=True).only_for(request)
        from dscc.commands import verify
        from dscc.commands.plan import settled

        request, _ = settled(request, replace(target, length=seq_len))
        if not verify.run(request, steps=steps, length=seq_len, seed=seed):
            raise typer.Exit(FAILED)


def _option(panel: str, text: str, *names: str, default: str | bool = False, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=default, **limits)


_data, _recipe, _evaluation, _run = (partial(_option, panel) for panel in ("Data", "Recipe", "Evaluation", "The run"))


@app.command()
def train(
    model: Model,
    plan: PlanText = None,
    data: Annotated[
        str | None,
        _data("A file, a folder, a hub name, or random, arange or repeat.", default="the file's dataset(), or random"),
    ] = None,
    tokenizer: Annotated[str | None, _data("A hub name, a folder, or bytes.", default="the model's")] = None,
    seq_len: Annotated[
        int | None, _data("Tokens in a row.", min=1, max=limits.TOKENS, default="whole examples; 128 of a text")
    ] = None,
    batch: Annotated[int | None, _data("Rows in a step, over all ranks.", min=1, max=limits.ROWS, default="8")] = None,
    micro_batch: Annotated[int | None, _data("Rows in one forward pass.", min=1, max=limits.MICRO_ROWS)] = None,
    seed: Annotated[
        int | None, _data("Fixes the data, the initial weights and dropout.", min=0, max=2**32 - 1, default="0")
    ] = None,
    init: Annotated[
        Init | None, _recipe("Draw new weights from one stream, or faster, with a seed for each.", default="serial")
    ] = None,
    steps: Annotated[int | None, _recipe("The step to end at, also on a resume.", min=1, default="20")] = None,
    lr: Annotated[float | None, _recipe("The learning rate.", min=0, default="1e-4")] = None,
    weight_decay: Annotated[float | None, _recipe("For all but biases and norms.", min=0, default="0")] = None,
    warmup: Annotated[int | None, _recipe("Steps over which the rate rises.", min=0)] = None,
    decay: Annotated[Decay | None, _recipe("How the rate then falls to 0.")] = None,
    decay_steps: Annotated[int | None, _recipe("The step at which it has.", min=1, default="--steps")] = None,
    ds_config: Annotated[Path | None, _recipe("A DeepSpeed config.")] = None,
    eval_every: Annotated[int | None, _evaluation("Evaluate every N steps, and at the last.", min=1)] = None,
    eval_data: Annotated[str | None, _evaluation("Given as --data is.", default="rows held out of --data")] = None,
    eval_rows: Annotated[
        int | None, _evaluation("How many rows to evaluate on.", min=1, max=limits.ROWS, default="up to 256")
    ] = None,
    out: Annotated[Path | None, _run("A folder for checkpoints and metrics.", default="a new one in runs/")] = None,
    no_save: Annotated[bool, _run("Save no checkpoint, for a trial.", "--no-save")] = False,
    save_every: Annotated[int | None, _run("Save every N steps, and at the last.", min=1, default="30 minutes")] = None,
    keep: Annotated[int | None, _run("How many checkpoints to keep.", min=1, default="3")] = None,
    resume: Annotated[bool, _run("Go on from the newest checkpoint, under any plan.", "--resume")] = False,
    timeout: Annotated[int | None, _run("Seconds that a rank waits for the others.", min=1, default="600")] = None,
    dtype: Precision = None,
    arg: Args = None,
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
    """Train on local ranks, or on those that torchrun, deepspeed, srun or mpirun started."""
    with _reporting(traceback):
        request = Request.of(model, plan, arg, dtype, derive, moe, lora, recompute, torch_compile, disable)
        settings = Settings(
            data=data,
            tokenizer=tokenizer,
            steps=steps,
            length=seq_len,
            batch=batch,
            micro_batch=micro_batch,
            seed=seed,
            init=init and init.value,
            lr=lr,
            weight_decay=weight_decay,
            warmup=warmup,
            decay=decay and decay.value,
            decay_steps=decay_steps,
            config=ds_config,
            eval_data=eval_data,
            eval_every=eval_every,
            eval_rows=eval_rows,
            out=out,
            no_save=no_save,
            save_every=save_every,
            keep=keep,
            resume=resume,
            timeout=timeout,
        )
        target = Target(devices, device, memory, here=True).only_for(request)
        from dscc.commands import train

        train.run(request, settings, target)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="The folder of a run, as given to train's --out.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder to write.")],
    dtype: Annotated[Dtype | None, typer.Option(help="What to write in.", show_default="the training dtype")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge LoRA adapters into the weights.")] = False,
    traceback: Traceback = False,
) -> None:
    """Write a run's newest checkpoint as safetensors, under the model's original names."""
    with _reporting(traceback):
        from dscc.commands import export

        export.run(run, output, dtype and dtype.value, merge)


@contextmanager
def _reporting(traceback: bool) -> Iterator[None]:
    try:
        yield
    except (DsccError, RunError) as error:
        say(f"error: {error}", file=sys.stderr)
        if traceback:
            say("".join(format_exception(error)).rstrip(), file=sys.stderr)
        raise typer.Exit(BAD_INPUT if isinstance(error, DsccError) else FAILED) from None
    except KeyboardInterrupt:
        raise typer.Exit(SIGNALLED + signal.SIGINT) from None
    except Stopped as stop:
        say(stop, file=sys.stderr)
        raise typer.Exit(SIGNALLED + stop.number) from None
    finally:
        with suppress(OSError):
            Console().show_cursor()  # A rank that was killed may have left it hidden.


def main() -> None:
    app(prog_name="dscc")

"""The options that several commands share."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from dscc.runtime.data.reading.records import SYNTHETIC
from dscc.runtime.spec import limits
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.tuning import Recompute, Rewrite


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def in_panel(panel: str, text: str, *names: str, default: str | bool = False, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=default, **limits)


Model = Annotated[str, typer.Argument(help="A Python file, file.py:NAME, a transformers name or folder, or a program.")]
PlanText = Annotated[str | None, typer.Option("--plan", help="How many ranks on each axis, such as tp4pp2, or auto.")]
Args = Annotated[list[str] | None, typer.Option("--arg", metavar="K=V", help="A constructor argument or config field.")]
Derive = Annotated[bool, typer.Option(help="Derive what the file's schedule leaves open.")]
Precision = Annotated[Dtype | None, typer.Option("--dtype", help="What to train in.", show_default="the model's")]
Moe = Annotated[
    list[str] | None,
    typer.Option(metavar="K=V,...", help="Turn the feed-forward layers into experts, such as experts=8,top_k=2."),
]
Lora = Annotated[list[str] | None, typer.Option(metavar="K=V,...", help="Train LoRA adapters only, such as r=16.")]
Length = Annotated[int | None, typer.Option("--seq-len", min=1, max=limits.TOKENS, help="Tokens in a row.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes the data, the initial weights and dropout.")]
Steps = Annotated[int, typer.Option(min=1, help="The step to end at.")]
_speed = partial(typer.Option, rich_help_panel="Speed and memory")
Repeats = Annotated[Recompute | None, _speed(help="What of each layer runs again in backward: the cheap ops, or all.")]
TorchCompile = Annotated[bool, _speed("--torch-compile", help="Run each layer through torch.compile.")]
Disable = Annotated[
    list[str] | None, _speed(metavar="NAME", help=f"Leave a rewrite out: {', '.join(Rewrite)}, or all.")
]
planning_option = partial(typer.Option, rich_help_panel="Planning")
Devices = Annotated[
    int | None, planning_option(min=1, max=65_536, help="How many to plan for.", show_default="those here")
]
Profile = Annotated[str | None, planning_option("--device", help="a100, h100, h200, mi300x, cpu, local, or a file.")]
Memory = Annotated[str | None, planning_option(help="What tensors may take on a device, such as 70GB.")]
Rows = Annotated[int | None, typer.Option("--batch", min=1, max=limits.ROWS, help="Rows in a step, over all ranks.")]
MicroRows = Annotated[
    int | None, typer.Option("--micro-batch", min=1, max=limits.MICRO_ROWS, help="Rows in one forward pass.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Traceback = Annotated[bool, typer.Option("--traceback", help="Show the traceback of an error.")]
RunFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="TOML or YAML with train's flags as keys. Flags win.")
]
data_option = partial(in_panel, "Data")
Data = Annotated[
    list[str] | None,
    data_option(
        "A file, a folder or a hub name, each with its own --data; or random, arange or repeat.",
        metavar="D",
        default="the file's dataset(), or random",
    ),
]
Tokenizer = Annotated[str | None, data_option("A hub name, a folder, or bytes.", default="the model's")]
ChatTemplate = Annotated[
    str | None, data_option("A Jinja file, or a tokenizer that has one.", default="the tokenizer's")
]
RowLength = Annotated[
    int | None, data_option("Tokens in a row.", min=1, max=limits.TOKENS, default="whole examples; 128 of a text")
]


def joined(settings: list[str] | None) -> str | None:
    """The `K=V,K=V` of a flag that was given several times, as one."""
    return ",".join(text.strip().removesuffix(",") for text in settings) if settings else None


def spelled(flag: str, spellings: list[str] | None) -> str | tuple[str, ...] | None:
    """One as it is, and several as a tuple."""
    if not spellings or len(spellings) == 1:
        return spellings[0] if spellings else None
    for name in (name for name in spellings if name in SYNTHETIC):
        raise DsccError(f"{flag} {name} is endless, and cannot be mixed with other data", f"for a file, write ./{name}")
    return tuple(spellings)

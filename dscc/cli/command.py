"""Makes a command of a function, whose options may come in groups."""

import inspect
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import wraps
from inspect import Parameter
from typing import Annotated, Any

import typer

from dscc.cli.errors import reporting

_TRACEBACK = Parameter(
    "traceback",
    Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--traceback", help="Show the traceback of an error.")],
)


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """`function` as a typer command that reports its errors.

    A parameter whose type is a dataclass becomes an option for each field.
    """
    parameters = inspect.signature(function).parameters

    @wraps(function)
    def command(*, traceback: bool, **flags: Any) -> None:
        _silence_libraries()
        with reporting(traceback):
            function(**{name: _value_of(parameter, flags) for name, parameter in parameters.items()})

    flat = [option for parameter in parameters.values() for option in _options_of(parameter)]
    flat = [option.replace(kind=Parameter.KEYWORD_ONLY) for option in (*flat, _TRACEBACK)]
    command.__annotations__ = {option.name: option.annotation for option in flat}
    vars(command)["__signature__"] = inspect.Signature(flat)
    return command


def _options_of(parameter: Parameter) -> Iterator[Parameter]:
    if is_dataclass(parameter.annotation):
        yield from inspect.signature(parameter.annotation).parameters.values()  # type: ignore[arg-type]
    else:
        yield parameter


def _value_of(parameter: Parameter, flags: dict[str, Any]) -> Any:
    values = {option.name: flags[option.name] for option in _options_of(parameter)}
    group: Any = parameter.annotation
    return group(**values) if is_dataclass(parameter.annotation) else values[parameter.name]


def _silence_libraries() -> None:
    logging.getLogger("dscc").setLevel(logging.ERROR)  # The commands print the notes themselves.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

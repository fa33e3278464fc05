"""A node's arguments by the names in its op's schema, or in the signature of its Python function."""

import inspect
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch.autograd import Function
from torch.fx import Node

from dscc.compiler.ir.graph import Opaque

REQUIRED: Any = inspect.Parameter.empty
"""The default of a parameter that has none."""


@dataclass(frozen=True)
class Parameter:
    name: str
    position: int | None
    """None if it can only be passed by keyword."""
    default: Any = REQUIRED


def argument(node: Node, name: str) -> Any:
    """What `node` passes for the parameter `name`, by position or by keyword, or else that parameter's default."""
    parameter = parameters(node.target)[name]
    if parameter.position is not None and parameter.position < len(node.args):
        return node.args[parameter.position]
    return node.kwargs.get(name, parameter.default)


def arguments_named(node: Node, *names: str) -> tuple[Any, ...]:
    return tuple(argument(node, name) for name in names)


def dim_argument(node: Node) -> list[int] | None:
    """The one or several dims that an op works along. None if it has no `dim`, or is given none."""
    dims = argument(node, "dim") if "dim" in parameters(node.target) else None
    return [dims] if isinstance(dims, int) else dims or None


def set_argument(node: Node, name: str, value: Any) -> None:
    position = parameters(node.target)[name].position
    if position is not None and position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def first_operand(node: Node) -> Node:
    """The tensor that an op acts on, which ATen calls `self` or `input`."""
    operand = node.args[0]
    assert isinstance(operand, Node), f"{node.target} begins with {operand!r}"
    return operand


def producer(node: Node) -> Node:
    """The op that computes a value: `node` itself, unless it picks one of another op's results."""
    results = node.args[0] if node.target is operator.getitem else None
    return results if isinstance(results, Node) else node


def result_index(node: Node) -> int | None:
    """Which of its producer's results `node` is. None if it is the only one."""
    if node.target is not operator.getitem:
        return None
    _, index = node.args
    assert isinstance(index, int)
    return index


@lru_cache(maxsize=4096)
def positional(target: Any) -> tuple[Parameter, ...]:
    """The parameters that can be passed by position."""
    return tuple(parameter for parameter in parameters(target).values() if parameter.position is not None)


def parameters(target: Any) -> Mapping[str, Parameter]:
    """The parameters of a node's target, in order and without `*args`. An input or a stored tensor has none."""
    return _parameters(target.function if isinstance(target, Opaque) else target)


@lru_cache(maxsize=4096)
def _parameters(target: Any) -> dict[str, Parameter]:
    if isinstance(target, str):
        return {}
    found = _from_schema(target._schema) if hasattr(target, "_schema") else _from_signature(target)
    return {parameter.name: parameter for parameter in found}


def _from_schema(schema: Any) -> list[Parameter]:
    found = []
    for position, item in enumerate(schema.arguments):
        default = item.default_value if item.has_default_value() else REQUIRED
        found.append(Parameter(item.name, None if item.kwarg_only else position, default))
    return found


def _from_signature(target: Any) -> list[Parameter]:
    """A class is called through its `apply`, which for an `autograd.Function` takes what `forward` does but `ctx`."""
    if isinstance(target, type) and issubclass(target, Function):
        items = list(inspect.signature(target.forward).parameters.values())
        takes_context = target.setup_context is Function.setup_context
        items = items[1:] if takes_context else items
    else:
        items = list(inspect.signature(getattr(target, "apply", target)).parameters.values())
    return [
        Parameter(item.name, None if item.kind is item.KEYWORD_ONLY else position, item.default)
        for position, item in enumerate(items)
        if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
    ]

"""An op and its arguments as the Python that a person would write. Names from the model are only ever data here."""

import inspect
import keyword
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import libcst as cst
import sympy
import torch
from torch.fx import Node

from dscc.compiler.capture.tensors import fake
from dscc.compiler.ir.canonical import positional
from dscc.compiler.ir.graph import Ambient, Opaque, Original, PerRank, arguments, aten, info
from dscc.runtime import emitted
from dscc.runtime.ops.attention.sdpa import scaled_dot_product_attention
from dscc.runtime.rank.block import Block
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.routing import Tally
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.layout import Assignment

Expression = cst.BaseExpression

_ARITHMETIC: dict[Any, Any] = {
    aten.add: cst.Add,
    aten.sub: cst.Subtract,
    aten.mul: cst.Multiply,
    aten.div: cst.Divide,
    aten.matmul: cst.MatrixMultiply,
    aten.__and__: cst.BitAnd,
    aten.__or__: cst.BitOr,
}
_COMPARISONS: dict[Any, Any] = {
    aten.eq: cst.Equal,
    aten.ne: cst.NotEqual,
    aten.lt: cst.LessThan,
    aten.le: cst.LessThanEqual,
    aten.gt: cst.GreaterThan,
    aten.ge: cst.GreaterThanEqual,
}
_UNARY: dict[Any, Any] = {aten.neg: cst.Minus, aten.bitwise_not: cst.BitInvert}
_STRENGTH = {cst.BitOr: 1, cst.BitAnd: 2, cst.Add: 3, cst.Subtract: 3}
_SPREAD = (aten.reshape.default, aten.expand.default, aten.permute.default)
# Each of these takes its arguments as the ATen op does. Any other op is called by its ATen name.
_METHODS = (
    "transpose unsqueeze select pow mean sum amax rsqrt sqrt exp log cos sin tanh sigmoid abs clamp masked_fill "
    "softmax log_softmax cumsum detach clone flip tril triu repeat reciprocal slice_scatter select_scatter copy_"
)
_SPELLINGS = {
    **{getattr(aten, name): f"torch.{name}" for name in ("cat", "arange", "full", "where", "einsum", "relu", "diff")},
    **{getattr(aten, name): f"F.{name}" for name in ("linear", "silu", "gelu", "layer_norm", "rms_norm", "pad")},
    **{getattr(aten, name): f".{name}" for name in _METHODS.split()},
    aten.split_with_sizes: ".split",
    aten.to: ".to",
}
_NAMED = {aten.scaled_dot_product_attention: 3, aten.mean: 2, aten.sum: 2, aten.amax: 2, aten.diff: 1}
"""From which position on the arguments read better with their names."""
_CPU = torch.device("cpu")
_RESERVED = frozenset(dir(Block(Mesh.alone(_CPU), Tally({}, _CPU))))
_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


class Syntax:
    """Writes expressions, and keeps what they need at the top of the file."""

    def __init__(self) -> None:
        self.imports = {Block.__name__}
        """From `dscc.runtime.emitted`."""
        self.needs_math = False
        self.assignments: dict[Assignment, str] = {}
        self.originals: dict[Any, str] = {}

    def call(self, node: Node, name: Callable[[Node], Expression], module: Callable[[str], Expression]) -> Expression:
        """The expression that computes `node`, given the expressions for its operands and for modules."""
        op: Any = node.target

        def value(argument: Any) -> Expression:
            return module(info(node).path) if argument is Ambient.MODULE else self.value(argument, name)

        args, kwargs = arguments(node), {key: value(item) for key, item in node.kwargs.items()}
        if op is operator.getitem:
            return subscript(value(args[0]), [value(args[1])])
        if isinstance(op, Opaque):
            return call(attribute(self._original(op.function), "apply"), map(value, args))
        if not hasattr(op, "overloadpacket"):
            return self._runtime_call(op, node, value)
        return _special(op, node, value) or self._aten_call(op, args, kwargs, value)

    def value(self, item: Any, name: Callable[[Node], Expression] | None = None) -> Expression:
        if isinstance(item, Node):
            assert name is not None
            return name(item)
        if isinstance(item, list | tuple):
            elements = [cst.Element(self.value(element, name)) for element in item]
            return cst.List(elements) if isinstance(item, list) else cst.Tuple(elements)
        if isinstance(item, Original):
            return self._original(item.function)
        if isinstance(item, dict):
            return cst.Dict([cst.DictElement(self.value(key), self.value(x, name)) for key, x in item.items()])
        if isinstance(item, PerRank):
            return call(dotted("self.tp.pick"), map(self.value, item.values))
        if isinstance(item, Ambient):
            return dotted("self.tp" if item is Ambient.GROUP else item.name.lower())
        if isinstance(item, Assignment):
            self.imports.add(Assignment.__name__)
            return cst.Name(self.assignments.setdefault(item, f"SHARDS_{len(self.assignments)}"))
        if isinstance(item, sympy.Basic):
            text = fake.python_text(item)
            self.needs_math |= "math." in text
            return cst.parse_expression(text)
        if isinstance(item, float) and not math.isfinite(item):
            return cst.parse_expression(f'float("{item}")')
        if isinstance(item, str):
            return string(item)
        if isinstance(item, bool | int | float | complex | torch.dtype | torch.layout | None):
            return cst.parse_expression(repr(item))
        raise DsccError(f"cannot write the argument {item!r} as source")

    def _original(self, function: Any) -> Expression:
        if function.__module__.startswith("dscc.runtime."):
            assert function.__name__ in emitted.__all__, f"add {function.__name__} to runtime/emitted.py"
            self.imports.add(function.__name__)
            return cst.Name(function.__name__)
        name = identifier(getattr(function, "__name__", "function"))
        return cst.Name(self.originals.setdefault(function, f"{name}_{len(self.originals)}"))

    def _aten_call(self, op: Any, args: Any, kwargs: dict[str, Expression], value: Callable[..., Any]) -> Expression:
        given = list(zip(positional(op), args, strict=False))
        while given and (given[-1][0][1], type(given[-1][0][1])) == (given[-1][1], type(given[-1][1])):
            if not op._schema.arguments[len(given) - 1].has_default_value():
                break
            given.pop()
        first_named = _NAMED.get(op.overloadpacket, len(given))
        named = {key: value(item) for (key, default), item in given[first_named:] if item != default}
        values = [value(item) for _, item in given[:first_named]]
        spelling = _SPELLINGS.get(op.overloadpacket, f"torch.ops.{op}")
        if op.namespace != "aten" and (definition := fake.definition_of(op)):
            self._original(definition)  # Looking it up runs the file that registers the op.
        if op.overloadpacket is aten.scaled_dot_product_attention:
            return call(self._original(scaled_dot_product_attention), values, named | kwargs)
        if spelling.startswith(".") and isinstance(args[0], Node):
            return call(attribute(values[0], spelling[1:]), values[1:], named | kwargs)
        return call(dotted(f"torch.ops.{op}" if spelling.startswith(".") else spelling), values, named | kwargs)

    def _runtime_call(self, function: Any, node: Node, value: Callable[..., Any]) -> Expression:
        parameters = inspect.signature(function).parameters
        args = list(arguments(node))
        for parameter in reversed(list(parameters.values())[: len(args)]):
            if parameter.default != args[-1]:
                break
            args.pop()
        kwargs = {key: value(item) for key, item in node.kwargs.items() if item != parameters[key].default}
        if "self" in parameters:
            return call(attribute(value(args[0]), function.__name__), map(value, args[1:]), kwargs)
        return call(self._original(function), map(value, args), kwargs)


def _special(op: Any, node: Node, value: Callable[..., Expression]) -> Expression | None:
    """The ops that Python writes as operators or subscripts, or whose arguments it orders differently."""
    kind, args = op.overloadpacket, arguments(node)
    if node.kwargs:
        return None
    if kind in _ARITHMETIC and all(extra == 1 for extra in args[2:]):
        strength = _STRENGTH.get(_ARITHMETIC[kind], 4)
        left, right = grouped(value(args[0]), strength), grouped(value(args[1]), strength + 1)
        return cst.BinaryOperation(left, _ARITHMETIC[kind](), right)
    if kind in _COMPARISONS:
        target = cst.ComparisonTarget(_COMPARISONS[kind](), grouped(value(args[1]), 1))
        return cst.Comparison(grouped(value(args[0]), 1), [target])
    if kind in _UNARY:
        return cst.UnaryOperation(_UNARY[kind](), grouped(value(args[0])))
    if op in _SPREAD and args[1]:
        return call(attribute(value(args[0]), kind.__name__), map(value, args[1]))
    if op is aten.alias.default:
        return value(args[0])
    if op is aten.slice.Tensor:
        x, dim, start, stop, step = args
        last = cst.Slice(value(start) if start != 0 else None, value(stop), value(step) if step != 1 else None)
        return subscript(value(x), [*[cst.Slice(None, None)] * dim, last])
    if op is aten.dropout.default:
        return call(dotted("F.dropout"), map(value, args[:2]))
    if op is aten.embedding.default and args[2:] == (-1, False, False):
        return call(dotted("F.embedding"), [value(args[1]), value(args[0])])
    if op is aten.layer_norm.default:
        return call(dotted("F.layer_norm"), map(value, args[:5]))
    return None


def grouped(expression: Expression, strength: int = 9) -> Expression:
    """`expression`, in parentheses if it binds less tightly than `strength`."""
    if isinstance(expression, cst.BinaryOperation):
        own = _STRENGTH.get(type(expression.operator), 4)
    else:
        loose = isinstance(expression, cst.Comparison | cst.BooleanOperation | cst.IfExp)
        own = 0 if loose else 5 if isinstance(expression, cst.UnaryOperation) else 9
    return expression.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]) if own < strength else expression


def call(function: Expression, args: Iterable[Expression], kwargs: Mapping[str, Expression] | None = None) -> cst.Call:
    named = (cst.Arg(item, cst.Name(key), _TIGHT) for key, item in (kwargs or {}).items())
    return cst.Call(function, [*map(cst.Arg, args), *named])


def attribute(base: Expression, name: str) -> Expression:
    return cst.Attribute(grouped(base), cst.Name(name))


def subscript(base: Expression, items: Sequence[Expression | cst.Slice]) -> Expression:
    slices = (item if isinstance(item, cst.Slice) else cst.Index(item) for item in items)
    return cst.Subscript(grouped(base), [*map(cst.SubscriptElement, slices)])


def dotted(text: str) -> Expression:
    first, *rest = text.split(".")
    result: Expression = cst.Name(first)
    for name in rest:
        result = attribute(result, name)
    return result


def member(path: str) -> Expression:
    """A submodule or a tensor of `self`, by its dotted path in the model."""
    result: Expression = cst.Name("self")
    for name in filter(None, path.split(".")):
        if name == identifier(name) and name not in _RESERVED and not name.startswith("__"):
            result = attribute(result, name)
        else:
            plain_number = re.fullmatch(r"0|[1-9][0-9]*", name)
            result = subscript(result, [cst.Integer(name) if plain_number else string(name)])
    return result


def string(text: str) -> Expression:
    literal = repr(text)
    return cst.SimpleString(literal if '"' in text or "'" in text else f'"{literal[1:-1]}"')


def identifier(text: str) -> str:
    """A valid name that resembles `text`."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", text)
    return f"_{name}" if not name or name[0].isdigit() else f"{name}_" if keyword.iskeyword(name) else name


def comment(text: str) -> cst.TrailingWhitespace:
    printable = "".join(character if character.isprintable() else "?" for character in text)
    return (
        cst.TrailingWhitespace(cst.SimpleWhitespace("  "), cst.Comment(f"# {printable}"))
        if text
        else cst.TrailingWhitespace()
    )

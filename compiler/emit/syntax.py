"""An op and its arguments as the Python that a person would write. Names from the model are only ever data here."""

import keyword
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import libcst as cst
import sympy
import torch
from torch.fx import Node

from dscc.compiler.capture.tensors import fake
from dscc.compiler.ir.arguments import argument, arguments_named, parameters, positional
from dscc.compiler.ir.graph import Ambient, Opaque, Original, PerRank, arguments, info
from dscc.compiler.ir.ops.spelling import Form, Function, Method, Operator, Rearranged
from dscc.compiler.ir.ops.table import op_info
from dscc.runtime import emitted
from dscc.runtime.rank.block import Block
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.routing import Tally
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.layout import Assignment

Expression = cst.BaseExpression
Write = Callable[[Any], Expression]
"""Gives the expression for an argument."""

_ARITHMETIC: dict[str, Any] = {
    "+": cst.Add,
    "-": cst.Subtract,
    "*": cst.Multiply,
    "/": cst.Divide,
    "@": cst.MatrixMultiply,
    "&": cst.BitAnd,
    "|": cst.BitOr,
}
_COMPARISONS: dict[str, Any] = {
    "==": cst.Equal,
    "!=": cst.NotEqual,
    "<": cst.LessThan,
    "<=": cst.LessThanEqual,
    ">": cst.GreaterThan,
    ">=": cst.GreaterThanEqual,
}
_UNARY: dict[str, Any] = {"-": cst.Minus, "~": cst.BitInvert}
_STRENGTH = {cst.BitOr: 1, cst.BitAnd: 2, cst.Add: 3, cst.Subtract: 3}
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

        def write(item: Any) -> Expression:
            return module(info(node).path) if item is Ambient.MODULE else self.value(item, name)

        if isinstance(op, Opaque):
            return call(attribute(self._original(op.function), "apply"), map(write, node.args))
        if not node.kwargs and (expression := _in_own_form(node, write)):
            return expression
        return self._aten_call(node, write) if hasattr(op, "overloadpacket") else self._runtime_call(node, write)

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

    def _aten_call(self, node: Node, write: Write) -> Expression:
        op: Any = node.target
        spelling = op_info(node).spelling
        kwargs = {key: write(item) for key, item in node.kwargs.items()}
        given = _without_last_defaults(node)
        keywords_from = spelling.keywords_from if isinstance(spelling, Function | Method) else None
        count = list(given).index(keywords_from) if keywords_from in given else len(given)
        items = list(given.items())
        named = {key: write(item) for key, item in items[count:] if item != parameters(op)[key].default}
        values = [write(item) for _, item in items[:count]]
        if op.namespace != "aten" and (definition := fake.definition_of(op)):
            self._original(definition)  # Looking it up runs the file that registers the op.
        match spelling:
            case Method(name) if isinstance(node.args[0], Node):
                function = attribute(values.pop(0), name or op.overloadpacket.__name__)
            case Function(str(name)):
                function = dotted(name)
            case Function(in_runtime):
                function = self._original(in_runtime)
            case _:
                function = dotted(f"torch.ops.{op}")
        return call(function, values, named | kwargs)

    def _runtime_call(self, node: Node, write: Write) -> Expression:
        function: Any = node.target
        known, args = parameters(function), list(node.args)
        defaults = [parameter.default for parameter in positional(function)]
        while 0 < len(args) <= len(defaults) and args[-1] == defaults[len(args) - 1]:
            args.pop()
        kwargs = {key: write(item) for key, item in node.kwargs.items() if item != known[key].default}
        if "self" in known:
            owner, *rest = args
            return call(attribute(write(owner), function.__name__), map(write, rest), kwargs)
        return call(self._original(function), map(write, args), kwargs)


def _without_last_defaults(node: Node) -> dict[str, Any]:
    """An ATen op's positional arguments by their names, as far as the last that is not its default."""
    given = list(zip(positional(node.target), node.args, strict=False))
    while given:
        parameter, item = given[-1]
        if type(item) is not type(parameter.default) or item != parameter.default:
            break
        given.pop()
    return {parameter.name: item for parameter, item in given}


def _in_own_form(node: Node, write: Write) -> Expression | None:
    """An op that Python writes as no call with the op's arguments. None for any other, or if the form does not fit."""
    op: Any = node.target
    args = arguments(node)
    match op_info(node).spelling:
        case Operator(symbol):
            used = [parameter.name for parameter in positional(op)[:2]]
            return _operation(symbol, args[:2], write) if _others_are_defaults(node, used) else None
        case Rearranged(name, takes, ignores) if _others_are_defaults(node, takes + ignores):
            return call(dotted(name), map(write, arguments_named(node, *takes)))
        case Form.SPREAD:
            x, items = args
            return call(attribute(write(x), op.overloadpacket.__name__), map(write, items)) if items else None
        case Form.SLICE:
            x, dim, start, end, step = args
            last = cst.Slice(write(start) if start != 0 else None, write(end), write(step) if step != 1 else None)
            return subscript(write(x), [*[cst.Slice(None, None)] * dim, last])
        case Form.ITEM:
            results, index = args
            return subscript(write(results), [write(index)])
        case Form.OPERAND:
            return write(*args)
    return None


def _others_are_defaults(node: Node, used: Sequence[str]) -> bool:
    others = (parameter for parameter in positional(node.target) if parameter.name not in used)
    return all(argument(node, parameter.name) == parameter.default for parameter in others)


def _operation(symbol: str, args: Sequence[Any], write: Write) -> Expression:
    if len(args) == 1:
        return cst.UnaryOperation(_UNARY[symbol](), grouped(write(*args)))
    left, right = args
    if symbol in _COMPARISONS:
        target = cst.ComparisonTarget(_COMPARISONS[symbol](), grouped(write(right), 1))
        return cst.Comparison(grouped(write(left), 1), [target])
    kind = _ARITHMETIC[symbol]
    strength = _STRENGTH.get(kind, 4)
    return cst.BinaryOperation(grouped(write(left), strength), kind(), grouped(write(right), strength + 1))


def grouped(expression: Expression, strength: int = 9) -> Expression:
    """`expression`, in parentheses if it binds less tightly than `strength`."""
    if isinstance(expression, cst.BinaryOperation):
        own = _STRENGTH.get(type(expression.operator), 4)
    elif isinstance(expression, cst.Comparison | cst.BooleanOperation | cst.IfExp):
        own = 0
    else:
        own = 5 if isinstance(expression, cst.UnaryOperation) else 9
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
    if not name or name[0].isdigit():
        return f"_{name}"
    return f"{name}_" if keyword.iskeyword(name) else name


def comment(text: str) -> cst.TrailingWhitespace:
    if not text:
        return cst.TrailingWhitespace()
    printable = "".join(character if character.isprintable() else "?" for character in text)
    return cst.TrailingWhitespace(cst.SimpleWhitespace("  "), cst.Comment(f"# {printable}"))

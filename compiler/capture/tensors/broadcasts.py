"""Branches that only broadcast a tensor over the rows, such as this one of transformers':

    if batch_size != position_ids.shape[0]:
        position_ids = position_ids.expand(batch_size, -1)

For one row the model skips the `expand`, which would then change nothing. So a graph that always expands is the model
for every number of rows, and the branch needs no guard. To trace the model again with one row would show that too,
but takes as long as all the other traces together.
"""

import ast
import linecache
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch import Tensor


def only_broadcasts(frame: FrameType, at_one_row: Callable[[Any], Any]) -> bool:
    """Whether `frame` is testing an `if` whose body, for one row, expands a tensor to the shape that it has.

    `at_one_row` gives what a size is for one row.
    """
    code = frame.f_code
    source = "".join(linecache.getlines(code.co_filename, frame.f_globals))
    expansion = _expansions(source).get(frame.f_lineno)
    if expansion is None:
        return False
    variable, call = expansion
    tensor = frame.f_locals.get(variable)
    if not isinstance(tensor, Tensor) or not _is_part_of(call, code):
        return False
    sizes = [_value_of(argument, frame) for argument in call.args]
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        sizes = list(sizes[0])
    if len(sizes) != tensor.ndim:
        return False
    return all(at_one_row(new) in (-1, at_one_row(old)) for new, old in zip(sizes, tensor.shape, strict=True))


@lru_cache(maxsize=16)
def _expansions(source: str) -> dict[int, tuple[str, ast.Call]]:
    """By the line of each `if a != b: x = x.expand(...)` without an `else`: the name `x`, and the call."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    found = {}
    for statement in ast.walk(tree):
        match statement:
            case ast.If(
                test=ast.Compare(left=left, comparators=[right]) as test,
                body=[ast.Assign(targets=[ast.Name(id=variable)], value=ast.Call(keywords=[]) as call)],
                orelse=[],
            ):
                expands_itself = ast.unparse(call.func) == f"{variable}.expand"
                if expands_itself and all(map(_is_lookup, (left, right, *call.args))):
                    found[test.lineno] = variable, call
    return found


def _is_lookup(expression: ast.expr) -> bool:
    """Whether it only reads variables and sizes, so that it has no effect and no branch."""
    match expression:
        case ast.Name() | ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
            return True
        case ast.Attribute(value=ast.Name(), attr="shape"):
            return True
        case ast.Subscript(value=ast.Attribute(value=ast.Name(), attr="shape"), slice=index):
            return _is_lookup(index)
        case ast.Call(func=ast.Attribute(value=ast.Name(), attr="size") | ast.Name(id="len"), args=parts, keywords=[]):
            return all(map(_is_lookup, parts))
        case ast.Tuple(elts=parts):
            return all(map(_is_lookup, parts))
    return False


def _is_part_of(call: ast.Call, code: CodeType) -> bool:
    """Whether the code that runs has this call. The file may have been edited since it was imported."""
    span = call.lineno, call.end_lineno, call.col_offset, call.end_col_offset
    return "expand" in code.co_names and span in code.co_positions()


def _value_of(lookup: ast.expr, frame: FrameType) -> Any:
    code = compile(ast.Expression(lookup), frame.f_code.co_filename, "eval")
    return eval(code, frame.f_globals, frame.f_locals)

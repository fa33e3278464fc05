"""Says why a program's code does not accept a batch."""

import ast
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dscc.runtime.spec.manifest.manifest import Code
from dscc.runtime.tensors.dtypes import dtype_name


def has_inputs_of(code: Code, batch: Mapping[str, Tensor]) -> bool:
    """Whether the batch has the code's keys, each with its dtype and its number of dims."""
    given = {key: (dtype_name(x.dtype), x.ndim) for key, x in batch.items()}
    return given == {key: (entry.dtype, len(entry.shape)) for key, entry in code.inputs.items()}


def described(batch: Mapping[str, Tensor]) -> str:
    return ", ".join(f"{key} {dtype_name(x.dtype)}{list(x.shape)}" for key, x in batch.items())


def why_rejected(code: Code, source: str, names: Mapping[str, Any], batch: Mapping[str, Tensor]) -> str:
    """`names` are what `source`, which is the code's, has defined."""
    if not has_inputs_of(code, batch):
        inputs = ", ".join(f"{key} {entry.dtype}{list(entry.shape)}" for key, entry in code.inputs.items())
        return f"{code.file} takes inputs like {inputs}"
    condition = _failed_condition(source, names, batch)
    return f"{code.file} needs {condition}" if condition else f"`accepts` of {code.file} is false"


def _failed_condition(source: str, names: Mapping[str, Any], batch: Mapping[str, Tensor]) -> str | None:
    """The first false one of the conditions that `accepts` returns. None if it has been edited into another form."""
    for function in ast.parse(source).body:
        match function:
            case ast.FunctionDef(name="accepts", body=[*_, ast.Return(value=ast.expr() as value) as result]):
                for condition in _conjuncts(value):
                    result.value = condition
                    scope = dict(names)
                    exec(ast.unparse(function), scope)
                    if not scope["accepts"](batch):
                        return ast.unparse(condition)
    return None


def _conjuncts(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]

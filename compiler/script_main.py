"""Checks that the model which dscc builds from a script is the one that the script's own `main()` would build.

dscc runs neither the main guard nor the training functions, so what those do to the model would be lost.
"""

import ast
import inspect
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dscc.compiler.frames import cite_line
from dscc.runtime.errors import DsccError

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
Body = list[ast.stmt]


class ScriptMain:
    """The code of a file that runs when it is the program: under its main guard, and in all that its code calls."""

    def __init__(self, path: Path, tree: ast.Module, models: Collection[str]) -> None:
        """`models` are the file's module classes, whose own code is the model's."""
        self._path, self._imports = path, [x for x in tree.body if isinstance(x, ast.Import | ast.ImportFrom)]
        self._definitions = {x.name: x for x in tree.body if isinstance(x, _DEFINITIONS) and x.name not in models}
        self._guarded = [x.body for x in tree.body if is_main_guard(x) and isinstance(x, ast.If)]
        self._top = [x for x in tree.body if not isinstance(x, _DEFINITIONS) and not is_main_guard(x)]

    def require_built_alike(self, cls: type, given: Collection[str]) -> None:
        """`cls` is about to be called with its defaults, but for the arguments `given`."""
        name, bodies = cls.__name__, self._bodies([*self._guarded, self._top])
        calls = [(body, call) for body in bodies for call in _calls(body) if _callee(call) == name]
        for body, call in calls:
            if not isinstance(call.func, ast.Name):
                raise self._refusal(f"builds {name} through {ast.unparse(call.func)}", call, name)
            if others := _other_arguments(cls, call, given):
                flags = " ".join(f"--arg {key}={value}" for key, value in others.items())
                way = None if "*" in others else f"or pass {flags}"
                raise self._refusal(f"builds {name} with its own values for {', '.join(others)}", call, name, way)
            statement = _statement_of(body, call)
            if variable := _assigned_whole(statement, call):
                self._require_unchanged(variable, body, name, statement)
            elif not _uses_at_once(statement, call):
                raise self._refusal(f"hands {name} on, to where it may be changed", call, name)
        if not calls:
            for body in bodies:
                if step := next((x for x in _calls(body) if getattr(x.func, "attr", None) == "backward"), None):
                    raise self._refusal(f"trains a model, and never calls {name} by that name", step, name)

    def require_left_alone(self, variable: str) -> None:
        """`variable` is built at the top level, all of which dscc sees."""
        for body in self._bodies(self._guarded):
            if any(body is guarded for guarded in self._guarded) or variable not in _stores(body):
                self._require_unchanged(variable, body, variable, None)

    def _bodies(self, starts: list[Body]) -> list[Body]:
        bodies, seen = list(starts), set[str]()
        for body in bodies:
            names = {node.id for node in _walk(body) if isinstance(node, ast.Name)}
            for name in sorted((names & self._definitions.keys()) - seen):
                seen.add(name)
                bodies += [x.body for x in ast.walk(self._definitions[name]) if isinstance(x, _FUNCTIONS)]
        return bodies

    def _require_unchanged(self, variable: str, body: Body, model: str, built_in: ast.stmt | None) -> None:
        from dscc.compiler.script import Script  # Only now, as importing libcst takes long.

        statements = [x for x in _flattened(body) if not isinstance(x, ast.Return)]
        start = [] if built_in else ast.parse(f"{variable} = None").body
        everything = [*self._imports, *self._definitions.values(), *start, *statements]
        script = Script("\n".join(map(ast.unparse, everything)))
        for number in script.changing(variable):
            statement = everything[number]
            if statement not in start and built_in not in list(ast.walk(statement)) and not _only_places(statement):
                raise self._refusal(f"changes {variable} before it trains", statement, model)

    def _refusal(self, what: str, node: ast.stmt | ast.expr, model: str, way: str | None = None) -> DsccError:
        file = self._path.name
        return DsccError(
            f"{file} {what}, in code that dscc does not run",
            cite_line(str(self._path), node.lineno),
            "define build_model(), which returns the model to train",
            way,
            f"{file}:{model} is the model without that code",
        )


def is_main_guard(statement: ast.stmt) -> bool:
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in tests


def _other_arguments(cls: type, call: ast.Call, given: Collection[str]) -> dict[str, Any]:
    """Those that may differ from the defaults, each with its value as `--arg` takes it."""
    parameters = inspect.signature(cls).parameters
    passed = dict(zip(parameters, call.args, strict=False)) | {x.arg or "*": x.value for x in call.keywords}
    if any(isinstance(x, ast.Starred) for x in call.args):
        return {"*": None}
    others = {}
    for name, node in passed.items():
        value: Any = "VALUE"
        with suppress(ValueError):
            value = ast.literal_eval(node)
        if name not in given and not (name in parameters and value == parameters[name].default):
            others[name] = value
    return others


def _assigned_whole(statement: ast.stmt, call: ast.Call) -> str | None:
    """`model`, for `model = Net().to(device)`."""
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        (target, *_), value = getattr(statement, "targets", None) or [statement.target], statement.value  # type: ignore[union-attr]
        while isinstance(value, ast.Call) and _is_placement(value):
            value = value.func.value  # type: ignore[attr-defined]
        if value is call and isinstance(target, ast.Name):
            return target.id
    return None


def _uses_at_once(statement: ast.stmt, call: ast.Call) -> bool:
    """As in `Net()(x)` or `print(Net())`, which leave no model behind."""
    is_run = any(outer.func is call for outer in _calls([statement]))
    outermost = statement.value if isinstance(statement, ast.Expr) else None
    return is_run or (isinstance(outermost, ast.Call) and call in outermost.args)


def _only_places(statement: ast.stmt) -> bool:
    value = statement.value if isinstance(statement, ast.Expr | ast.Assign) else None
    return isinstance(value, ast.Call) and _is_placement(value) and isinstance(value.func.value, ast.Name)  # type: ignore[attr-defined]


def _is_placement(call: ast.Call) -> bool:
    """A method that leaves the model the same to the engine, which places it and sets its mode."""
    method = call.func.attr if isinstance(call.func, ast.Attribute) else None
    casts = any(word in ast.unparse(x) for x in (*call.args, *call.keywords) for word in ("dtype", "float", "half"))
    return method in ("to", "cuda", "cpu", "train") and not casts


def _flattened(body: Body) -> Iterator[ast.stmt]:
    """With the statements of each `with` and `try` block in its place."""
    for statement in body:
        yield from _flattened(statement.body) if isinstance(statement, ast.With | ast.Try) else [statement]


def _statement_of(body: Body, call: ast.Call) -> ast.stmt:
    return [x for x in _walk(body) if isinstance(x, ast.stmt) and call in ast.walk(x)][-1]


def _callee(call: ast.Call) -> str | None:
    """`Net`, for `Net()` and `Net.load()`."""
    return getattr(call.func.value if isinstance(call.func, ast.Attribute) else call.func, "id", None)


def _calls(body: Body) -> list[ast.Call]:
    return [node for node in _walk(body) if isinstance(node, ast.Call)]


def _stores(body: Body) -> set[str]:
    return {node.id for node in _walk(body) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _walk(body: Body) -> Iterator[ast.AST]:
    return (node for statement in body for node in ast.walk(statement))

"""Checks that the model which dscc builds from a script is the one that the script's own `main()` would build.

dscc runs neither the main guard nor the training functions, so what those do to the model would be lost.
"""

import ast
import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dscc.compiler.ir.frames import cite_line
from dscc.compiler.loading.script.code import Body, ScriptCode, calls_in, flattened, stores_in, walk
from dscc.compiler.loading.script.global_names import Function, Globals, Place, arguments, locals_of
from dscc.runtime.spec.errors import DsccError

BUILDER = "build_model"


class ScriptMain:
    """Follows a model through its script, from where it is built to where it is trained."""

    def __init__(self, path: Path, tree: ast.Module, model: str, classes: Collection[str]) -> None:
        """`model` names what dscc takes, and `classes` the file's module classes."""
        self._path, self._model, self._globals = path, model, Globals(tree)
        self._code = ScriptCode(tree, {model, *classes})
        self._followed: set[tuple[str, ast.AST]] = set()

    def require_built_alike(self, factory: Callable[..., Any], given: Collection[str]) -> None:
        """The model's class or builder is about to be called with its defaults, but for the arguments `given`."""
        name, uses = self._model, [x for x in self._code.uses(self._model) if self._may_build(x)]
        if name == BUILDER:  # It says what the model is, whatever else the script trains or only tries out.
            uses = [use for use in uses if self._is_trained(use)]
        elif not uses and any(calls_in(body) for body in self._code.running) and self._code.training:
            raise self._refusal(f"trains a model, and never calls {name} by that name", self._code.training[-1])
        for use in uses:
            self._require_plain_use(use, factory, given)
        if uses:
            self._require_same_globals(
                [self._code.all_definitions[name]] if name in self._code.all_definitions else [], {(name,)}
            )

    def require_left_alone(self) -> None:
        """The model is a variable that is built at the top level, all of which dscc sees."""
        for body in self._code.bodies(self._code.guarded):
            if any(body is guarded for guarded in self._code.guarded) or self._model not in stores_in(body):
                self._require_unchanged(self._model, flattened(body))
        classes = [x for name, x in self._code.all_definitions.items() if name not in self._code.definitions]
        self._require_same_globals(classes, set())

    def _require_plain_use(self, use: ast.Name, factory: Callable[..., Any], given: Collection[str]) -> None:
        name, parent = self._model, self._code.parents[use]
        if isinstance(parent, ast.Attribute):
            raise self._refusal(f"builds {name} through {ast.unparse(parent)}", use)
        if isinstance(parent, ast.Call) and parent.func is use:
            if others := _other_arguments(factory, parent, given):
                flags = " ".join(f"--arg {key}={value}" for key, value in others.items())
                way = None if "*" in others else f"or pass {flags}"
                raise self._refusal(f"builds {name} with its own values for {', '.join(others)}", use, way)
            self._follow(parent)
        elif not ((call := self._code.receiver(use)) and self._passes_nothing(call, factory)):
            raise self._refusal(f"hands {name} on, to where it may get other arguments", use)

    def _passes_nothing(self, call: ast.Call, factory: Callable[..., Any]) -> bool:
        """As with `Trainer(model_init=build_model)`, where a library calls it as it is."""
        callee, keywords = ast.unparse(call.func), {x.arg for x in call.keywords}
        has_values = bool(keywords & {None, "args", *inspect.signature(factory).parameters})
        is_own = callee in self._code.all_definitions or callee.endswith("partial")
        return self._model == BUILDER and not has_values and not is_own

    def _require_same_globals(self, definitions: Iterable[ast.stmt], places: set[Place]) -> None:
        places = places | self._globals.read_by(definitions)
        calls_own = any(ast.unparse(x.func) in self._code.definitions for x in calls_in(self._code.top))
        skipped = [x for x in self._code.top if calls_own and x in self._code.training]
        for body in self._code.bodies([*self._code.guarded, skipped]):
            function = self._code.around(body[0], Function) if body else None
            for node in self._globals.changes(body, locals_of(function) if function else (), places):
                raise self._refusal(f"changes {ast.unparse(node)}, which the model reads", node)

    def _follow(self, value: ast.expr, position: int | None = None) -> None:
        """Refuses what may change the model that `value` gives, or has at `position` of a tuple."""
        value = self._placed(value)
        parent = self._code.parents[value]
        if isinstance(parent, ast.Assign | ast.AnnAssign) and (names := _bound(parent, position)):
            for name in names:
                self._follow_variable(name, parent, self._code.after(parent))
        elif isinstance(parent, ast.Return):
            self._follow_result(parent, position)
        elif isinstance(parent, ast.Tuple) and isinstance(self._code.parents[parent], ast.Return) and position is None:
            self._follow(parent, parent.elts.index(value))
        elif not (self._follow_argument(value) or self._is_used_at_once(value)):
            raise self._refusal(f"hands {self._model} on, to where it may be changed", value)

    def _follow_result(self, statement: ast.Return, position: int | None) -> None:
        function = self._code.around(statement, Function)
        if (f"return {position}", function) in self._followed:
            return
        self._followed.add((f"return {position}", function))
        uses = self._code.uses(function.name)
        calls = [call for use in uses if isinstance(call := self._code.parents[use], ast.Call) and call.func is use]
        if len(calls) < len(uses) or isinstance(self._code.parents[function], ast.ClassDef):
            raise self._refusal(f"hands {self._model} on, to where it may be changed", statement)
        for call in calls:
            self._follow(call, position)

    def _follow_argument(self, value: ast.expr) -> bool:
        """Whether it is given to a function of the file, into which it has then been followed."""
        call = self._code.receiver(value)
        callee = self._code.definitions.get(ast.unparse(call.func)) if call else None
        if not (call and isinstance(callee, Function)):
            return False
        for name in (name for name, x in arguments(callee, call).items() if x is value):
            self._follow_variable(name, callee, flattened(callee.body))
        return True

    def _follow_variable(self, name: str, start: ast.stmt, statements: Body) -> None:
        if (name, start) in self._followed:
            return
        self._followed.add((name, start))
        self._require_unchanged(name, statements)
        for statement in statements:
            for use in (x for x in ast.walk(statement) if isinstance(x, ast.Name) and x.id == name):
                if isinstance(use.ctx, ast.Load) and not self._follow_argument(use) and self._is_given_away(use):
                    self._follow(use)
            if statement in self._code.training:
                break
        if not isinstance(start, Function) and not self._code.is_local(name, start):
            for body in self._code.running:
                if (
                    body
                    and not self._code.is_local(name, body[0])
                    and name not in stores_in(body)
                    and body is not self._code.top
                ):
                    self._require_unchanged(name, flattened(body))

    def _is_given_away(self, use: ast.Name) -> bool:
        """Whether the model itself gets another name, or is returned, alone or in a container."""
        node: ast.AST = self._placed(use)
        if isinstance(parent := self._code.parents[node], ast.Assign):
            return _bound(parent, None) not in ([], [use.id])
        while isinstance(parent := self._code.parents[node], ast.Tuple | ast.List | ast.Dict):
            node = parent
        return isinstance(parent, ast.Return)

    def _is_used_at_once(self, value: ast.expr) -> bool:
        """As in `Net()(x)` or `print(Net())`, which leave no model behind."""
        parent = self._code.parents[value]
        if isinstance(parent, ast.Call):
            return parent.func is value or isinstance(self._code.parents[parent], ast.Expr)
        return isinstance(parent, ast.Expr)

    def _is_trained(self, use: ast.Name) -> bool:
        """Whether what comes of `use` reaches the training, or leaves its function in a script that trains."""
        if not self._code.training:
            return False
        statement = self._code.around(use, ast.stmt)
        names, is_local = set[str](), self._code.around(use, Function) is not None
        for later in (statement, *self._code.after(statement)):
            if later is not statement and names.isdisjoint(x[0] for x in self._globals.read_by([later])):
                names -= set(_bound(later, None)) if isinstance(later, ast.Assign) else set()
                continue
            names |= stores_in([later])
            leaves = any(map(_lets_out, ast.walk(later))) or (
                is_local and not all(self._code.is_local(x, use) for x in names)
            )
            if leaves or later in self._code.training:
                return True
        return False

    def _may_build(self, use: ast.Name) -> bool:
        """Not an annotation, a test of a class, a look at an attribute, or an entry of a table that nothing uses."""
        parent, statement = self._code.parents[use], self._code.around(use, ast.stmt)
        if isinstance(parent, ast.Call) and parent.func is use:
            return True
        if isinstance(parent, ast.Attribute):
            return getattr(self._code.parents[parent], "func", None) is parent
        hints = [x for node in ast.walk(statement) for x in _hints(node)]
        if any(use in ast.walk(hint) for hint in hints):
            return False
        return (
            statement not in self._code.top
            or not stores_in([statement])
            or any(map(self._code.uses, stores_in([statement])))
        )

    def _require_unchanged(self, variable: str, statements: Body) -> None:
        if not any(isinstance(x, ast.Name) for x in walk(statements)):
            return
        start = ast.parse(f"{variable} = None").body
        script, everything = self._code.script([*start, *(x for x in statements if not isinstance(x, ast.Return))])
        for number in script.changing(variable):
            statement = everything[number]
            if statement not in start and not _only_places(statement):
                raise self._refusal(f"changes {variable} before it trains", statement)

    def _placed(self, value: ast.expr) -> ast.expr:
        """All of `value.to(device)`."""
        method = self._code.parents[value]
        call = self._code.parents.get(method)
        is_placed = isinstance(call, ast.Call) and call.func is method and _is_placement(call)
        return self._placed(call) if is_placed and isinstance(call, ast.Call) else value

    def _refusal(self, what: str, node: ast.stmt | ast.expr, way: str | None = None) -> DsccError:
        file = self._path.name
        advice = f"define {BUILDER}(), which returns the model to train"
        if self._model == BUILDER:
            advice += " when it is given nothing"
        return DsccError(
            f"{file} {what}, in code that dscc does not run",
            cite_line(str(self._path), node.lineno),
            advice,
            way,
            f"{file}:{self._model} is the model without that code",
        )


def _other_arguments(factory: Callable[..., Any], call: ast.Call, given: Collection[str]) -> dict[str, Any]:
    """Those that may differ from the defaults, each with its value as `--arg` takes it."""
    parameters = inspect.signature(factory).parameters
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


def _bound(statement: ast.Assign | ast.AnnAssign, position: int | None) -> list[str]:
    """The variables that get its whole value, or that at `position`. Empty if anything else gets it."""
    targets: list[Any] = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    if position is not None:
        is_plain = all(isinstance(x, ast.Tuple) and all(type(y) is not ast.Starred for y in x.elts) for x in targets)
        targets = [x for target in targets for x in target.elts[position : position + 1]] if is_plain else []
    return [x.id for x in targets] if all(isinstance(x, ast.Name) for x in targets) else []


def _lets_out(node: ast.AST) -> bool:
    is_stored = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    is_kept = isinstance(node, ast.Attribute) and node.attr in ("append", "add", "update")
    return is_stored or is_kept or isinstance(node, ast.Return | ast.Yield)


def _hints(node: ast.AST) -> list[ast.expr]:
    """Its parts that speak of a class, and do not call it."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass", "print"):
        return node.args
    if isinstance(node, ast.Compare):
        return [node]
    return [x for name in ("annotation", "returns") if (x := getattr(node, name, None))]


def _only_places(statement: ast.stmt) -> bool:
    value = statement.value if isinstance(statement, ast.Expr | ast.Assign) else None
    return isinstance(value, ast.Call) and _is_placement(value) and isinstance(value.func.value, ast.Name)  # type: ignore[attr-defined]


def _is_placement(call: ast.Call) -> bool:
    """A method that leaves the model the same to the engine, which places it and sets its mode."""
    method = call.func.attr if isinstance(call.func, ast.Attribute) else None
    casts = any(word in ast.unparse(x) for x in (*call.args, *call.keywords) for word in ("dtype", "float", "half"))
    return method in ("to", "cuda", "cpu", "train") and not casts

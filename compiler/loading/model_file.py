"""Finds the model in a Python file, and builds it."""

import ast
import copy
import importlib
import inspect
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import nn

from dscc.compiler.deferred.skeleton import intercepting_parameters, seeded, with_weights, without_weights
from dscc.compiler.ir.frames import blamed, cite_line
from dscc.compiler.loading.from_pretrained import Loading
from dscc.compiler.loading.overrides import Overrides
from dscc.compiler.loading.script.code import is_main_guard
from dscc.compiler.loading.script.main_check import BUILDER, ScriptMain
from dscc.compiler.loading.user_file import UserFile
from dscc.runtime.spec.errors import DsccError, nearest
from dscc.runtime.spec.manifest.origin import Origin

if TYPE_CHECKING:
    from dscc.compiler.loading.script.statements import Script

_HOOK_ARITIES = {"example_batch": 0, "loss": 2, "schedule": 1, "optimizer": 1, "scheduler": 1, "dataset": 0}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ADVICE = "correct that line, or the --arg values that reach it"
_IF_IT_FAILS_AT_IMPORT = (
    f"{_ADVICE}; if the model does not need it, build the model in {BUILDER}(), "
    'and move the rest under `if __name__ == "__main__":`'
)


class ModelFile:
    """The model that `file.py` or `file.py:NAME` stands for, as a skeleton, with the file's hooks."""

    def __init__(
        self, path: Path, name: str | None, overrides: Overrides, loading: Loading, *, recorded: Origin | None
    ) -> None:
        """Unless it is a stored run's, a file is refused of which dscc would ignore a part that matters."""
        self._given, self._loading, is_new = overrides, loading, recorded is None
        # A run of format 1 took only plain functions as hooks, and must go on as it began.
        self._takes_callables = recorded is None or recorded.derives
        with blamed(f"load {path.name}", _IF_IT_FAILS_AT_IMPORT):
            self._file = UserFile(path)
            self.sources = self._file.sources
            if any(b"from_pretrained" in source.read_bytes() for source in self.sources):
                importlib.import_module("transformers")  # Its loader is deferred only if it is imported beforehand.
            self._script = _as_script(self._file)
            self._stale = self._script is not None
            with loading.checked():
                self._overrides, self._module = without_weights(self._survey, large_on_meta=False)
        self._name = name or self._choose()
        if is_new:
            self._check_hooks()
        if is_new and name is None:
            self._check_main()
        self._action = f"build {self._name} of {path.name}"
        with blamed(self._action, _IF_IT_FAILS_AT_IMPORT if self._stale else _ADVICE), loading.checked():
            self.skeleton = without_weights(self._build_skeleton, large_on_meta=not self._stale)

    def hook(self, name: str) -> Any:
        """The file's function or other callable `name`, if it has one that takes that hook's arguments."""
        hook = vars(self._module).get(name)
        is_function = _acts_as_function(hook) if self._takes_callables else inspect.isfunction(hook)
        return hook if is_function and _takes(hook, _HOOK_ARITIES[name]) else None

    def materialize(self, seed: int) -> nn.Module:
        with blamed(self._action, _ADVICE), self._loading.checked(announce=True):
            return with_weights(lambda: self._build(*self._loaded(), seed), seed)

    def _survey(self) -> tuple[Overrides, ModuleType]:
        """Runs the file to see what it defines. If that makes parameters, each build must run it again."""

        def note_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
            self._stale = True
            return parameter

        with intercepting_parameters(note_parameter):
            return self._run(None)

    def _loaded(self) -> tuple[Overrides, ModuleType]:
        return self._run(self._name) if self._stale else (copy.deepcopy(self._overrides), self._module)

    def _build_skeleton(self) -> nn.Module:
        overrides, self._module = self._loaded()  # The hooks must see the classes of the traced model.
        return self._build(overrides, self._module, 0)

    def _run(self, wanted: str | None) -> tuple[Overrides, ModuleType]:
        overrides, module = copy.deepcopy(self._given), self._file.new_module()
        with self._file.siblings_first(), overrides.options():
            for statement in self._statements(wanted):
                builds = wanted is not None and wanted in _assigned(statement)
                with overrides.constructors(self._classes_behind(statement, module) if builds else ()):
                    self._file.run(statement, module)
        return overrides, module

    def _statements(self, wanted: str | None) -> list[ast.stmt]:
        body = self._file.tree.body
        if self._script is None:
            return body
        hooks = [node.name for node in body if isinstance(node, ast.FunctionDef) and node.name in _HOOK_ARITIES]
        if self._takes_callables:
            hooks += [
                name for node in body if _makes_function(node) for name in _assigned(node) if name in _HOOK_ARITIES
            ]
        lines = self._script.lines_for([wanted, *hooks] if wanted else [])
        return [statement for statement in body if statement.lineno in lines]

    def _build(self, overrides: Overrides, module: ModuleType, seed: int) -> nn.Module:
        if self._name not in vars(module) and self._name in self._variables():
            raise DsccError(
                f"{self._file.path.name} makes {self._name} only in a statement that dscc does not run",
                f"build it apart from the training, or define {BUILDER}()",
            )
        if self._name not in vars(module):
            known = {*vars(module), *self._definitions(), *self._variables()}
            offer = nearest(self._name, sorted(name for name in known if not name.startswith("__")))
            raise DsccError(f"{self._file.path.name} defines no {self._name}", offer)
        built = getattr(module, self._name)
        if callable(built) and not isinstance(built, nn.Module):
            definition = self._definitions().get(self._name)
            inner = self._classes_behind(definition, module) if isinstance(definition, ast.FunctionDef) else []
            # Seeded again, so that the weights do not depend on whether the file has just run.
            with self._file.siblings_first(), overrides.options(), seeded(seed):
                built = overrides.call(built, inner)
        overrides.check_all_used(f"{self._name} of {self._file.path.name}")
        return require_module(built, self._name)

    def _choose(self) -> str:
        """`build_model`, else the outermost module class; or the variable in which the file builds that."""
        definitions = self._definitions()
        builder = definitions.get(BUILDER)
        if isinstance(builder, ast.FunctionDef) and len(builder.args.args) > len(builder.args.defaults):
            return self._only(self._instances(BUILDER) or [BUILDER])
        if builder or BUILDER in vars(self._module):
            return BUILDER
        if self._script and len(optimized := self._script.optimized()) == 1:
            return optimized[0]
        classes = self._outermost_classes(self._module)
        if len(classes) == 1:
            instances = self._instances(classes[0])
            return instances[0] if len(instances) == 1 else self._only([*instances, *classes])
        if self._script:
            return self._only(classes or self._script.optimized() or sorted({"model"} & self._variables().keys()))
        return self._only(
            classes or [name for name, value in vars(self._module).items() if isinstance(value, nn.Module)]
        )

    def _check_hooks(self) -> None:
        """A function that the file itself calls is a script's own, and no hook."""
        calls = (node for node in ast.walk(self._file.tree) if isinstance(node, ast.Call))
        called = set(map(_head, calls))
        for name, argument in (("optimizer", "named"), ("scheduler", "optimizer"), ("dataset", "")):
            is_own = self._script is not None or name in called
            if _acts_as_function(vars(self._module).get(name)) and not is_own and self.hook(name) is None:
                binders = [x for x in self._file.tree.body if name in _names_bound(x)]
                raise DsccError(
                    f"{name}() of {self._file.path.name} takes other arguments than dscc gives it",
                    cite_line(str(self._file.path), binders[-1].lineno) if binders else None,
                    f"write it as {name}({argument}), or give it another name",
                )

    def _check_main(self) -> None:
        scope = vars(self._module)
        main = ScriptMain(
            self._file.path, self._file.tree, self._name, {x for x in scope if _is_module_class(scope[x])}
        )
        chosen: Any = scope.get(self._name)
        if _is_module_class(chosen) or (self._name == BUILDER and _acts_as_function(chosen)):
            main.require_built_alike(chosen, self._given.names)
        elif self._name != BUILDER:
            main.require_left_alone()

    def _only(self, candidates: list[str]) -> str:
        file = self._file.path.name
        if not candidates:
            raise DsccError(f"{file} defines no model", f"define {BUILDER}(), or name the model: {file}:NAME")
        if len(candidates) > 1:
            raise DsccError(
                f"{file} has several models: {', '.join(candidates)}",
                f"name one, as in {file}:{candidates[-1]}, or define {BUILDER}()",
            )
        return candidates[0]

    def _definitions(self) -> dict[str, ast.stmt]:
        return {node.name: node for node in self._file.tree.body if isinstance(node, _DEFINITIONS)}

    def _variables(self) -> dict[str, list[ast.stmt]]:
        variables: dict[str, list[ast.stmt]] = {}
        for statement in filter(_is_code, self._file.tree.body):
            for name in _assigned(statement):
                variables.setdefault(name, []).append(statement)
        return variables

    def _instances(self, factory: str) -> list[str]:
        """The variables to which the file assigns a call of `factory`, as in `model = Net(4).to(device)`."""
        return [
            name
            for name, statements in self._variables().items()
            if any(_head(getattr(statement, "value", None)) == factory for statement in statements)
        ]

    def _reached(self, node: ast.AST) -> set[str]:
        """The names that `node` mentions, itself or through the file's functions and tables."""
        through = self._variables() | {n: [d] for n, d in self._definitions().items() if isinstance(d, ast.FunctionDef)}
        nodes, names = [node], set[str]()
        for current in nodes:
            new = {inner.id for inner in ast.walk(current) if isinstance(inner, ast.Name)} - names
            names |= new
            nodes += [statement for name in new for statement in through.get(name, ())]
        return names

    def _outermost_classes(self, module: ModuleType) -> list[str]:
        """The file's module classes that no other builds or extends."""
        classes = {
            node.name: node
            for node in ast.walk(self._file.tree)
            if isinstance(node, ast.ClassDef) and _is_module_class(vars(module).get(node.name))
        }
        parts = {name for owner, node in classes.items() for name in self._reached(node) - {owner}}
        return [name for name in classes if name not in parts] or list(classes)

    def _classes_behind(self, node: ast.AST, module: ModuleType) -> list[type]:
        """The module classes that running `node` may call, but for torch's own."""
        values: Iterable[Any] = map(vars(module).get, sorted(self._reached(node)))
        return [cls for cls in values if _is_module_class(cls) and not cls.__module__.startswith("torch.")]


def require_module(built: object, builder: str) -> nn.Module:
    if not isinstance(built, nn.Module):
        raise DsccError(
            f"{builder} gives {type(built).__name__}, not a torch.nn.Module",
            "it must return the model itself, and nothing else",
        )
    return built


def _as_script(file: UserFile) -> "Script | None":
    """The file as a script, if importing it would start training."""
    code = filter(_is_code, file.tree.body)
    if not any(isinstance(node, ast.Call) for statement in code for node in ast.walk(statement)):
        return None
    from dscc.compiler.loading.script.statements import Script

    script = Script(file.text)
    return script if script.trains else None


def _is_code(statement: ast.stmt) -> bool:
    """Whether `statement` does more on import than define a function or a class."""
    return not is_main_guard(statement) and not isinstance(statement, _DEFINITIONS)


def _assigned(statement: ast.stmt) -> list[str]:
    nodes = ast.walk(statement) if _is_code(statement) else ()
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _names_bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.ImportFrom):
        return [alias.asname or alias.name for alias in statement.names]
    return [statement.name] if isinstance(statement, _DEFINITIONS) else _assigned(statement)


def _makes_function(statement: ast.stmt) -> bool:
    """Unlike a script's `optimizer = SGD(...)`, which is no hook and must not run."""
    value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
    maker = ast.unparse(value.func).rpartition(".")[2] if isinstance(value, ast.Call) else None
    return isinstance(value, ast.Lambda) or maker in ("partial", "cache", "lru_cache")


def _head(node: ast.expr | None) -> str | None:
    """`f` in `f(x).g(y)`."""
    while isinstance(node, ast.Call):
        if isinstance(node.func, ast.Name):
            return node.func.id
        node = node.func.value if isinstance(node.func, ast.Attribute) else None
    return None


def _is_module_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _acts_as_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type | nn.Module)


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True

"""Delivers the values of `--arg` to a builder, a constructor, its config or a script's options."""

import argparse
import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, get_args

from dscc.compiler.ir.frames import cite
from dscc.compiler.loading.configs import changed_config, changed_dataclass, field_names, is_transformers_config
from dscc.runtime.spec.errors import DsccError, nearest
from dscc.runtime.system.patches import patched, patched_value

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Overrides:
    """The values of one build. Each goes to the outermost place that has its name, and to no place inside that."""

    def __init__(self, values: Mapping[str, Any], *, derive: bool = True) -> None:
        """With `derive`, the fields that a config derives from those that are set follow them."""
        self._values, self._derive = dict(values), derive
        self._pending = dict(values)
        self._known: list[str] = []
        self._constructing = False

    @property
    def names(self) -> list[str]:
        return list(self._values)

    def check_all_used(self, model: str) -> None:
        if self._pending:
            name = next(iter(self._pending))
            known = list(dict.fromkeys(self._known))
            if len(places := _ending_in(name, known)) > 1:
                raise DsccError(f"{model} has several config fields {name!r}", f"name one: {', '.join(places)}")
            offer = nearest(name, known) or (f"it takes {', '.join(known[:20])}" if known else "it takes none")
            raise DsccError(f"{model} has no argument or config field {name!r}", offer)

    def call(self, factory: Callable[..., Any], inner: Iterable[type] = ()) -> Any:
        """Calls a builder or a class. What it does not take goes to the constructors of the classes `inner`."""
        bound = inspect.signature(factory).bind_partial()
        self._fill(factory, bound, self._pending)
        if any(p.kind is p.VAR_KEYWORD for p in bound.signature.parameters.values()):
            extra = self._take(list(self._pending), self._pending)
        else:
            extra = {}
        with self.constructors(inner):
            return factory(*bound.args, **bound.kwargs, **extra)

    @contextmanager
    def constructors(self, classes: Iterable[type]) -> Iterator[None]:
        """Changes the arguments of the user's own calls of `classes`."""
        offered = dict(self._pending)
        with ExitStack() as patches:
            if offered:
                for cls in classes:
                    patches.enter_context(patched(cls, "__init__", self._intercept(cls, offered)))
            yield

    @contextmanager
    def options(self) -> Iterator[None]:
        """Makes argparse read these values in place of the process's command line, which is dscc's."""
        original = argparse.ArgumentParser.parse_known_args

        def parse(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
            for action in parser._actions:
                if action.default is not argparse.SUPPRESS:
                    self._set_option(action)
            return original(parser, args or [], namespace)

        with patched(argparse.ArgumentParser, "parse_known_args", parse), patched_value(sys, "argv", sys.argv[:1]):
            yield

    def configure(self, config: Any, offered: Mapping[str, Any] | None = None) -> Any:
        """A copy of a config dataclass or a transformers config, with its fields set.

        A nested field may be named by the end of its dotted name, as `rope_theta` is, if no other ends so.
        """
        offered, names = dict(self._pending if offered is None else offered), field_names(config)
        changes = self._take(names, offered)
        for name in [name for name in offered if name in self._pending and self._derive]:
            if len(places := _ending_in(name, names)) == 1:
                changes[places[0]] = self._pending.pop(name)
        change = changed_config if is_transformers_config(type(config)) else changed_dataclass
        return change(config, changes, derive=self._derive) if changes else config

    def _take(self, names: Iterable[str], offered: Mapping[str, Any]) -> dict[str, Any]:
        names = list(names)
        self._known += names
        taken = {name: offered[name] for name in names if name in offered}
        for name in taken:
            self._pending.pop(name, None)
        return taken

    def _set_option(self, action: argparse.Action) -> None:
        action.required = False  # Most required options are the training's, which does not run.
        spellings = [action.dest, *(flag[2:] for flag in action.option_strings if flag.startswith("--"))]
        for value in self._take(spellings, self._values).values():
            # argparse applies an option's `type` to a default that is text.
            action.default = str(value) if action.type and type(value) in (int, float) else value

    def _intercept(self, cls: Any, offered: Mapping[str, Any]) -> Callable[..., None]:
        original = cls.__init__

        @functools.wraps(original)
        def construct(*args: Any, **kwargs: Any) -> None:
            if self._constructing:
                original(*args, **kwargs)
                return
            bound = inspect.signature(original).bind_partial(*args, **kwargs)
            self._fill(original, bound, offered)
            self._constructing = True
            try:
                original(*bound.args, **bound.kwargs)
            finally:
                self._constructing = False

        return construct

    def _fill(self, factory: Callable[..., Any], bound: inspect.BoundArguments, offered: Mapping[str, Any]) -> None:
        parameters = [p for p in bound.signature.parameters.values() if p.kind not in _VARIADIC and p.name != "self"]
        bound.arguments.update(self._take((p.name for p in parameters), offered))
        function = inspect.unwrap(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
        for parameter in parameters:
            value = bound.arguments.get(parameter.name, parameter.default)
            if _is_config(type(value)):
                bound.arguments[parameter.name] = self.configure(value, offered)
            elif (value is parameter.empty or value is None) and (cls := _config_class(function, parameter)):
                changes = self._take(_fields(cls), offered)
                if changes or value is parameter.empty:
                    left = {name: offered[name] for name in offered if name in self._pending}
                    bound.arguments[parameter.name] = self.configure(cls(**changes), left) if left else cls(**changes)
        missing = [p.name for p in parameters if p.default is p.empty and p.name not in bound.arguments]
        if missing:
            raise DsccError(
                f"{getattr(factory, '__qualname__', 'the model')} needs a value for {', '.join(missing)}",
                _definition(function),
                f"pass {' '.join(f'--arg {name}=VALUE' for name in missing)}, or give it in build_model()",
            )


def _definition(function: Callable[..., Any]) -> str | None:
    with suppress(OSError, TypeError):
        lines, number = inspect.getsourcelines(function)
        return cite(inspect.getfile(function), number, lines[0])
    return None


def _ending_in(name: str, fields: Iterable[str]) -> list[str]:
    return [field for field in fields if field.endswith(f".{name}")]


def _is_config(cls: object) -> bool:
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or is_transformers_config(cls))


def _fields(config: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(config) if field.init]


def _config_class(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """The config class that a parameter is annotated with, or the only one that has the fields read from it."""
    scope = getattr(function, "__globals__", {})
    annotation = parameter.annotation
    if isinstance(annotation, str):
        return next(filter(_is_config, map(scope.get, re.findall(r"\w+", annotation))), None)
    if annotation is not parameter.empty:
        return next(filter(_is_config, (annotation, *get_args(annotation))), None)
    read: list[str] = []
    with suppress(OSError, TypeError):
        read = re.findall(rf"\b{parameter.name}\.(\w+)", inspect.getsource(function))
    if not read and parameter.name not in ("config", "cfg", "args"):
        return None
    fits = {cls for cls in scope.values() if _is_config(cls) and {*_fields(cls), *dir(cls)}.issuperset(read)}
    return fits.pop() if len(fits) == 1 else None

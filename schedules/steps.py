"""A schedule's steps, as data."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dscc.runtime.spec.manifest.manifest import PlainStep
from dscc.runtime.spec.moe_options import MoeOptions


@dataclass(frozen=True)
class Match:
    """Something that `Schedule.find` found: a module, or a subgraph within one."""

    module: str
    line: str | None = None
    """Where a subgraph's last op is in the source."""
    pattern: Callable[..., Any] | None = field(default=None, repr=False)
    under: str = field(default="", repr=False)
    index: int = field(default=0, repr=False)
    count: int = field(default=1, repr=False)
    """It is number `index` of the `count` matches of `pattern` in the module `under`."""


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a `Schedule` method: on modules, by their `paths`, or on the matches of a `pattern`."""

    method: str
    paths: tuple[str, ...] = ()
    under: str = ""
    """The module that the schedule was narrowed to."""
    argument: Any = None
    """A replacement, an attention kernel, a pass, or the options of new experts."""
    pattern: Callable[..., Any] | None = None
    pick: int | None = None
    """The one match that it is about; None for all."""
    line: str | None = None
    """The user's line that recorded it."""

    def __str__(self) -> str:
        sch = f"sch[{json.dumps(self.under)}]" if self.under else "sch"
        found = f"{sch}.find({_spelled(self.pattern)})" + ("" if self.pick is None else f"[{self.pick}]")
        targets = [found] if self.pattern else [*map(json.dumps, self.paths)]
        if isinstance(self.argument, MoeOptions):
            last = [f"{name}={_spelled(value)}" for name, value in self.argument.given().items()]
        else:
            keyword = "impl=" if self.method == "replace_attention" else ""
            last = [] if self.argument is None else [keyword + _spelled(self.argument)]
        return f"{sch}.{self.method}({', '.join(targets + last)})"

    @classmethod
    def of(cls, plain: PlainStep) -> "Step":
        argument = MoeOptions(**plain.argument) if isinstance(plain.argument, dict) else plain.argument
        return cls(plain.method, plain.paths, plain.under, argument)

    @property
    def replaces_modules(self) -> bool:
        return self.method in ("replace", "replace_moe") and self.pattern is None

    @property
    def rewrites_graph(self) -> bool:
        """Whether it puts the user's code into the graph, which may then compute what no module does."""
        is_graph_step = self.method in ("replace", "replace_attention", "add_pass") and not self.replaces_modules
        return is_graph_step and callable(self.argument)

    def plain(self) -> PlainStep | None:
        """The step as a manifest holds it, unless it has Python objects."""
        if isinstance(self.argument, MoeOptions) and self.argument.expert is None:
            return PlainStep(self.method, self.paths, self.under, self.argument.given())
        if self.pattern or not isinstance(self.argument, str | None):
            return None
        return PlainStep(self.method, self.paths, self.under, self.argument)


def _spelled(value: Any) -> str:
    """A function or a class by its name, which must be defined where the step is pasted."""
    return (
        json.dumps(value)
        if isinstance(value, str)
        else getattr(value, "__name__", None) or " ".join(repr(value).split())
    )

"""A compiler for distributed training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dscc.runtime.spec.errors import DsccError, NonFiniteError, RunError
from dscc.runtime.spec.plan import Plan

if TYPE_CHECKING:
    from dscc.api import compile, create_schedule, initialize, load, parallelize, register_rule
    from dscc.runtime.engine.engine import Engine
    from dscc.runtime.engine.program import Program
    from dscc.schedules.schedule import Schedule
    from dscc.schedules.steps import Match

__all__ = [
    "DsccError",
    "Engine",
    "Match",
    "NonFiniteError",
    "Plan",
    "Program",
    "RunError",
    "Schedule",
    "compile",
    "create_schedule",
    "initialize",
    "load",
    "parallelize",
    "register_rule",
]


def __getattr__(name: str) -> Any:
    """The names that need torch are imported on first use, so that `dscc --help` answers at once."""
    if name in __all__:
        return getattr(import_module("dscc.api"), name)
    raise AttributeError(f"module 'dscc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

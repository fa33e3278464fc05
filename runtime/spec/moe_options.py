"""The settings of a routed layer that takes the place of a dense one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from dscc.runtime.spec.errors import DsccError

IMPLEMENTATIONS = ("dscc", "deepspeed")
MAX_EXPERTS = 4096


@dataclass(frozen=True, kw_only=True)
class MoeOptions:
    """See `Schedule.replace_moe`."""

    experts: int
    top_k: int
    expert: Callable[..., Any] | None = None
    capacity_factor: float | None = None
    balancing_weight: float = 0.01
    fp32_gate: bool = False
    impl: str = "dscc"
    use_tutel: bool = False

    def __post_init__(self) -> None:
        capacity, weight = self.capacity_factor, self.balancing_weight
        self._require("experts", _is_count(self.experts, MAX_EXPERTS), f"a whole number from 1 to {MAX_EXPERTS}")
        self._require("top_k", _is_count(self.top_k, self.experts), f"from 1 to the number of experts, {self.experts}")
        self._require("expert", self.expert is None or callable(self.expert), "a module, or a function that makes one")
        self._require("capacity_factor", capacity is None or (_is_amount(capacity) and capacity > 0), "above 0")
        self._require("balancing_weight", _is_amount(weight), "a number, 0 or more")
        self._require("impl", self.impl in IMPLEMENTATIONS, " or ".join(map(repr, IMPLEMENTATIONS)))
        for flag in ("fp32_gate", "use_tutel"):
            self._require(flag, isinstance(getattr(self, flag), bool), "True or False")
        if self.use_tutel and self.impl != "deepspeed":
            raise DsccError("use_tutel is an option of DeepSpeed's layer", 'add impl="deepspeed", or leave it out')

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {item.name: value for item in fields(self) if (value := getattr(self, item.name)) != item.default}

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise DsccError(f"{name} must be {wanted}, not {getattr(self, name)!r:.80}")


def _is_count(value: object, most: int) -> bool:
    return type(value) is int and 1 <= value <= most


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf

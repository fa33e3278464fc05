"""Has DeepSpeed drop a step that is not finite, as if it had never begun.

An exception would leave its engine, its timers and ZeRO's buffers half-way. So the error is held until DeepSpeed has
ended the step, which ZeRO does as after an overflow.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dscc.runtime.adapter.overrides import Override
from dscc.runtime.spec.errors import NonFiniteError

_COUNTS = ("global_steps", "global_samples", "skipped_steps")


class BadSteps:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._error: NonFiniteError | None = None
        Override.UPDATE.wrap(engine, self._update)
        if engine.zero_optimization_partition_weights():
            Override.ZERO_3_LOSS_SCALE.wrap(engine.optimizer, self._update_scale)
        elif engine.zero_optimization():
            Override.ZERO_LOSS_SCALE.wrap(engine.optimizer, self._update_scale)
            Override.ZERO_HEEDS_OVERFLOW.replace(engine.optimizer, True)

    def as_overflow(self, measure: Callable[[], Tensor]) -> Tensor:
        """The norm that `measure` returns. For a bad step it is infinite, at which ZeRO clears the gradients."""
        try:
            return measure()
        except NonFiniteError as error:
            self._hold(error)
            return torch.tensor(math.inf)

    def take(self) -> NonFiniteError | None:
        """The error of the step that has just ended, if it was dropped."""
        error, self._error = self._error, None
        return error

    def _hold(self, error: NonFiniteError) -> None:
        self._error = error.with_traceback(None)  # Its frames would keep the gradients alive.

    def _update(self, original: Callable[[Any], None], options: Any) -> None:
        engine = self._engine
        counts = {key: getattr(engine, key) for key in _COUNTS}
        try:
            original(options)
        except NonFiniteError as error:  # Without ZeRO, the optimizer's hook raises it before the step.
            self._hold(error)
            engine.zero_grad()
            engine.losses = None
        if self._error:
            vars(engine).update(counts)

    def _update_scale(self, original: Callable[[bool], None], has_overflow: bool) -> None:
        if not self._error:
            original(has_overflow)

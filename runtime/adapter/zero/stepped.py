"""Has the optimizer leave a parameter that no rank has reached as it is, with its state, as PyTorch does.

ZeRO shows the optimizer a partition as one tensor, with one count of steps. From the first step in which one of its
parameters is idle, the optimizer gets a view for each parameter instead, with a state of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor, optim

from dscc.runtime.adapter.overrides import Override
from dscc.runtime.rank.state import Bank, Span
from dscc.runtime.rank.usage import Usage


class Stepped:
    """The banks that an optimizer steps."""

    def __init__(self, optimizer: optim.Optimizer, banks: Sequence[Bank], usage: Usage) -> None:
        self._optimizer, self._banks, self._usage = optimizer, banks, usage
        self._views: dict[Tensor, list[Bank]] = {}
        """For each partition that is apart, a bank for each of its spans."""
        step = optimizer.step

        @wraps(step)
        def step_those_in_use(*args: Any, **kwargs: Any) -> Any:
            if not usage.idle and not self._views:
                return step(*args, **kwargs)
            return self._step(lambda: step(*args, **kwargs))

        if not all(bank.replicated for bank in banks):  # Without ZeRO, an idle parameter has lost its gradient.
            Override.OPTIMIZER_STEP.replace(optimizer, step_those_in_use)

    def banks(self) -> list[Bank]:
        return [part for bank in self._banks for part in self._views.get(bank.tensor, [bank])]

    def set_apart(self) -> None:
        for bank in self._banks:
            self._set_apart(bank)

    def join(self) -> None:
        """Each partition whose parameters have the same history is one tensor again."""
        state = self._optimizer.state
        for bank in (bank for bank in self._banks if bank.tensor in self._views):
            parts = zip(bank.spans, self._views[bank.tensor], strict=True)
            held = [(span, part.tensor) for span, part in parts if span.count]
            if len({_history(state[view], view) for _, view in held}) > 1:
                continue
            joined = dict(state[held[0][1]]) if held else {}
            for key in [key for key, value in joined.items() if _is_elementwise(value, held[0][1])]:
                joined[key] = torch.zeros_like(bank.tensor, dtype=joined[key].dtype, requires_grad=False)
                for span, view in held:
                    _part(joined[key], span).copy_(state[view].pop(key))
            for part in self._views.pop(bank.tensor):
                state.pop(part.tensor, None)
            state[bank.tensor] = joined

    def _step(self, step: Any) -> Any:
        idle, banks = self._usage.idle, {bank.tensor: bank for bank in self._banks}
        groups = [(group, group["params"]) for group in self._optimizer.param_groups]
        for group, tensors in groups:
            group["params"] = [y for x in tensors for y in (self._in_use(banks[x], idle) if x in banks else [x])]
        try:
            return step()
        finally:
            for group, tensors in groups:
                group["params"] = tensors
            for part in (part for parts in self._views.values() for part in parts):
                part.tensor.grad = None

    def _in_use(self, bank: Bank, idle: set[str]) -> list[Tensor]:
        """What the optimizer is to step of `bank`, with its gradients."""
        if any(span.name in idle for span in bank.spans):
            self._set_apart(bank)
        if bank.tensor not in self._views:
            return [bank.tensor]
        grad = bank.tensor.grad
        if grad is None:
            return [bank.tensor]
        used = []
        for span, part in zip(bank.spans, self._views[bank.tensor], strict=True):
            if span.count and span.name not in idle:
                part.tensor.grad = _part(grad, span)
                used.append(part.tensor)
        return used

    def _set_apart(self, bank: Bank) -> None:
        if bank.replicated or not bank.spans or bank.tensor in self._views:
            return
        state, parts = self._optimizer.state.pop(bank.tensor, {}), []
        for span in bank.spans:
            view = _part(bank.tensor.detach(), span)
            self._optimizer.state[view] = {key: _state_of(span, x, bank.tensor) for key, x in state.items()}
            parts.append(replace(bank, tensor=view, spans=[replace(span, offset=0)]))
        self._views[bank.tensor] = parts


def _part(flat: Tensor, span: Span) -> Tensor:
    return flat[span.offset : span.offset + span.count]


def _state_of(span: Span, value: Any, flat: Tensor) -> Any:
    """A parameter's own entry, from the one that the optimizer has for the partition `flat`."""
    if _is_elementwise(value, flat):
        return _part(value, span)
    return value.clone() if isinstance(value, Tensor) else value


def _is_elementwise(value: Any, flat: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == flat.shape


def _history(state: dict[str, Any], flat: Tensor) -> str:
    """Equal for two states that differ only in what they have for each element."""

    def plain(value: Any) -> Any:
        if _is_elementwise(value, flat):
            return None
        return value.tolist() if isinstance(value, Tensor) else value

    return repr(sorted((key, plain(value)) for key, value in state.items()))

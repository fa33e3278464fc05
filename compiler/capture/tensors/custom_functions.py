"""Catches the calls of `autograd.Function`s.

`apply` cannot be patched for that: models keep aliases of it, and in newer releases of torch it is C++ with no Python
below it. But that C++ asks the Function's class for `_backward_cls` when a call begins, then for `forward`, and last
for `setup_context` if the class has its own. So the metaclass can answer with others.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.function import FunctionCtx, FunctionMeta
from torch.utils._pytree import tree_map_only

from dscc.runtime.system.patches import patched


@contextmanager
def intercept_functions(on_function: Callable[..., Any]) -> Iterator[None]:
    """Send each `function.apply(*args)` to `on_function(function, run, *args)`, where `run()` makes the real call."""
    calls = _Calls(on_function)
    with patched(FunctionMeta, "__getattribute__", lambda function, name: calls.attribute(function, name)):
        yield


class _Calls:
    def __init__(self, on_function: Callable[..., Any]) -> None:
        self._on_function = on_function
        self._next_is_real = False
        self._answers: dict[tuple[type, str], Callable[..., Any]] = {}
        """What to give, once, in place of a class's attribute."""

    def attribute(self, function: type, name: str) -> Any:
        if name == "_backward_cls":
            if not self._next_is_real:
                # torch has turned gradients off by the time that it asks for `forward`.
                self._answers[function, "forward"] = partial(self._forward, function, torch.is_grad_enabled())
            self._next_is_real = False
        return self._answers.pop((function, name), None) or type.__getattribute__(function, name)

    def _forward(self, function: Any, grad_enabled: bool, *args: Any) -> Any:
        has_context = bool(args) and isinstance(args[0], FunctionCtx)
        inputs = args[1:] if has_context else args

        def new_tensor(result: torch.Tensor) -> torch.Tensor:
            # torch would take this view of a returned input itself, but with gradients off, which reads as a detach.
            return result.view_as(result) if any(result is x for x in inputs) else result

        with torch.set_grad_enabled(grad_enabled):
            results = self._on_function(function, partial(self._run, function, inputs), *inputs)
            results = tree_map_only(torch.Tensor, new_tensor, results)
        if not has_context:
            self._answers[function, "setup_context"] = lambda *_: None  # The real call has run it.
        return results

    def _run(self, function: Any, inputs: tuple[Any, ...]) -> Any:
        self._next_is_real = True
        try:
            return function.apply(*inputs)
        finally:
            self._next_is_real = False

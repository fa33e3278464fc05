"""The hooks that a user has put on a rank's parameters. Each sees one part of a step's gradient at a time."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dscc.runtime.spec.errors import DsccError

_MAGNITUDES = (2.0**-16, 1.0, 2.0**16)


class TrueHook:
    """Calls a hook with its part of the true gradient. One that changes a part must be linear, for parts to add up."""

    def __init__(self, hook: Callable[[Tensor], Tensor | None], name: str) -> None:
        self._hook, self._name = hook, name
        self.factor, self.sees_parts = 1.0, False
        self._is_linear = False

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        if self.factor == 1 and not self.sees_parts:
            return self._hook(grad)
        given = grad.to(torch.promote_types(grad.dtype, torch.float32)) / self.factor
        lent = given.clone()
        result = self._hook(lent)
        if result is None and torch.allclose(lent, given, 0, 0, equal_nan=True):
            return None
        if self.sees_parts and not self._is_linear:
            self._require_linear(given)
        return ((lent if result is None else result) * self.factor).to(grad.dtype)

    def _changed(self, grad: Tensor) -> Tensor:
        result = self._hook(grad)
        return grad if result is None else result

    def _require_linear(self, like: Tensor) -> None:
        first, second = torch.randn(2, *like.shape, generator=torch.Generator().manual_seed(0)).to(like)
        expected = self._changed(first.clone()) + self._changed(second.clone())
        for magnitude in _MAGNITUDES:
            found = self._changed((first + second) * magnitude) / magnitude
            if not (found - expected).norm() <= 1e-2 * expected.norm():
                raise DsccError(
                    f"the hook on {self._name} is not linear, and sees one rank's or one micro-batch's gradient",
                    "clip with gradient_clipping or clip_grad_norm_; in a plain loop, change grad after backward",
                )
        self._is_linear = True


class RuntimeHook:
    """A hook that dscc has put on a parameter, where all others are the user's."""


@dataclass(frozen=True)
class Averaging(RuntimeHook):
    """A hook that averages a gradient which is a sum over the rows of several ranks."""

    ranks: int

    def __call__(self, grad: Tensor) -> Tensor:
        return grad / self.ranks


def has_users_hook(parameter: nn.Parameter) -> bool:
    hooks = parameter._backward_hooks or {}
    return any(not isinstance(hook, RuntimeHook) for hook in hooks.values())


def adopt_hooks(held: Mapping[str, nn.Parameter], factor: float, sees_parts: Callable[[str], bool]) -> None:
    """Adapts the user's hooks on parameters, before a forward pass with gradients `factor` times the true ones."""
    for name, parameter in held.items():
        hooks = parameter._backward_hooks or {}
        ranks = 1
        for key, hook in hooks.items():
            if isinstance(hook, Averaging):
                ranks = hook.ranks
            elif not isinstance(hook, RuntimeHook):
                hook = hooks[key] = hook if isinstance(hook, TrueHook) else TrueHook(hook, name)
                hook.factor, hook.sees_parts = factor / ranks, sees_parts(name)


def require_no_late_hooks(held: Mapping[str, nn.Parameter], own: Collection[object] = ()) -> None:
    """Refuses post-accumulate-grad hooks, on ranks that finish their gradients after backward. `own` are dscc's."""
    for name, parameter in held.items():
        if any(hook not in own for hook in (parameter._post_accumulate_grad_hooks or {}).values()):
            raise DsccError(
                f"{name} has a post-accumulate-grad hook, which would run before the ranks' gradients are reduced",
                "do its work after backward",
            )

"""What the ops with a hand-written backward have in common."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from dscc.runtime.spec.errors import DsccError


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse `create_graph`. Under torch's `once_differentiable`, `autograd.grad` silently leaves such an op out."""

    @wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise DsccError("this program's fused ops have no second derivative", 'compile for tp1 with disable="all"')
        return backward(*args)

    return checked

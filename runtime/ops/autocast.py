"""Autocast for the model's own code. In the rest of a program, each cast is written out."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

Autocast = tuple[str, torch.dtype]
"""A type of device, and the dtype of the matmuls there."""


def autocasting(state: Autocast | None) -> AbstractContextManager[Any]:
    return torch.autocast(*state) if state else nullcontext()


class UnderAutocast:
    """Calls an `autograd.Function` as the model did, inside a region of autocast."""

    @staticmethod
    def apply(state: Autocast, function: Any, *args: Any) -> Any:
        with autocasting(state):
            return function.apply(*args)

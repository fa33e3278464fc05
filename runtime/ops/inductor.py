"""Runs a block's `forward` through `torch.compile`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from dscc.runtime.spec.errors import DsccError


@cache
def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """One graph serves all blocks of a class and all sizes above 1. Inductor keeps its kernels on the disk."""
    from torch.fx.experimental import _config as shapes

    # Or two sizes that are equal in the first batch would be taken as one, until a batch tells them apart.
    return shapes.patch(use_duck_shape=False)(torch.compile(forward, dynamic=True))  # type: ignore[attr-defined, no-any-return]


def require_compiler(device: torch.device) -> None:
    from torch._inductor import cpp_builder, exc

    try:
        if device.type == "cpu":
            cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        raise DsccError(
            "on a CPU, torch.compile needs a C++ compiler, and there is none",
            "install g++, or compile without --torch-compile",
        ) from error

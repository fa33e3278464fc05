"""Finds parameters that are two to PyTorch and lie in one place, so that each update of one changes the other."""

from collections import defaultdict
from itertools import pairwise

from torch import Tensor, nn

from dscc.runtime.spec.errors import DsccError


def require_apart(model: nn.Module) -> None:
    stretches = defaultdict[int, list[tuple[int, int, str]]](list)
    for name, parameter in model.named_parameters():
        if type(parameter) is nn.Parameter and parameter.numel():
            stretches[parameter.untyped_storage()._cdata].append((*_stretch_of(parameter), name))
    for sharing in stretches.values():
        for (_, end, first), (start, _, second) in pairwise(sorted(sharing)):
            if start < end:
                raise DsccError(
                    f"{first} and {second} are two parameters in one memory, and dscc would train them apart",
                    f"to tie them, make them one: {second} = {first}; to keep them apart, clone one",
                )


def _stretch_of(x: Tensor) -> tuple[int, int]:
    """Its first byte in its storage, and the one after its last."""
    start = int(x.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return start * x.itemsize, (last + 1) * x.itemsize

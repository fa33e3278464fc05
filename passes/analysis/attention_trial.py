"""Tries an attention kernel of the user's on made-up tensors, to learn what may be done with its calls."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dscc.compiler.capture.tensors import fake
from dscc.compiler.deferred.skeleton import seeded
from dscc.compiler.ir.graph import Original
from dscc.runtime.ops.attention.kernels import Kernel, call_kernel
from dscc.runtime.ops.attention.masked import attend
from dscc.runtime.program.device import local_device

SHORT = 256
"""Up to this length a trial is thorough. Beyond it, it has one row and few shares of the heads."""
LONG = 1024
"""Every kernel is tried at this length, and at a greater one once a batch has it."""
_LARGEST_MARK = 2**14
_UNIFORM = (torch.zeros, torch.ones, torch.full, torch.empty)
_FLASH_PACKAGES = ("flash_attn", "flash_attn_interface", "flash_attn_3")


@dataclass(frozen=True)
class OnAllHeads(Original):
    """A kernel that every rank runs on all of the heads."""


@dataclass(frozen=True)
class Use:
    """The sizes and options of one way in which a kernel is called."""

    heads: int
    key_heads: int
    lengths: tuple[int, int]
    widths: tuple[int, int]
    """Of a query or a key, and of a value."""
    dtype: torch.dtype
    causal: bool
    mask: torch.dtype | None


@dataclass(frozen=True)
class Nature:
    by_head: bool
    """Whether a head's result is the same whichever other heads the call has."""
    plain: bool
    """Whether it computes what `scaled_dot_product_attention` does, which may then stand in for it."""


def known_nature(kernel: Kernel) -> Nature | None:
    """The nature of flash-attn's own functions at every length, if they are given no option that changes the result."""
    options = _flash_options(kernel)
    return Nature(True, True) if options is not None and options.keys() <= {"deterministic"} else None


def untried_nature(kernel: Kernel) -> Nature:
    """Nothing is assumed of a kernel that does not run on this machine, unless it is flash-attn's own."""
    options = _flash_options(kernel)
    return Nature(options is not None and not any(isinstance(x, Tensor) for x in options.values()), plain=False)


def _flash_options(kernel: Kernel) -> dict[str, Any] | None:
    function, options = (kernel.func, kernel.keywords) if isinstance(kernel, partial) else (kernel, {})
    return options if (getattr(function, "__module__", None) or "").partition(".")[0] in _FLASH_PACKAGES else None


def nature_of(kernel: Kernel, use: Use) -> Nature | None:
    """What holds at the lengths of `use`. None if the kernel does not run at those on this machine."""
    ways = [(torch.device("cpu"), torch.float32), (local_device(), use.dtype)]
    if max(use.lengths) > LONG:  # A CPU would take minutes.
        ways.insert(0, (local_device(), torch.float32))
    for device, dtype in dict.fromkeys(ways):
        with suppress(Exception), seeded(0), torch.no_grad():  # The user's code, which may need a GPU or 16 bits.
            return _Trial(kernel, use, device, dtype).nature()
    return None


class _Trial:
    def __init__(self, kernel: Kernel, use: Use, device: torch.device, dtype: torch.dtype) -> None:
        def made_up(*sizes: int) -> Tensor:
            return torch.randn(2 if self._thorough else 1, *sizes).to(device, dtype)

        self._kernel, self._use, self._thorough = kernel, use, max(use.lengths) <= SHORT
        (queries, keys), (width, value_width) = use.lengths, use.widths
        self._query, self._key = made_up(use.heads, queries, width), made_up(use.key_heads, keys, width)
        self._value, self._mask = made_up(use.key_heads, keys, value_width), None
        # One key in thousands is lost in rounding. A channel that only the outermost keys fill shows if they are seen.
        self._value[..., 0] = 0
        self._value[:, :, [0, -1], 0] = min(keys / 4, _LARGEST_MARK)
        if use.mask is torch.bool:
            self._mask = (made_up(1, queries, keys) > 0) | (torch.arange(keys, device=device) == 0)
        elif use.mask:
            self._mask = made_up(1, queries, keys)
        self._tolerance = 1e-4 if torch.finfo(dtype).bits > 16 else 4 * torch.finfo(dtype).eps

    def nature(self) -> Nature:
        unsharded, others = self._call(slice(None), slice(None))
        usual = attend(self._query, self._key, self._value, self._mask, causal=self._use.causal)
        plain = self._agree(unsharded, usual)
        try:
            parts = ((unsharded[:, heads], *self._call(heads, keys)) for heads, keys in self._shares())
            return Nature(all(self._agree(got, want) and used == others for want, got, used in parts), plain)
        except Exception:  # As it will if it holds a value for each head.
            return Nature(False, plain)

    def _shares(self) -> Iterator[tuple[slice, slice]]:
        """Query and key heads that a rank may have: a single one, and any number of groups from either end."""
        groups = self._use.key_heads
        repeats = self._use.heads // groups
        yield slice(-1, None), slice(-1, None)
        counts = range(1, groups) if self._thorough else {groups // 2} - {0}
        for count in counts:
            yield slice(count * repeats), slice(count)
            yield slice(-count * repeats, None), slice(-count, None)

    def _call(self, heads: slice, key_heads: slice) -> tuple[Tensor, list[torch.Size]]:
        tensors = self._query[:, heads].clone(), self._key[:, key_heads].clone(), self._value[:, key_heads].clone()
        others = _OtherTensors(tensors)
        with others:
            return call_kernel(self._kernel, *tensors, self._mask, 0.0, self._use.causal, None), others.shapes

    def _agree(self, got: Tensor, want: Tensor) -> bool:
        return got.shape == want.shape and torch.allclose(got, want, rtol=self._tolerance, atol=self._tolerance)


class _OtherTensors(TorchFunctionMode):
    """Notes the shapes of the tensors that a kernel brings to its arguments.

    One with an entry for each head shows here, even if it has no effect on rows as short as the trial's.
    """

    def __init__(self, given: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._derived = set(given)
        self.shapes: list[torch.Size] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = _tensors((args, kwargs))
        if func in _UNIFORM or not self._derived.isdisjoint(tensors):
            self.shapes += [x.shape for x in tensors if x not in self._derived]
            self._derived.update(_tensors(result))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in fake.flatten(tree)[0] if isinstance(x, Tensor)]

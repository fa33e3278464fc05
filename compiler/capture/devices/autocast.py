"""Makes the casts that autocast would make on a type of device, on tensors that are not there.

No list of ops is kept here. torch's own autocast kernel for that device is shown tensors that claim to be on it, and
the call that it passes on is then made with the model's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from dscc.compiler.capture.tensors import fake
from dscc.compiler.capture.tensors.aliasing import Untraceable
from dscc.compiler.ir.graph import aten
from dscc.runtime.ops.autocast import Autocast
from dscc.runtime.program.device import TRACED_TYPES

# Their parts end in an op that takes fp32. They stay whole, as the passes know them so.
_CLASS_LOSSES = (aten.cross_entropy_loss.default, aten.nll_loss_nd.default)
# A library takes these whole, and casts by rules of its own.
_RECURRENCES = (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)


def autocast_on(device: str) -> Autocast | None:
    return (device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None


def any_autocast() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


@contextmanager
def only_autocast(state: Autocast | None) -> Iterator[None]:
    """Sets autocast to `state`, and turns it off for other devices.

    Unlike `torch.autocast`, this does not ask whether the device is there.
    """
    before = [(device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in TRACED_TYPES]
    for device in TRACED_TYPES:
        torch.set_autocast_enabled(device, state is not None and state[0] == device)
    if state:
        torch.set_autocast_dtype(*state)
    try:
        yield
    finally:
        for device, enabled, dtype in before:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def call_as_on(device: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function of torch's as if its tensors were on `device`. Only that device's autocast acts on them."""
    enabled = torch.is_autocast_enabled(device)
    with only_autocast(None):
        if not enabled:
            return function(*args, **kwargs)
        casts = _Casts(device)
        with fake.whole_ops(), casts:
            return function(*args, **kwargs)


class _Casts(fake.DispatchMode):
    def __init__(self, device: str, *, trial: bool = False) -> None:
        """A `trial` takes every composite op apart, to see whether anything in it is cast."""
        super().__init__()
        self._device, self._trial, self._as_outside = device, trial, fake.present_dispatch()
        self.has_cast = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = op, args, kwargs or {}
        if op.overloadpacket in _RECURRENCES and fake.is_fake(args[0]):
            raise Untraceable("forward runs a recurrent layer under autocast")
        if fake.has_autocast(op, self._device):
            call = _passed_on(self._device, *call)
        elif op in _CLASS_LOSSES:
            call = op, map_aggregate(args, _widened), call[2]
        elif fake.is_composite(op) and (self._trial or self._casts_inside(*call)):
            with self:
                return op.decompose(*args, **call[2])
        with self._as_outside():
            made = map_aggregate(call[1:], self._made)
            self.has_cast |= _dtypes(made) != _dtypes((args, kwargs))
            return call[0](*made[0], **made[1])

    def _made(self, value: Any) -> Any:
        if not isinstance(value, _Probe):
            return value
        return value.source if value.source.dtype is value.dtype else value.source.to(value.dtype)

    def _casts_inside(self, op: Any, args: Any, kwargs: Any) -> bool:
        """As in `square`, which is a `pow`. Any other composite op stays whole."""
        if op.is_view or op.namespace == "prim":
            return False
        with fake.on_real_tensors(), only_autocast(None), fake.whole_ops():
            trial = _Casts(self._device, trial=True)
            args, kwargs = map_aggregate((args, kwargs), fake.on_meta)
            with suppress(RuntimeError, ValueError, IndexError, TypeError), trial:  # It may need values.
                op(*args, **kwargs)
        return trial.has_cast


class _PassedOn(Exception):
    """Its arguments are the op that an autocast kernel goes on to, and those of that op."""


class _Probe(fake.Claiming):
    """Stands for `source`, cast to its own dtype."""

    source: Tensor
    claimed: torch.device

    @classmethod
    def of(cls, source: Tensor, dtype: torch.dtype, device: torch.device) -> "_Probe":
        with fake.on_real_tensors():
            probe = cls.with_dtype(dtype)
        probe.source, probe.claimed = source, device
        return probe

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.prim.device.default:
            return args[0].claimed
        if op is aten.to.dtype:
            return cls.of(args[0].source, args[1], args[0].claimed)
        raise _PassedOn(op, args, kwargs or {})


def _passed_on(device: str, op: Any, args: Any, kwargs: Any) -> Any:
    def probe(x: Any) -> Any:
        return _Probe.of(x, x.dtype, torch.device(device)) if isinstance(x, Tensor) else x

    try:
        fake.run_autocast_kernel(op, device, *map_aggregate((args, kwargs), probe))
    except _PassedOn as call:
        return call.args
    raise Untraceable(f"the autocast rule of {op} makes a result by itself")


def _widened(x: Any) -> Any:
    narrow = isinstance(x, Tensor) and x.is_floating_point() and x.dtype.itemsize < 4
    return _Probe.of(x, torch.float32, torch.device("cpu")) if narrow else x


def _dtypes(arguments: Any) -> list[torch.dtype]:
    """Those of the tensors, and any that the result is to have."""
    leaves = (x.dtype if isinstance(x, Tensor) else x for x in fake.flatten(arguments)[0])
    return [leaf for leaf in leaves if isinstance(leaf, torch.dtype)]

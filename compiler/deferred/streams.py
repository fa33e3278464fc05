"""Where the random numbers of a deferred constructor come from: one stream, or a seed for each tensor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dscc.compiler.deferred.replay import Op
from dscc.compiler.deferred.tensors import Deferred, Deferring
from dscc.compiler.deferred.tiles import Tiled
from dscc.runtime.system.patches import current, patched

aten = torch.ops.aten

LONG_STREAM = 10**9
"""So many draws take several seconds."""

# Each draws every element by itself. Any other random op keeps to the serial stream.
_SAMPLERS = {
    aten.normal_.default,
    aten.uniform_.default,
    aten.bernoulli_.float,
    aten.exponential_.default,
    aten.cauchy_.default,
    aten.log_normal_.default,
}
# The op that makes the tensor, and the sampler that then fills it.
_FACTORIES = {
    aten.randn: (aten.empty.memory_format, aten.normal_.default),
    aten.rand: (aten.empty.memory_format, aten.uniform_.default),
    aten.randn_like: (aten.empty_like.default, aten.normal_.default),
    aten.rand_like: (aten.empty_like.default, aten.uniform_.default),
}


class SerialStream(Deferring):
    """Defers initialisers that draw from one RNG stream, as in a plain build.

    It calls `when_long` once, as soon as `LONG_STREAM` numbers have been drawn.
    """

    def __init__(self, when_long: Callable[[], None]) -> None:
        super().__init__()
        self._when_long, self._drawn = when_long, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Deferred):
            before, self._drawn = self._drawn, self._drawn + result.numel()
            if before < LONG_STREAM <= self._drawn:
                self._when_long()
        return result


@contextmanager
def seed_for_each_tensor() -> Iterator[None]:
    """`Deferring`, in which filling a large tensor takes one number from the generator: the seed of its tiles."""
    truncated = current(torch.nn.init, "_no_grad_trunc_normal_")

    def truncated_by_tiles(tensor: Tensor, *args: float, generator: torch.Generator | None = None) -> Tensor:
        """torch's looks at the values to see if it must draw again, which would compute them on every rank."""
        if not isinstance(tensor, Deferred):
            return truncated(tensor, *args, generator=generator)  # type: ignore[no-any-return]
        with torch.no_grad():
            return tensor.copy_(_tiled("trunc_normal_", args, tensor, generator))

    with patched(torch.nn.init, "_no_grad_trunc_normal_", truncated_by_tiles), _Tiling():
        yield


class _Tiling(Deferring):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        generator = options.pop("generator", None)
        if func is aten.normal.float_float:
            mean, std, size = args
            blank = super().__torch_dispatch__(aten.empty.memory_format, types, (size,), options)
            return self._sampled(aten.normal_.default, blank, (mean, std), generator)
        if func.overloadpacket in _FACTORIES and options.keys().isdisjoint(("out", "names")):
            make, sampler = _FACTORIES[func.overloadpacket]
            return self._sampled(sampler, super().__torch_dispatch__(make, types, args, options), (), generator)
        if func in _SAMPLERS:
            return self._sampled(func, args[0], args[1:], generator)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _sampled(self, sampler: Any, target: Tensor, args: Sequence[Any], generator: torch.Generator | None) -> Any:
        if not isinstance(target, Deferred):
            return sampler(target, *args, generator=generator)
        # A bad argument must fail at the user's line, and not when a rank reads the tensor.
        sampler(torch.empty(1, dtype=target.dtype, device="cpu"), *args, generator=torch.Generator())
        values = _tiled(sampler.overloadpacket.__name__, args, target, generator)
        return super().__torch_dispatch__(aten.copy_.default, (), (target, values))


def _tiled(sampler: str, args: Sequence[Any], like: Tensor, generator: torch.Generator | None) -> Deferred:
    seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
    source = Tiled(sampler, tuple(args), seed, tuple(like.shape), like.dtype)
    return Deferred.result(Op(source, (), {}, makes=[torch.empty(like.shape, dtype=like.dtype, device="meta")]))

"""Notices a model's use of the random generators that the whole process shares, which a graph would lose."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from dscc.compiler.capture.tensors.aliasing import Untraceable
from dscc.compiler.capture.tensors.references import References
from dscc.compiler.deferred.skeleton import RNG_LOCK
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.patches import current

_UNUSED_SEED = 0x5EED_D5CC_5EED
"""The seed of torch's generator during a trace, until the model sets another."""


@contextmanager
def with_unused_seed() -> Iterator[None]:
    """Fake tensors draw nothing, so torch's generator then changes only if the model sets it."""
    with RNG_LOCK, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(_UNUSED_SEED)
        yield


def require_unseeded(line: str | None) -> None:
    if torch.initial_seed() != _UNUSED_SEED:
        raise DsccError(
            "forward seeds torch's generator and draws from it, and each step of dscc's has a stream of its own",
            line,
            "remove manual_seed; keep numbers that are to stay the same in a buffer",
        )


@contextmanager
def refusing_python_draws(references: References) -> Iterator[None]:
    """Refuses a run that draws from Python's or NumPy's generator. Another thread may draw from them meanwhile."""
    calls: list[Callable[..., Any]] = []

    def noting_calls(real: Callable[..., Any]) -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            calls.append(real)
            return real(*args, **kwargs)

        return function

    before, has_neighbours = _python_rng_state(), threading.active_count() > 1
    functions = _generator_functions() if has_neighbours else ()
    with references.patching({place: noting_calls(current(*place)) for place in functions}):
        yield
    if _python_rng_state() != before and (calls or not has_neighbours):
        raise Untraceable("forward draws from Python's or NumPy's random numbers instead of torch's", "draw from torch")


def _generator_functions() -> Iterator[tuple[ModuleType, str]]:
    """The public functions of `random` and `numpy.random`."""
    for module in (random, np.random):
        for name in vars(module)["__all__"]:
            if not isinstance(getattr(module, name), type):
                yield module, name


def _python_rng_state() -> tuple[Any, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position

"""Collects the values that a program compiled for diagnosis computes, and their gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor


@dataclass
class Sighting:
    value: Tensor
    gradient: Tensor | None = None


_sightings = ContextVar[dict[int, Sighting]]("sightings")


@contextmanager
def watching() -> Iterator[dict[int, Sighting]]:
    token = _sightings.set({})
    try:
        yield _sightings.get()
    finally:
        _sightings.reset(token)


def watch(x: Tensor, number: int) -> Tensor:
    sightings = _sightings.get({})
    if number not in sightings:  # Recomputation comes by a second time.
        sighting = sightings[number] = Sighting(x.detach().clone())
        if x.requires_grad:
            x.register_hook(lambda gradient: setattr(sighting, "gradient", gradient.clone()))
    return x

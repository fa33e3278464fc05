"""The ways in which a model's initialisers can draw their random numbers."""

from enum import StrEnum

from dscc.runtime.spec.errors import DsccError


class Init(StrEnum):
    SERIAL = "serial"
    """From one stream, as in a plain build."""
    PER_TENSOR = "per-tensor"
    """Each large tensor from a seed of its own, so that a rank draws only what it holds."""

    @classmethod
    def of(cls, given: object) -> "Init":
        if given not in tuple(cls):
            raise DsccError(f"init is {given!r}", f"use {' or '.join(repr(init.value) for init in cls)}")
        return cls(str(given))

"""The program that a user gets: compiled code, with the ways to run it on this rank."""

from functools import cached_property
from typing import Self

import torch

from dscc.runtime.engine.plain_module import PlainModule
from dscc.runtime.program.compiled import CompiledProgram, Weights
from dscc.runtime.program.device import local_device
from dscc.runtime.program.retarget import fitted
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.init import Init


class Program(CompiledProgram):
    @cached_property
    def graphs(self) -> dict[str, str]:
        """The training graphs as text, after each pass that ran, by its name. Asking compiles the model again."""
        try:
            return self.model.graphs(self.manifest)
        except DsccError as error:
            raise DsccError(f"cannot show the graphs of {self.manifest.model}", str(error)) from error

    def module(self, *, weights: Weights | None = None, seed: int = 0, init: str = "serial") -> PlainModule:
        """This rank's module for a plain PyTorch loop. Call it on every rank; the plan's ZeRO stage plays no part.

        `weights`, `seed` and `init` are as for `dscc.initialize`.
        """
        return PlainModule(self.for_device(), weights, seed, Init.of(init))

    def for_device(self, device: torch.device | str | None = None) -> Self:
        """This program if its code is the model on `device`, by default this process's; or else one whose code is."""
        return fitted(self, local_device() if device is None else torch.device(device))

"""Turns a call with the arguments of the model's `forward` into a batch, and the code that returns its results."""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dscc.runtime.program.compiled import CompiledProgram, tensors_of
from dscc.runtime.rank.micro_batch import Batch, Variant
from dscc.runtime.rank.module import RankModule
from dscc.runtime.spec.errors import DsccError

_IMPLIED = {"use_cache": False, "return_dict": True}
"""Options that scripts pass, and that say what a trace does anyway."""


class CallCompiler:
    """The code for such calls is compiled when it is first needed, for the layouts of `program`."""

    def __init__(self, program: CompiledProgram, module: RankModule, device: torch.device) -> None:
        self._program, self._module, self._device = program, module, device
        self._compiled = defaultdict[Hashable, list[CompiledProgram]](list)
        self.keep_logits = False

    @cached_property
    def _positions(self) -> list[str]:
        parameters = inspect.signature(self._program.model.module("").forward).parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    def batch_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        named = dict(zip(self._positions, args, strict=False)) if args else {}
        if len(named) < len(args) or not named.keys().isdisjoint(kwargs):
            raise DsccError(
                f"these arguments do not fit {self._program.manifest.model}.forward({', '.join(self._positions)})"
            )
        return tensors_of(named | {key: value for key, value in kwargs.items() if value is not _IMPLIED.get(key)})

    def variant(self, batch: Batch, *, training: bool) -> Variant:
        kind = self._device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        programs = self._compiled[self.keep_logits, autocast, torch.is_grad_enabled()]
        for program in programs:
            if code := program.find(batch, training=training):
                return self._module.bind(program, code)
        programs.append(program := self._program.for_calls(batch, keep_logits=self.keep_logits))
        return self._module.bind(program, (program.manifest.training if training else program.manifest.evaluation)[0])

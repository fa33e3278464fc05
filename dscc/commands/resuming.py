"""The weights of a run that is about to load a checkpoint, for which next to nothing is read or drawn."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from dscc.compiler.deferred import Deferring
from dscc.runtime.checkpoint.share import saved_buffers
from dscc.runtime.errors import DsccError
from dscc.runtime.init import Init
from dscc.runtime.program import Program, dtype_of
from dscc.runtime.weights import real


def placeholders(program: Program, seed: int, init: Init) -> dict[str, Tensor]:
    """Zeros for the parameters, and the buffers that the run started with under `seed` and `init`."""
    with Deferring():
        zeros = {x.name: torch.zeros(x.shape, dtype=dtype_of(x.dtype)) for x in program.manifest.parameters}
    return _buffers(program, seed, init) | zeros


def _buffers(program: Program, seed: int, init: Init) -> dict[str, Tensor]:
    """The serial stream is run only if a buffer that no checkpoint holds may depend on it."""
    with suppress(DsccError):  # The constructor may not be deferrable. Any other refusal comes again below.
        buffers = _buffers_among(program.model.weights(seed, Init.PER_TENSOR), program)
        unsaved = buffers.keys() - {layout.name for layout in saved_buffers(program.manifest)}
        # The compiled ones were made from another stream.
        if init is Init.PER_TENSOR or all(_equal(buffers[name], program.buffers[name]) for name in unsaved):
            return buffers
    return _buffers_among(program.model.weights(seed, init), program)


def _buffers_among(weights: Mapping[str, Tensor], program: Program) -> dict[str, Tensor]:
    layouts = program.manifest.buffers
    return {layout.name: real(weights[name]) for layout in layouts for name in layout.names if name in weights}


def _equal(built: Tensor, compiled: Tensor) -> bool:
    return torch.equal(built.to("cpu", compiled.dtype), compiled)

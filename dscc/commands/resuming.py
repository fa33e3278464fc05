"""The model of a run that is about to load a checkpoint: the one that it had, with next to nothing read or drawn."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from dscc.compiler.configs import quietly
from dscc.compiler.deferred import Deferring
from dscc.runtime.checkpoint.index import damaged, read_index
from dscc.runtime.checkpoint.share import saved_buffers
from dscc.runtime.errors import DsccError
from dscc.runtime.hub import Repo
from dscc.runtime.init import Init
from dscc.runtime.origin import Origin
from dscc.runtime.program import Program, dtype_of
from dscc.runtime.weights import real


def origin_of(checkpoint: Path) -> Origin | None:
    entry = read_index(checkpoint).model["origin"]
    try:
        return Origin(**entry) if entry else None
    except TypeError as error:
        raise damaged(checkpoint, f"its model's origin cannot be read: {error}") from error


def require_same_commits(old: Origin | None, new: Origin | None) -> None:
    """Another commit may have another config or tokenizer, and the weights would be the checkpoint's anyway."""
    recorded, found = defaultdict[str, set[str]](set), new.commits if new else {}
    for text, commit in old.commits.items() if old else ():
        recorded[Repo.parse(text).name].add(commit)
    for text, commit in found.items():
        if (known := recorded[Repo.parse(text).name]) and commit not in known:
            raise DsccError(
                f"{text} is at commit {commit}, and the run has trained {min(known)}", "give the model as before"
            )


def placeholders(program: Program, seed: int, init: Init) -> dict[str, Tensor]:
    """Zeros for the parameters, and the buffers that the run started with under `seed` and `init`."""
    with Deferring():
        zeros = {x.name: torch.zeros(x.shape, dtype=dtype_of(x.dtype)) for x in program.manifest.parameters}
    with quietly():  # It would say that weights start fresh.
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

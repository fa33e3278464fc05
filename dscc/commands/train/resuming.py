"""A run that is about to load a checkpoint: its data, and the model that it had, with next to nothing read or drawn."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from dscc.commands.settings import Saved
from dscc.commands.source_rows import Data
from dscc.compiler.deferred.tensors import Deferring
from dscc.compiler.loading.configs import quietly
from dscc.runtime.checkpoint.format.index import damaged, read_index
from dscc.runtime.data.reading.records import anchored
from dscc.runtime.engine.program import Program
from dscc.runtime.rank.weights import real
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.init import Init
from dscc.runtime.spec.manifest.origin import Origin
from dscc.runtime.system.hub import Repo
from dscc.runtime.tensors.dtypes import dtype_of


def origin_of(checkpoint: Path) -> Origin | None:
    entry = read_index(checkpoint).model["origin"]
    try:
        return Origin(**entry) if entry else None
    except TypeError as error:
        raise damaged(checkpoint, f"its model's origin cannot be read: {error}") from error


def require_same_commits(old: Origin | None, new: Origin | None) -> None:
    """Refuses a model at another commit than the run's.

    That may have another config or tokenizer, and the weights would be the checkpoint's anyway.
    """
    if not old or not new:
        return
    recorded = defaultdict[str, set[str]](set)
    for text, commit in old.commits.items():
        recorded[Repo.parse(text).name].add(commit)
    for text, commit in new.commits.items():
        known = recorded[Repo.parse(text).name]
        if known and commit not in known:
            raise DsccError(
                f"{text} is at commit {commit}, and the run has trained {min(known)}", "give the model as before"
            )


def correction(saved: Saved, spelling: str | tuple[str, ...] | None, data: Data) -> str | None:
    """A note, if the rows may differ from the run's only because the release that began it read them otherwise.

    Such a run has recorded no date. It was given the same data, and that is no single file of plain rows.
    """
    if "date" in saved.settings or data.batches.rows.identity == saved.data:
        return None
    old = saved.settings["data"]
    given = (spelling,) if isinstance(spelling, str) else spelling or ()
    if old is None or not given:
        is_corrected = old is None and not given and not data.plain
    else:
        is_single = len(given) == 1 and Path(old).is_file()
        is_corrected = any(_is_within(new, old) for new in given) and not (is_single and data.plain)
    if not is_corrected:
        return None
    return (
        "an earlier release began this run, and made other tokens or labels of its data, or read other files; "
        f"it goes on from row {saved.position:,} with the corrected data"
    )


def _is_within(new: str, old: str) -> bool:
    """Whether a spelling names the run's data, or a part of its folder."""
    place = str(anchored(new))
    return new == old or place == str(anchored(old)) or Path(place).is_relative_to(old)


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
        unsaved = buffers.keys() - {layout.name for layout in program.manifest.saved_buffers}
        # The compiled ones were made from another stream.
        if init is Init.PER_TENSOR or all(_equal(buffers[name], program.buffers[name]) for name in unsaved):
            return buffers
    return _buffers_among(program.model.weights(seed, init), program)


def _buffers_among(weights: Mapping[str, Tensor], program: Program) -> dict[str, Tensor]:
    layouts = program.manifest.buffers
    return {layout.name: real(weights[name]) for layout in layouts for name in layout.names if name in weights}


def _equal(built: Tensor, compiled: Tensor) -> bool:
    return torch.equal(built.to("cpu", compiled.dtype), compiled)

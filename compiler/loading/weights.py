"""A model's tensors by name, with large parameters as handles that a rank reads its parts from."""

import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

from dscc.compiler.deferred.slicing import UnreadableFile
from dscc.compiler.deferred.stored import deferring_loads, files_in, require_no_other_weights, stored_tensors
from dscc.compiler.deferred.streams import SerialStream, seed_for_each_tensor
from dscc.compiler.loading.source import open_model
from dscc.runtime.checkpoint.format.folder import is_checkpoint, newest
from dscc.runtime.rank.weights import note_once, real
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.init import Init


def weights_of(materialize: Callable[[int], nn.Module], seed: int, init: Init = Init.SERIAL) -> dict[str, Tensor]:
    """The tensors of `materialize(seed)`. No large parameter has memory yet, if the constructor allows."""
    try:
        with deferring_loads(), SerialStream(_offer_seeds) if init is Init.SERIAL else seed_for_each_tensor():
            model = materialize(seed)
    except Exception as error:
        # dscc's own refusals would only come again, after loading everything.
        if isinstance(error, UnreadableFile) or (isinstance(error, DsccError) and error.__cause__ is None):
            raise
        cause = "\n".join(str(error).splitlines()[:2])
        if init is not Init.SERIAL:
            raise DsccError(
                f"the {init} init needs a constructor whose weights can be deferred: {cause}",
                "change that line, or start from the serial stream, for which each rank builds the whole model",
            ) from error
    else:
        return _tensors(model)
    model = materialize(seed)
    note_once(f"each rank builds the whole model, as its weights cannot be deferred: {cause}")
    return _tensors(model)


def _offer_seeds() -> None:
    note_once(
        "each rank draws all of this model's initial weights, as they come from one serial stream. "
        'With --init per-tensor, or init="per-tensor", it draws only its own, from the same distributions.'
    )


def read_weights(name: str | os.PathLike[str], seed: int, init: Init = Init.SERIAL) -> dict[str, Tensor]:
    """The tensors of a safetensors file, a folder of them, or a transformers folder or hub name."""
    path = Path(name).expanduser()
    if is_checkpoint(newest(path) or path):
        raise DsccError(
            f"{path} holds a checkpoint, whose weights are in pieces",
            "go on from it with engine.load_checkpoint, or start from the folder that dscc export writes",
        )
    files = [path] if path.is_file() else files_in(path)
    if path.exists() and not files:
        require_no_other_weights(path)
        raise DsccError(f"{path} holds no .safetensors files", "leave out weights= to start from the model's own")
    if files and not (path / "config.json").is_file():
        return stored_tensors(files)
    # transformers knows how a checkpoint's names map to its model's.
    return weights_of(open_model(name).materialize, seed, init)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain tensor attributes, by every name that they have."""
    buffers = {id(buffer): real(buffer) for buffer in model.buffers()}
    return {
        f"{path}.{name}".lstrip("."): buffers.get(id(value), value)
        for path, module in model.named_modules(remove_duplicate=False)
        for name, value in (vars(module) | module._buffers | module._parameters).items()
        if isinstance(value, Tensor)
    }

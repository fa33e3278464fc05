"""Safetensors files as deferred tensors, also for the loaders that a model's constructor calls."""

import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from dscc.compiler.deferred import tensors as deferred
from dscc.compiler.deferred.replay import Op
from dscc.compiler.deferred.slicing import Stored, UnreadableFile
from dscc.compiler.deferred.tensors import Deferred, Deferring
from dscc.runtime.program.folder import is_program
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.patches import current, patched
from dscc.runtime.tensors.files import FileTensor, tensors_in

INDEX = "*.safetensors.index.json"
_PICKLED = {".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle"}
_UNFINISHED = {".incomplete", ".part", ".partial", ".crdownload", ".download", ".aria2", ".tmp"}
_OTHER_FORMATS = {
    *(".safetensors", ".gguf", ".ggml", ".h5", ".keras", ".pb", ".tflite", ".msgpack", ".onnx", ".npz", ".npy", ".ot"),
    *(".mlmodel", ".mlpackage", ".pdparams", ".nemo", ".distcp", ".tar", ".tgz", ".zip"),
}
_LFS_POINTER = b"version https://git-lfs"


def stored_tensors(files: Iterable[str | os.PathLike[str]]) -> dict[str, Tensor]:
    """The tensors of safetensors files, by name. Only the headers and the small tensors are read now."""
    tensors: dict[str, Tensor] = {}
    for file in (Path(file).absolute() for file in files):
        if not file.is_file():
            raise UnreadableFile(file, "the file is missing")
        try:
            with file.open("rb") as stream:
                if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise UnreadableFile(file, "it is only a Git LFS pointer, which git lfs pull replaces")
            with _disable_current_modes():
                tensors |= {name: _handle(name, place) for name, place in tensors_in(file).items()}
        except (OSError, SafetensorError) as error:
            raise UnreadableFile(file, error) from error
    return tensors


def _handle(name: str, place: FileTensor) -> Tensor:
    like = torch.empty(place.shape, dtype=place.dtype, device="meta")
    if like.numel() < deferred.SMALL:
        return place.read({})
    stored = Stored(place, name, zlib.crc32(place.head(256)))
    return Deferred.result(Op(stored, (), {}, makes=[like]))


def files_in(folder: Path) -> list[Path]:
    """The shards that the folder's index names, else all its safetensors files."""
    files = set[Path]()
    for index in folder.glob(INDEX):
        try:
            files |= {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DsccError(f"{index} is no index of safetensors files: {error!r}", "copy it again") from error
    return sorted(files or folder.glob("*.safetensors"))


def require_no_other_weights(folder: Path) -> None:
    """Refuses a folder without safetensors files if weights were meant to be there, as its model would start fresh."""
    below = (file for file in folder.glob("*/*") if not is_program(file.parent))
    downloads = folder.glob(".cache/huggingface/download/**/*.incomplete")
    for file in (*sorted(folder.iterdir()), *sorted(below), *downloads):
        suffixes = {suffix.lower() for suffix in file.suffixes}
        if suffixes & _UNFINISHED:
            raise DsccError(f"the download of {folder} is unfinished: it has {file}", "download it again")
        if suffixes & _PICKLED and file.name != "training_args.bin":
            raise DsccError(
                f"the weights in {file} are pickled, and loading a pickle can run code",
                "save them as safetensors, with save_pretrained()",
            )
        if suffixes & _OTHER_FORMATS:
            raise DsccError(
                f"dscc does not read the weights in {file}",
                f"save them in {folder} with save_pretrained(); to start fresh, give a folder with the config alone",
            )


@contextmanager
def deferring_loads() -> Iterator[None]:
    """Within it and `Deferring`, safetensors' `load_file` and transformers' `from_pretrained` read no weights."""
    with patched(safetensors.torch, "safe_open", _Opened), deferring_pretrained():
        yield


class _Opened:
    """What `load_file` needs of a file."""

    def __init__(self, filename: str | os.PathLike[str], **options: Any) -> None:
        self._file = filename

    def __enter__(self) -> "_Opened":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def get_tensors(self) -> dict[str, Tensor]:
        return stored_tensors([self._file])


@contextmanager
def deferring_pretrained(loaded: Callable[[nn.Module], None] = lambda model: None) -> Iterator[None]:
    """`from_pretrained` renames, converts and ties as ever, but deferred tensors. `loaded` then gets each model."""
    if "transformers" not in sys.modules:
        yield
        return
    from transformers import PreTrainedModel, core_model_loading

    load, finalize = PreTrainedModel._load_pretrained_model, PreTrainedModel._finalize_model_loading
    is_set = current(core_model_loading, "is_env_variable_true")

    def without_async_load(variable: str) -> bool:
        """A dispatch mode holds for one thread, so transformers must start no others."""
        return variable == "HF_DEACTIVATE_ASYNC_LOAD" or is_set(variable)

    def load_deferred(model: Any, state: Any, files: Any, *args: Any, **kwargs: Any) -> Any:
        if state is not None or not files or not all(file.endswith(".safetensors") for file in files):
            return load(model, state, files, *args, **kwargs)
        with (
            patched(core_model_loading, "is_env_variable_true", without_async_load),
            patched(core_model_loading, "tqdm", lambda items, **options: items),  # Nothing is loaded yet.
            _disable_current_modes(),
            Deferring(),
        ):
            return load(model, stored_tensors(files), files, *args, **kwargs)

    def finalize_and_tell(model: Any, *args: Any, **kwargs: Any) -> Any:
        # Tying a head pads its bias, which must stay deferred.
        with nullcontext() if _get_current_dispatch_mode() else Deferring():
            report = finalize(model, *args, **kwargs)
        loaded(model)
        return report

    with (
        patched(PreTrainedModel, "_load_pretrained_model", staticmethod(load_deferred)),
        patched(PreTrainedModel, "_finalize_model_loading", staticmethod(finalize_and_tell)),
    ):
        yield

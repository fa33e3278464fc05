"""Makes tensors on the CPU seem to be on the device that a model is traced for.

Fake tensors cannot be put on a GPU in every build of torch, and an opaque module needs real ones.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp import autocast_mode
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dscc.compiler.capture.devices.autocast import any_autocast, call_as_on
from dscc.compiler.capture.devices.questions import GPU, Questions
from dscc.compiler.capture.tensors import fake
from dscc.compiler.capture.tensors.aliasing import Untraceable
from dscc.compiler.ir.frames import is_library_file

CPU = torch.device("cpu")
_GETTERS = vars(torch._C.TensorBase)
_FROM_THE_DEVICE: dict[Any, Callable[[torch.device], Any]] = {
    _GETTERS["device"].__get__: lambda device: device,
    _GETTERS["is_cuda"].__get__: lambda device: device == GPU,
    _GETTERS["is_cpu"].__get__: lambda device: device == CPU,
    Tensor.get_device: lambda device: -1 if device == CPU else device.index,
}
_MOVES = {Tensor.cuda: "cuda", Tensor.cpu: "cpu"}


class Disguise(TorchFunctionMode):
    """Tells the model's code that its tensors are on the device being traced for. torch's own code is told the truth.

    It must be the innermost mode, so that it sees who calls.
    """

    def __init__(self, questions: Questions) -> None:
        super().__init__()
        self._questions, self._on_gpu = questions, questions.device == "cuda"
        self._on_host = WeakIdKeyDictionary()
        """On a GPU, the tensors that the model has made on the CPU, or moved there."""
        self._inside_call = False

    def is_on_host(self, tensor: Tensor) -> bool:
        return tensor in self._on_host

    def device_of(self, tensor: Tensor, caller: FrameType) -> torch.device | None:
        """The device that `caller` is told, or None if it gets the truth.

        `custom_fwd` is told too, as it casts only what is on its device.
        """
        file = caller.f_code.co_filename
        if self._inside_call or (is_library_file(file) and file != autocast_mode.__file__):
            return None
        self._questions.note(caller)
        return GPU if self._on_gpu and tensor not in self._on_host else CPU

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller, kwargs = sys._getframe(1), kwargs or {}
        if func in _FROM_THE_DEVICE and not args[0].is_meta and (device := self.device_of(args[0], caller)):
            return _FROM_THE_DEVICE[func](device)
        if func is Tensor.type and len(args) == 1 and not kwargs and self.device_of(args[0], caller) == GPU:
            return args[0].type().replace("torch.", "torch.cuda.")
        if func is Tensor.data_ptr and self._on_gpu and fake.is_fake(args[0]):
            raise Untraceable("forward hands a tensor's memory to a kernel")
        self._inside_call = True
        try:
            return self._call(func, args, kwargs, caller)
        finally:
            self._inside_call = False

    def _call(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        place, args, kwargs = _destination(func, args, kwargs)
        from_model = not is_library_file(caller.f_code.co_filename)
        casting = any_autocast()
        if not self._questions.last and (casting or (place and from_model)):
            self._questions.note(caller)
        if func in _MOVES:
            func, args, kwargs = _unmoved, args[:1], {}
        if not self._on_gpu:
            return call_as_on("cpu", func, args, kwargs) if casting else func(*args, **kwargs)

        if func in (torch.histc, Tensor.histc) and args and not args[0].is_floating_point():
            func = _histogram_of_integers
        given = _tensors(args, kwargs) if self._on_host or not (args and isinstance(args[0], Tensor)) else None
        from_host = given is not None and all(x in self._on_host for x in given) and (from_model or bool(given))
        to_host = from_host if place is None or (place == "cpu" and not from_model) else place == "cpu"
        if func in (Tensor.to, Tensor.type_as) and given and len(given) == 2:  # The second says where the first goes.
            from_host, to_host = (x in self._on_host for x in given)
        result = call_as_on("cpu" if from_host else "cuda", func, args, kwargs) if casting else func(*args, **kwargs)
        if func in (_unmoved, Tensor.to, Tensor.type_as) and to_host != from_host:
            result = result.clone()  # Between devices it is a copy, and the source stays where it is.
        if to_host:
            self._on_host.update({x: None for x in _tensors(result) if not any(x is old for old in given or ())})
        return result


def _unmoved(tensor: Tensor) -> Tensor:
    return tensor


def _histogram_of_integers(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """CUDA has this, and a CPU has not."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


def _tensors(*values: Any) -> list[Tensor]:
    return [leaf for leaf in fake.flatten(values)[0] if isinstance(leaf, Tensor)]


def _destination(func: Any, args: Any, kwargs: Any) -> tuple[str | None, Any, Any]:
    """The type of device that a call names for its result, and its arguments with the CPU in that place."""
    if func in _MOVES:
        return _MOVES[func], args, kwargs
    if func is Tensor.to and len(args) > 1 and (place := _type_of(args[1])):
        return place, (args[0], CPU, *args[2:]), kwargs
    if func is Tensor.type and len(args) > 1 and (name := _cuda_class(args[1])):
        return "cuda", (args[0], name.replace(".cuda.", "."), *args[2:]), kwargs
    if place := _type_of(kwargs.get("device")):
        return place, args, {**kwargs, "device": CPU}
    return None, args, kwargs


def _type_of(device: Any) -> str | None:
    if type(device) is int:
        return "cuda"
    name = str(device).partition(":")[0] if isinstance(device, str | torch.device) else None
    return name if name in ("cpu", "cuda") else None


def _cuda_class(kind: Any) -> str | None:
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
    return name if name.startswith("torch.cuda.") else None

"""Tensors that have a shape, a dtype and a device, and no values."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dscc.runtime.spec.errors import DsccError


class _Placeholder(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(cls, x: Tensor, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, x.shape, dtype=x.dtype, device=device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype})"


class Absent(_Placeholder):
    """A parameter whose values are with the engine. Any use of them is refused, as they would be stale."""

    path: str

    @classmethod
    def of(cls, parameter: nn.Parameter, path: str, device: torch.device) -> Any:
        absent = cls.like(parameter, device).requires_grad_(parameter.requires_grad)
        vars(absent).update(path=path, _is_param=True)  # By the second, torch takes it for an `nn.Parameter`.
        return absent

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise DsccError(
            f"the gradient of {self.path} is split over the ranks, and the trainer's model does not have it",
            "max_grad_norm clips it, and trainer.engine.keep_gradients() makes it readable",
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        paths: list[str] = []
        tree_map_only(cls, lambda x: paths.append(x.path), (args, kwargs))
        raise DsccError(
            f"{paths[0]} is split over the ranks, and the trainer's model does not have its values",
            "call the model as a whole; trainer.save_model() writes its weights, and trainer.engine can read them",
        )


class Blank(_Placeholder):
    """A result that has not been computed yet. So is what is computed from it, and asking for a value fails."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        devices: list[torch.device] = []
        tree_map_only(cls, lambda x: devices.append(x.device), (args, kwargs))
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs or {}))
        if "device" in kwargs:
            kwargs["device"] = "meta"
        return tree_map_only(Tensor, lambda x: cls.like(x, devices[0]), op(*args, **kwargs))


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")

"""Divides a call of a model into what its code takes at run time, and what is compiled into it."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dscc.compiler.capture.calling import Batch, call_forward
from dscc.runtime.program.compiled import tensors_of
from dscc.runtime.spec.errors import DsccError

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Kind:
    """What calls must agree in to share their code, beside the model's state and the forms of their tensors."""

    constants: Mapping[str, Any]
    keep_logits: bool
    has_gradients: bool

    def call(self, model: nn.Module, batch: Batch) -> Any:
        return call_forward(model, {**batch, **self.constants}, may_drop=False)


@dataclass(frozen=True)
class Request:
    kind: Kind
    batch: Batch
    training: bool


class Requests:
    """Reads the calls of one model."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._signature = model, inspect.signature(model.forward)
        forwards = {type(module).forward for module in model.modules()}
        self._named = {name for forward in forwards for name in inspect.signature(forward).parameters}

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, keep_logits: bool) -> Request:
        batch, constants = dict[str, Tensor](), dict[str, Any]()
        for name, value in self._by_name(args, kwargs).items():
            if isinstance(value, Tensor):
                batch[name] = value
            elif type(value) in (int, float) and name not in self._named:
                # Such a number only passes through `**kwargs`, and differs by the batch, as `max_length_q` does.
                batch[name] = torch.tensor(value)
            elif _is_plain(value):
                constants[name] = value
            else:
                raise DsccError(
                    f"the model is called with a {type(value).__name__} for {name!r}",
                    "pass tensors, numbers, text, booleans, None, and lists of all but the first",
                )
        kind = Kind(constants, keep_logits, torch.is_grad_enabled())
        return Request(kind, tensors_of(batch), self._model.training)

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if not args:
            return dict(kwargs)
        self._signature.bind(*args, **kwargs)  # This raises what the call would.
        names = [x.name for x in self._signature.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
        if len(args) > len(names):
            raise DsccError(f"{type(self._model).__name__}.forward has no names for these arguments", "pass keywords")
        return dict(zip(names, args, strict=False)) | dict(kwargs)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN)

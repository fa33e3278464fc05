"""What the modules that run their own code keep for themselves, as JSON."""

import base64
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from dscc.runtime.rank.own_code.original import State, mapped
from dscc.runtime.tensors.json_values import decoded, encoded

_TENSOR, _DTYPE, _DEVICE = "dscc tensor", "dscc dtype", "dscc device"


def encoded_state(path: str, state: State) -> dict[str, Any]:
    return {name: encoded(_plain(mapped(value, _packed)), f"{path}.{name}") for name, value in state.items()}


def decoded_state(entries: Mapping[str, Any], present: State, device: torch.device) -> State:
    """`present` is the module's, and gives containers their classes. Tensors go to `device`."""
    values = {name: _unpacked(decoded(entry, present.get(name)), device) for name, entry in entries.items()}
    return {name: _like(present.get(name), value) for name, value in values.items()}


def _packed(x: Any) -> Any:
    if isinstance(x, Tensor):
        data = save({"": x.detach().cpu().contiguous()})
        return {_TENSOR: base64.b64encode(data).decode()}
    if isinstance(x, torch.dtype):
        return {_DTYPE: str(x).removeprefix("torch.")}
    return {_DEVICE: x.type} if isinstance(x, torch.device) else x


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, deque) else value


def _unpacked(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_unpacked(item, device) for item in value)
    if type(value) is not dict:
        return value
    if _TENSOR in value:
        return load(base64.b64decode(value[_TENSOR]))[""].to(device, copy=True)
    if _DTYPE in value:
        return getattr(torch, value[_DTYPE])
    if _DEVICE in value:
        return torch.device("cpu") if value[_DEVICE] == "cpu" else device
    return {key: _unpacked(item, device) for key, item in value.items()}


def _like(present: Any, value: Any) -> Any:
    if isinstance(present, deque):
        return deque(value, present.maxlen)
    if isinstance(present, dict) and isinstance(value, dict):
        twin = present.copy()
        twin.clear()
        twin.update(value)
        return twin
    return value

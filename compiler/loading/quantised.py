"""Has transformers dequantise stored values on every device, and refuses those that it would take as they are."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, modeling_utils

from dscc.runtime.rank.weights import DEQUANTISE, is_quantised
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.patches import current, patched

_METHODS = ("fp8", "mxfp4")
"""transformers dequantises these by itself, with no other package and no kernel."""
_SCALES = ("weight_scale_inv", "scale", "qscale_weight")
"""The names under which it looks for the scales of an FP8 `weight`."""


@contextmanager
def dequantising() -> Iterator[None]:
    get_quantizer = current(modeling_utils, "get_hf_quantizer")
    load = current(modeling_utils, "convert_and_load_state_dict_in_model")

    def get_dequantizer(config: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
        for owner in _quantised_configs(config):
            fields = owner.quantization_config
            fields = fields if isinstance(fields, dict) else fields.to_dict()
            if (method := fields.get("quant_method")) not in _METHODS:
                raise DsccError(
                    f"the weights of {config.name_or_path or 'the model'} are quantised with {method}, "
                    f"and dscc dequantises only {' and '.join(_METHODS)}",
                    DEQUANTISE,
                )
            owner.quantization_config, asked = fields | {"dequantize": True}, None
        if asked is not None and not getattr(asked, "dequantize", False):
            raise DsccError("dscc does not train a model that is quantised on loading", "leave out quantization_config")
        return get_quantizer(config, asked, *args, **kwargs)

    def load_scaled(model: nn.Module, state_dict: Mapping[str, Any], load_config: Any, **options: Any) -> Any:
        quantisation = load_config.hf_quantizer and load_config.hf_quantizer.quantization_config
        _require_scales(model, state_dict, quantisation, load_config.pretrained_model_name_or_path)
        if block := getattr(quantisation, "weight_block_size", None):
            state_dict = _with_even_blocks(state_dict, block)
        return load(model=model, state_dict=state_dict, load_config=load_config, **options)

    with (
        patched(modeling_utils, "get_hf_quantizer", get_dequantizer),
        patched(modeling_utils, "convert_and_load_state_dict_in_model", load_scaled),
    ):
        yield


def _quantised_configs(config: Any) -> list[Any]:
    """`config` and those inside it that have a `quantization_config`."""
    inner = (x for x in vars(config).values() if isinstance(x, PreTrainedConfig))
    own = [config] if getattr(config, "quantization_config", None) else []
    return own + [found for part in inner for found in _quantised_configs(part)]


def _require_scales(model: nn.Module, state: Mapping[str, Any], quantisation: Any, where: str | None) -> None:
    floats = {_last_two(name) for name, x in model.named_parameters(remove_duplicate=False) if x.is_floating_point()}
    for name, stored in state.items():
        dtype = _like(stored).dtype
        if not is_quantised(dtype) or not (dtype.is_floating_point or _last_two(name) in floats):
            continue
        is_scale = name.rpartition(".")[2].endswith((*_SCALES, "_scale_inv", "_scales"))
        if not (quantisation and (is_scale or _scales_of(name, state))):
            lack = "its scales are missing" if quantisation else "the config has no quantization_config to read it by"
            raise DsccError(f"{name} is stored as {dtype} in {where or 'the weights'}, and {lack}", DEQUANTISE)


def _with_even_blocks(state: Mapping[str, Any], block: tuple[int, int]) -> dict[str, Any]:
    """transformers takes a weight's blocks to be equal. Where the last is short, smaller ones repeat the scales."""
    even = dict(state)
    for name, stored in state.items():
        like = _like(stored)
        if like.is_floating_point() and is_quantised(like.dtype) and (key := _scales_of(name, state)):
            grid = _like(state[key]).shape
            if len(grid) < 2:
                continue
            for dim, length in zip((-2, -1), block, strict=True):
                size = like.shape[dim]
                if size % length and 1 < grid[dim] == math.ceil(size / length):
                    starts = torch.arange(0, size, math.gcd(size, length))
                    even[key] = even[key][...].index_select(dim, starts // length)
    return even


def _scales_of(name: str, state: Mapping[str, Any]) -> str | None:
    module = name.removesuffix(".weight")
    return next((key for key in (f"{name}_scale_inv", *(f"{module}.{x}" for x in _SCALES)) if key in state), None)


def _last_two(name: str) -> tuple[str, ...]:
    """What a stored name and the model's have in common, whatever their prefixes."""
    return tuple(name.split(".")[-2:])


def _like(stored: Any) -> Tensor:
    """A stored value is a tensor, or a slice of safetensors' that has not been read."""
    if isinstance(stored, Tensor):
        return stored
    return torch.empty(stored.get_shape(), dtype=safetensors.torch._getdtype(stored.get_dtype()), device="meta")

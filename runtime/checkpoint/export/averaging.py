"""The mean of several checkpoints' tensors.

LoRA adds a product to a weight, and the mean of products is not the product of means. It is the product of the factors
side by side, so the mean of N adapters is one of N times their rank.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from dscc.runtime.spec.errors import DsccError

_FACTOR = re.compile(r"\.lora_(?:embedding_)?(?P<side>[AB])\.[^.]+(?:\.(?P<kind>weight|bias))?$")
_MERGE = "add --merge, for the mean of the merged weights"


def mean_of(values: Iterable[Tensor]) -> Tensor:
    """In fp32 at least, and exact where all agree. Of integers, such as a count of batches, it is the first."""
    remaining = iter(values)
    mean = next(remaining)
    if not (mean.is_floating_point() or mean.is_complex()):
        return mean
    for count, value in enumerate(remaining, 2):
        mean = mean.to(torch.promote_types(mean.dtype, torch.float32))
        value = value.to(mean.dtype)
        mean = torch.where(value == mean, mean, mean.lerp(value, 1 / count))
    return mean


def is_factor(name: str) -> bool:
    return bool(_FACTOR.search(name))


def joined_factors(name: str, values: list[Tensor], config: Mapping[str, Any]) -> Tensor:
    """The factor `name` of the mean adapter. peft divides by the rank, or by its root, and so takes the mean itself."""
    factor = _FACTOR.search(name)
    assert factor, f"{name} is no factor"
    if factor["side"] == "A":
        return torch.cat(values)
    joined = torch.stack(values).sum(0) if factor["kind"] == "bias" else torch.cat(values, 1)
    return joined / len(values) ** 0.5 if config.get("use_rslora") else joined


def config_of_mean(config: Mapping[str, Any], layers: Mapping[str, Any], count: int) -> dict[str, Any]:
    """That of the adapter which `joined_factors` makes of `count` with this `config` and these `layers`."""
    variants = [field for field, x in config.items() if field.startswith("use_") and x and field != "use_rslora"]
    if config["peft_type"] != "LORA":
        variants.append(config["peft_type"])
    if any(layer is None or layer.get("groups", 1) > 1 for layer in layers.values()):
        variants.append("layers that are no plain matrices")
    if variants:
        raise DsccError(f"no adapter is the mean of several with {variants[0]}", _MERGE)
    ranks = {pattern: count * rank for pattern, rank in config["rank_pattern"].items()}
    return {**config, "r": count * config["r"], "rank_pattern": ranks}


def require_no_adapters(facts: Mapping[str, Any], names: Iterable[str]) -> None:
    """A state dict keeps its shapes, and so has no room for the mean of adapters."""
    holders = [path for path, part in facts.get("parts", {}).items() if "adapter" in part]
    if "adapter" in facts or holders or any(map(is_factor, names)):
        raise DsccError(
            f"{facts['name']} has adapters, and the mean of their factors would not be the mean of the models",
            f"export --module {holders[0]}" if holders else _MERGE if "adapter" in facts else "leave out --average",
        )

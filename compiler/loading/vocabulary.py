"""Loads a pretrained model's tensors into one whose config has a larger vocabulary."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading

from dscc.runtime.rank.weights import note_once
from dscc.runtime.system.patches import current, patched


@contextmanager
def growing_vocabulary(stored: Any, wanted: Any, *, announce: bool) -> Iterator[None]:
    """Inside, each tensor that has an entry for each token of the `stored` config gets more, for the `wanted` one.

    A new entry is the mean of the old ones. A new token's logit is then the mean logit, so it takes next to no
    probability from the others. A row of small random numbers would have a logit near 0, which may be the largest.
    """
    before, after = (getattr(config.get_text_config(), "vocab_size", None) or 0 for config in (stored, wanted))
    if not 0 < before < after:
        yield
        return
    set_tensor = current(core_model_loading, "set_param_for_module")

    def set_grown(model: Any, name: str, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        target = attrgetter(name)(model)
        if isinstance(target, Tensor) and target.ndim == value.ndim:
            for dim in range(value.ndim):
                if (value.size(dim), target.size(dim)) == (before, after):
                    value = _grown(value, dim, after)
        return set_tensor(model, name, value, *args, **kwargs)

    with patched(core_model_loading, "set_param_for_module", set_grown):
        yield
    if announce:
        note_once(f"the vocabulary grows from {before:,} to {after:,} tokens, and the new ones start as the mean token")


def _grown(value: Tensor, dim: int, size: int) -> Tensor:
    sizes = [*value.shape[:dim], size - value.size(dim), *value.shape[dim + 1 :]]
    return torch.cat([value, value.mean(dim, keepdim=True).expand(sizes)], dim)

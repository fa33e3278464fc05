"""Weights in the form in which transformers publishes them: their ties, their names and their files."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dscc.runtime.checkpoint.format import shards
from dscc.runtime.checkpoint.format.shards import save_bytes, save_tensors

Tensors = Iterator[tuple[str, Tensor]]


def tie_as_trained(model: Any, identities: Mapping[str, str]) -> set[str]:
    """Have a skeleton's config say whether its embeddings are tied. Returns the names that loading then ties."""
    config = model.config
    # Some encoder-decoders scale their output by this field. Loading keeps apart what is stored with other values.
    is_free = hasattr(config, "tie_word_embeddings") and not config.is_encoder_decoder
    was_tied, ties = getattr(config, "tie_word_embeddings", False), model.all_tied_weights_keys
    if is_free and not was_tied:
        config.tie_word_embeddings = True
        ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    copies = {copy for copy, original in ties.items() if identities.get(copy, copy) == identities.get(original)}
    if is_free and was_tied and ties and not copies:
        for part in configs_in(config):
            part.tie_word_embeddings = False
    elif is_free and not was_tied and not (ties and copies == ties.keys() != model.all_tied_weights_keys.keys()):
        config.tie_word_embeddings = False
        copies &= model.all_tied_weights_keys.keys()
    return copies


def configs_in(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if part is not None:
            yield from configs_in(part)


def as_transformers_stores(model: Any, names: Mapping[str, str], read: Callable[[str], Tensor]) -> Tensors:
    """The tensors in the form of the published files. Mixtral's experts, say, are apart there."""
    for keys in conversion_groups(model, names):
        yield from converted(model, {key: read(names[key]) for key in keys})


def conversion_groups(model: Any, keys: Iterable[str]) -> Iterator[list[str]]:
    """Each key by itself, unless a conversion joins several tensors. Those are of one layer."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    patterns = [conversion.target_patterns for conversion in get_model_conversion_mapping(model, add_legacy=False)]
    joins = any(len(targets) > 1 or "*" in targets[0] for targets in patterns)
    for _, group in groupby(sorted(keys, key=lambda key: (_layer(key), key)), _layer if joins else None):
        yield list(group)


def converted(model: Any, tensors: Mapping[str, Tensor]) -> Tensors:
    """One of the `conversion_groups`, as it is published."""
    from transformers.core_model_loading import revert_weight_conversion

    wanted = {key: x for key, x in tensors.items() if key not in (model._keys_to_ignore_on_save or ())}
    yield from revert_weight_conversion(model, wanted).items()


def _layer(name: str) -> str:
    numbered = re.match(r".*?\.[0-9]+\.", name)
    return numbered[0] if numbered else name.rsplit(".", 2)[0]


def write_shards(tensors: Iterable[tuple[str, Tensor]], draft: Path) -> None:
    """One `model.safetensors`, or several files and an index, as transformers names them."""
    written: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = size = 0

    def flush() -> None:
        save_tensors(pending, draft / str(len(written)))
        written.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and size + tensor.nbytes > shards.SHARD_BYTES:
            flush()
            size = 0
        # A conversion returns views, which safetensors takes for ties.
        pending[name] = (
            tensor.clone(memory_format=torch.contiguous_format) if tensor._is_view() else tensor.contiguous()
        )
        total, size = total + tensor.nbytes, size + tensor.nbytes
    flush()
    if len(written) == 1:
        (draft / "0").rename(draft / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, keys in enumerate(written):
        file = (draft / str(number)).rename(draft / f"model-{number + 1:05}-of-{len(written):05}.safetensors")
        places |= dict.fromkeys(keys, file.name)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    save_bytes(json.dumps(index, indent=2).encode(), draft / "model.safetensors.index.json")

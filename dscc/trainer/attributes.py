"""What an objective keeps on its trainer, such as counters and lists of metrics.

In a pipeline only the last stage runs it in earnest. So a rehearsal must leave these alone, and the others get copies.
"""

import copy
from collections import deque
from collections.abc import Mapping, MutableMapping
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_SEQUENCES = (list, deque, set)


def of(trainer: Any) -> dict[str, Any]:
    """Without the data sets, which may be long lists."""
    return {name: value for name, value in vars(trainer).items() if name not in ("train_dataset", "eval_dataset")}


def copied(attributes: Mapping[Any, Any]) -> Any:
    """A copy that shares no container and no tensor with them. Other objects stay the same."""
    twin: Any = copy.copy(attributes)
    for key, value in attributes.items():
        if isinstance(value, dict):
            twin[key] = copied(value)
        elif isinstance(value, _SEQUENCES):
            twin[key] = copy.copy(value)
        elif type(value) is Tensor:
            twin[key] = value.clone()
    return twin


def changes(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> dict[Any, Any]:
    """The entries of plain data that differ, on the host. Of a dict, those are its own changes."""
    found = {}
    for key, value in now.items():
        old = before.get(key)
        if isinstance(value, dict):
            if inner := changes(value, old if isinstance(old, dict) else {}):
                found[key] = inner
        elif not _is_unchanged(value, old) and all(map(_is_data, tree_leaves(value))):
            found[key] = tree_map_only(Tensor, lambda x: x.detach().cpu(), value)
    return found


def apply(changed: Mapping[Any, Any], attributes: MutableMapping[Any, Any], device: torch.device) -> None:
    for key, value in changed.items():
        if isinstance(value, dict):
            apply(value, attributes.setdefault(key, {}), device)
        else:
            attributes[key] = tree_map_only(Tensor, lambda x: x.to(device), value)


def _is_unchanged(value: Any, old: Any) -> bool:
    if type(value) is type(old) is Tensor:
        return value.shape == old.shape and torch.equal(value, old)
    if isinstance(value, list | deque) and isinstance(old, list | deque):
        return len(value) == len(old) and all(x is y for x, y in zip(value, old, strict=True))
    return value is old


def _is_data(leaf: Any) -> bool:
    return leaf is None or type(leaf) is Tensor or isinstance(leaf, Number | str)

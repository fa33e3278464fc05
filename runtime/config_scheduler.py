"""Tries a config's scheduler before launch. Most configs have none, and are checked without importing torch."""

from collections.abc import Mapping
from typing import Any

from dscc.runtime.config_entries import AUTO, show
from dscc.runtime.errors import DsccError, nearest

_DEEPSPEEDS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")


def refuse_unknown_scheduler(name: str | None) -> None:
    if name is None or name in _DEEPSPEEDS:
        return
    from torch.optim import lr_scheduler

    if name not in lr_scheduler.__all__:
        raise DsccError(
            f"the DeepSpeed config's scheduler {show(name)} is neither DeepSpeed's nor torch's",
            nearest(name, [*_DEEPSPEEDS, *lr_scheduler.__all__]),
        )


def require_working_scheduler(values: Mapping[str, Any], *, own_optimizer: bool) -> None:
    """With `own_optimizer`, the user's will take the place of the config's, and may have any number of groups."""
    import torch

    from dscc.runtime.adapter.schedulers import try_scheduler
    from dscc.runtime.optimizer import from_config

    params = {key: 1.0 if x == AUTO else x for key, x in values["scheduler"].get("params", {}).items()}
    optimizer: torch.optim.Optimizer
    if own_optimizer:
        groups = max((len(x) for x in params.values() if isinstance(x, list)), default=1)
        optimizer = torch.optim.AdamW([{"params": [torch.zeros(1)]} for _ in range(groups or 1)])
    else:
        named = [(name, torch.nn.Parameter(torch.zeros(sizes))) for name, sizes in (("matrix", (1, 1)), ("bias", (1,)))]
        optimizer = from_config(values.get("optimizer"))(named)
    try_scheduler(values["scheduler"] | {"params": params}, optimizer)

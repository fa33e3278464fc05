"""The schedulers that a config may name. Most configs have none, and are checked without importing torch."""

from dscc.runtime.config.entries import show
from dscc.runtime.spec.errors import DsccError, nearest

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

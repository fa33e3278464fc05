"""Parameter groups that ZeRO needs, beside those that the user made."""

from collections.abc import Collection, Set
from typing import Any

from torch import nn, optim

from dscc.runtime.rank.module import RankModule

_OWN_KEYS = ("params", "param_names", "name", "moe")


def set_apart(
    chosen: Set[nn.Parameter], optimizer: optim.Optimizer, scheduler: Any, module: RankModule, **marks: Any
) -> Any:
    """Moves each group's `chosen` parameters to a new group with `marks`. Returns a scheduler that serves those too."""
    parents = [group for group in optimizer.param_groups if not chosen.isdisjoint(group["params"])]
    for parent in parents:
        moved = [p for p in parent["params"] if p in chosen]
        parent["params"] = [p for p in parent["params"] if p not in chosen] or [module.spare()]
        parent.pop("param_names", None)
        optimizer.param_groups.append(parent | {"params": moved} | marks)
    return _OnOwnGroups(scheduler, optimizer, parents) if scheduler and parents else scheduler


class _OnOwnGroups:
    """A scheduler sees only the groups that it was made for, and each new group follows the one it came from."""

    def __init__(self, scheduler: Any, optimizer: optim.Optimizer, parents: Collection[dict[str, Any]]) -> None:
        self._scheduler, self._optimizer, self._parents = scheduler, optimizer, parents

    def step(self, *args: Any, **kwargs: Any) -> None:
        everything, count = self._optimizer.param_groups, len(self._parents)
        self._optimizer.param_groups = everything[:-count]
        try:
            self._scheduler.step(*args, **kwargs)
        finally:
            self._optimizer.param_groups = everything
        for parent, group in zip(self._parents, everything[-count:], strict=True):
            group.update({key: value for key, value in parent.items() if key not in _OWN_KEYS})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)

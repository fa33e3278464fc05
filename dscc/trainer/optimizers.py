"""The trainer's optimizer keeps the groups and their settings, and its scheduler moves those. A rank's own steps."""

import inspect
from collections.abc import Mapping, Set
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dscc.runtime.rank.optimizer import Named

_NUMBER = "trainer_group"
"""A key of a rank's group: which of the trainer's it follows. Groups that ZeRO splits off inherit it."""
_MEMBERS = ("params", "param_names")


class RankOptimizer:
    """Builds a rank's optimizer after the trainer's, when it is called."""

    def __init__(self, leader: Optimizer, names: Mapping[Tensor, str], trained: Set[str]) -> None:
        self.leader, self._names, self._trained = leader, names, trained
        self._own: Optimizer | None = None

    def __call__(self, named: Named) -> Optimizer:
        held, groups = dict(named), []
        for number, group in enumerate(self.leader.param_groups):
            names = (self._names[parameter] for parameter in group["params"])
            groups.append(_settings(group) | {"params": [held[x] for x in names if x in held], _NUMBER: number})
        chosen = {self._names[parameter] for group in self.leader.param_groups for parameter in group["params"]}
        if others := self._trained - chosen:
            # The trainer clips by a norm that has their gradients too.
            groups.append({"params": [x for name, x in named if name in others], "lr": 0.0, _NUMBER: None})
        kind = type(self.leader)
        accepted = inspect.signature(kind).parameters
        self._own = kind(groups, **{key: x for key, x in self.leader.defaults.items() if key in accepted})
        return self._own

    def follow(self) -> None:
        """Takes over the rates, and whatever else a scheduler or a callback has set."""
        assert self._own is not None
        for group in self._own.param_groups:
            if group[_NUMBER] is not None:
                group.update(_settings(self.leader.param_groups[group[_NUMBER]]))


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [_settings(group) for group in optimizer.param_groups]


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}

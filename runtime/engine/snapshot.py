"""What forward passes change, as it was before a step, so that a step that is dropped leaves no trace."""

from typing import Any

import torch
from torch import Tensor

from dscc.runtime.rank.module import RankModule
from dscc.runtime.rank.own_code.original import Original, copied


class Snapshot:
    """Of running statistics and other updated buffers, and of the state of opaque modules. Most models have neither."""

    def __init__(self, module: RankModule) -> None:
        self._module = module
        self._buffers: dict[str, Tensor] = {}
        self._states: dict[Original, dict[str, Any]] = {}

    def extend(self) -> None:
        """Copies what it does not have yet. Call it before each forward pass, whose code may be new to the rank."""
        for name in self._module.mutable_buffers - self._buffers.keys():
            self._buffers[name] = self._module.buffer_values[name].detach().clone()
        for original in self._module.originals.stateful().values():
            if original not in self._states:
                self._states[original] = copied(original.state())

    def clear(self) -> None:
        self._buffers.clear()
        self._states.clear()

    @torch.no_grad()
    def restore(self) -> None:
        for name, value in self._buffers.items():
            self._module.buffer_values[name].copy_(value)
        for original, state in self._states.items():
            original.set_state(state)
        self.clear()

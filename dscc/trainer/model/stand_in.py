"""Makes a user's module stand in for its compiled programs.

It stays the same object, with its config and its adapters, so the trainer's code can look at it and switch it as ever.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from dscc.compiler.deferred.skeleton import meta_twin
from dscc.trainer.model.placeholders import Absent

_CHECKPOINTING = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
"""Recomputation is compiled in, so these have nothing to do. TRL would switch it around each call of a reference."""


class StandIn:
    """The module has its own parameters, absent ones while it stands in, or meta ones for a trace."""

    def __init__(self, model: nn.Module, device: torch.device, answer: Callable[[Any, Any], Any]) -> None:
        """`answer(args, kwargs)` serves its calls."""
        self.model = model
        self._own = dict(model.named_parameters())
        self._absent = {name: Absent.of(x, name, device) for name, x in self._own.items()}
        self._meta = {name: meta_twin(x) for name, x in self._own.items()}
        self.names = {x: name for each in (self._own, self._absent, self._meta) for name, x in each.items()}
        """Of the parameters of all three sets. An optimizer may have been built on any."""
        self.is_weightless = any(x.is_meta for x in self._own.values())
        self.is_standing = False
        self._released: set[str] = set()
        self._versions = self._own_versions()

        @wraps(model.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return answer(args, kwargs)

        # The second keeps the module's hooks from running here, as they are in the programs.
        self._overlay: dict[str, Any] = {"forward": forward, "_compiled_call_impl": forward}
        self._overlay |= dict.fromkeys(_CHECKPOINTING, lambda *args, **kwargs: None)
        self._covered = {name: vars(model)[name] for name in self._overlay if name in vars(model)}

    def begin(self) -> None:
        """From now on it stands in. Its own tensors leave the device."""
        for x in (*self._own.values(), *self.model.buffers()):
            if not (x.is_cpu or x.is_meta):
                x.data = x.data.cpu()
        self._stand()

    def end(self, trained: Iterable[tuple[str, Tensor]]) -> None:
        """From now on it is the model again, with these values for what was released, and for its buffers."""
        buffers = dict(self.model.named_buffers())
        for name, value in trained:
            if name in self._released:
                self._own[name].data = value.to("cpu", self._own[name].dtype, copy=True)
            elif name in buffers:
                buffers[name].data = value.to("cpu", buffers[name].dtype, copy=True)
        self._released.clear()
        self._step_aside(self._own)
        self._versions = self._own_versions()

    @contextmanager
    def as_itself(self) -> Iterator[None]:
        """Inside, it runs its own code, on parameters without values."""
        if not self.is_standing:
            yield
            return
        self._step_aside(self._meta)
        try:
            yield
        finally:
            self._stand()

    @property
    def has_released(self) -> bool:
        return bool(self._released)

    def own_weights(self) -> dict[str, Tensor]:
        """The parameters that it came with, but for those on the meta device."""
        return {name: x.detach() for name, x in self._own.items() if not x.is_meta}

    def release(self, names: Iterable[str]) -> None:
        """Frees these of its own parameters, which an engine has taken over."""
        for name in set(names) - self._released:
            if not (own := self._own[name]).is_meta:
                own.data = own.new_empty(0)
                self._released.add(name)

    def changed(self) -> list[str]:
        """The parameters that the user has written to or replaced since it last stood in."""
        now, versions = dict(self.model.named_parameters()), self._own_versions()
        replaced = [name for name in now | self._own if now.get(name) is not self._own.get(name)]
        return replaced or [name for name in versions if versions[name] != self._versions[name]]

    def _own_versions(self) -> dict[str, tuple[int, int]]:
        return {name: (x._version, x.data_ptr()) for name, x in self._own.items()}

    def _stand(self) -> None:
        self._install(self._absent)
        vars(self.model).update(self._overlay)
        self.is_standing = True

    def _step_aside(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._install(parameters)
        for name in self._overlay:
            del vars(self.model)[name]
        vars(self.model).update(self._covered)
        self.is_standing = False

    def _install(self, parameters: Mapping[str, nn.Parameter]) -> None:
        for module in self.model.modules():
            for key, present in module._parameters.items():
                if present in self.names:
                    module._parameters[key] = parameter = parameters[self.names[present]]
                    parameter.requires_grad_(present.requires_grad)

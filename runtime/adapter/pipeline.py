"""A compiled stage, as DeepSpeed's pipeline engine wants it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.runtime.pipe.module import PipelineModule
from torch import Tensor

from dscc.runtime.adapter.grid import connect_stages
from dscc.runtime.adapter.overrides import Override
from dscc.runtime.ops.boundary import Message
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.module import RankModule
from dscc.runtime.spec.manifest.manifest import Manifest

Stage = Callable[[Message], Message]


class Pipeline(PipelineModule):  # type: ignore[misc]
    """The compiler has made the stages, so this holds one finished stage and no list of layers."""

    def __init__(self, topology: Any) -> None:
        layers = [torch.clone] * topology.get_dim("pipe")
        super().__init__(layers, topology=topology, partition_method="uniform", dynamic_shape=True)
        self._stand_in: Stage | None = None

    def adopt(self, module: RankModule, tied: list[tuple[Tensor, Any]]) -> None:
        self.stage, self._tied = module, tied

    @contextmanager
    def running(self, stage: Stage | None) -> Iterator[None]:
        """Inside, `stage` is called for each micro-batch in the place of the rank's module."""
        self._stand_in = stage
        try:
            yield
        finally:
            self._stand_in = None

    def forward(self, received: Message) -> Any:
        """DeepSpeed runs backward from each floating result, and sends on the gradient of each floating input.

        The compiler cannot tell whether a model's own code passes a gradient, so the two are always linked.
        """
        stage = self._stand_in or self.stage
        if not torch.is_grad_enabled():
            return stage(received)
        received = _mapped(received, lambda x: _Linked.apply(x.requires_grad_()))
        entries = _floating(received) or [torch.zeros((), device=received[0].device, requires_grad=True)]
        return _mapped(stage(received), lambda x: _Linked.apply(x, *entries))

    @Override.TIED_WEIGHTS.in_subclass
    def get_tied_weights_and_groups(self) -> list[tuple[Tensor, Any]]:
        tied = [(weight, group) for weight, group in self._tied if weight.requires_grad]
        for weight, _ in tied:
            if weight.grad is None:  # DeepSpeed would skip the all-reduce that the other stages wait in.
                weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        return tied


class _Linked(torch.autograd.Function):
    """Has backward reach the `sources` too, but adds nothing to their gradients. By itself it leaves them zero."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *sources: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0], *[None] * (len(ctx.needs_input_grad) - 1)


def _floating(message: Message) -> list[Tensor]:
    return [x for x in ((message,) if isinstance(message, Tensor) else message) if x.is_floating_point()]


def _mapped(message: Message, function: Callable[[Tensor], Tensor]) -> Message:
    """With `function` of each floating tensor."""
    if isinstance(message, Tensor):
        return function(message)
    return tuple(function(x) if x.is_floating_point() else x for x in message)


def tied_groups(module: RankModule, manifest: Manifest, mesh: Mesh) -> list[tuple[Tensor, Any]]:
    """Each parameter that other stages hold too, with the group of its holders."""
    shared = [layout for layout in manifest.parameters if layout.trainable and len(layout.stages) > 1]
    holders = sorted({layout.stages for layout in shared})
    groups = {stages: connect_stages(mesh.topology, stages) for stages in holders}
    return [(module.held[layout.name], groups[layout.stages]) for layout in shared if layout.name in module.held]

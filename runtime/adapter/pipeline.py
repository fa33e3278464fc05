"""A compiled stage, as DeepSpeed's pipeline engine wants it."""

from typing import Any

import torch
from deepspeed.runtime.pipe.module import PipelineModule
from torch import Tensor

from dscc.runtime.adapter.grid import connect_stages
from dscc.runtime.adapter.overrides import Override
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.module import RankModule
from dscc.runtime.spec.manifest.manifest import Manifest


class Pipeline(PipelineModule):  # type: ignore[misc]
    """The compiler has made the stages, so this holds one finished stage and no list of layers."""

    def __init__(self, topology: Any) -> None:
        layers = [torch.clone] * topology.get_dim("pipe")
        super().__init__(layers, topology=topology, partition_method="uniform", dynamic_shape=True)

    def adopt(self, module: RankModule, tied: list[tuple[Tensor, Any]]) -> None:
        self.stage, self._tied = module, tied

    def forward(self, received: Tensor | tuple[Tensor, ...]) -> Any:
        """DeepSpeed runs backward from a floating result, and sends on the gradient of a floating input.

        The compiler cannot tell whether a model's own code passes a gradient, so the two are always linked.
        """
        if not torch.is_grad_enabled():
            return self.stage(received)
        first = _first(received)
        if first.is_floating_point():
            entry = _Linked.apply(first.requires_grad_(), None)
            received = _with_first(received, entry)
        else:
            entry = torch.zeros((), device=first.device, requires_grad=True)
        result = self.stage(received)
        first = _first(result)
        return _with_first(result, _Linked.apply(first, entry)) if first.is_floating_point() else tuple(result)

    @Override.TIED_WEIGHTS.in_subclass
    def get_tied_weights_and_groups(self) -> list[tuple[Tensor, Any]]:
        tied = [(weight, group) for weight, group in self._tied if weight.requires_grad]
        for weight, _ in tied:
            if weight.grad is None:  # DeepSpeed would skip the all-reduce that the other stages wait in.
                weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        return tied


class _Linked(torch.autograd.Function):
    """Has backward reach `source` too, but adds nothing to its gradient. If nothing else does, that is zero."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor | None) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0], None


def _first(message: Tensor | tuple[Tensor, ...]) -> Tensor:
    return message if isinstance(message, Tensor) else message[0]


def _with_first(message: Tensor | tuple[Tensor, ...], first: Tensor) -> Tensor | tuple[Tensor, ...]:
    return first if isinstance(message, Tensor) else (first, *message[1:])


def tied_groups(module: RankModule, manifest: Manifest, mesh: Mesh) -> list[tuple[Tensor, Any]]:
    """Each parameter that other stages hold too, with the group of its holders."""
    shared = [layout for layout in manifest.parameters if layout.trainable and len(layout.stages) > 1]
    holders = sorted({layout.stages for layout in shared})
    groups = {stages: connect_stages(mesh.topology, stages) for stages in holders}
    return [(module.held[layout.name], groups[layout.stages]) for layout in shared if layout.name in module.held]

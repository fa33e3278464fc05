"""The gradient of the whole model, from the pieces that ranks have when the optimizer is about to step."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dscc.runtime.rank.assemble import assemble
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.module import RankModule
from dscc.runtime.spec.errors import NonFiniteError
from dscc.runtime.spec.layout import Layout, selected_shape
from dscc.runtime.spec.manifest.manifest import Manifest
from dscc.runtime.tensors.counts import on_device
from dscc.runtime.tensors.dtypes import dtype_of
from dscc.runtime.tensors.parts import select


@dataclass(frozen=True)
class Piece:
    """A parameter's gradient, flattened, from `start` on. ZeRO leaves each data-parallel rank a piece."""

    parameter: nn.Parameter
    start: int
    values: Tensor


class Gradients:
    def __init__(self, module: RankModule, manifest: Manifest, mesh: Mesh) -> None:
        held = module.held
        self._held, self._usage, self._mesh = held, module.usage, mesh
        self._layouts = {parameter: module.layouts[name] for name, parameter in held.items()}
        self._names = [layout.name for layout in manifest.parameters if layout.trainable]
        """Of all ranks."""
        # An opaque module may branch on bits that tensor-parallel ranks round differently. The first one's way counts.
        abstains = [mesh.tp.rank > 0 and not layout.assignment for layout in manifest.parameters if layout.trainable]
        self._abstentions = {x: on_device(abstains, x, torch.float64) for x in {torch.device("cpu"), mesh.device}}
        self._dtype = torch.float64 if any(p.dtype is torch.float64 for p in held.values()) else torch.float32
        self.norm: float | None = None
        self.keep = False
        """Whether to keep a copy of each step's gradients for `full`."""
        self._kept: dict[nn.Parameter, Piece] = {}
        self._when, self._loss = "", torch.zeros((), device=mesh.device)

    def expect(self, step: int, loss: Tensor) -> None:
        """The number of the coming step, and the tensor that will by then hold this rank's part of its loss."""
        self._when, self._loss = f"step {step}: ", loss

    def unpartitioned(self) -> list[Piece]:
        """The gradients that count without ZeRO: the first replica's, as each replica has full ones."""
        first = (p for p, layout in self._layouts.items() if self._mesh.replicas_of(layout).rank == 0)
        return [Piece(p, 0, p.grad.flatten()) for p in first if p.grad is not None]

    def measure(self, pieces: Iterable[Piece], *, scale: float = 1.0, may_overflow: bool = False) -> Tensor:
        """The norm of the model's gradient, on every rank's host. Each element is counted by its one owner.

        The same all-reduce settles which parameters are idle.
        The pieces are `scale` times the gradient. With `may_overflow`, a norm that is not finite is no error.
        After a `NonFiniteError`, the norm and the kept gradients are still those of the step before.
        """
        mine, counted = [piece for piece in pieces if piece.parameter in self._layouts], list[Tensor]()
        for piece in mine:
            if (owned := self._layouts[piece.parameter].owned_locally(self._mesh.place)) is not None:
                counted.append((select(self._padded(piece), owned) if owned else piece.values).flatten())
        squares = _squared_norm(counted).to(self._mesh.device, non_blocking=True)
        terms = torch.cat([torch.stack([squares, self._loss.double()]), self._idle_votes(mine, self._mesh.device)])
        total, loss, *votes = self._mesh.sum(terms).tolist()
        norm = torch.tensor(math.sqrt(total) / scale, dtype=self._dtype)
        if not math.isfinite(loss):
            raise NonFiniteError(f"{self._when}the loss is {loss}, so the weights were left as they were")
        if not norm.isfinite() and not may_overflow:
            raise NonFiniteError(f"{self._when}the gradient's norm is {norm}, so the weights were left as they were")
        self._usage.idle = {name for name, x in zip(self._names, votes, strict=True) if x == self._mesh.plan.world}
        self.norm = math.inf if norm.isnan() else norm.item()
        if self.keep:
            self._kept = {piece.parameter: replace(piece, values=piece.values.float() / scale) for piece in mine}
        return norm

    def settle_idle(self, without_grad: Container[str]) -> None:
        """Finds idle parameters for a loop that may never `measure`. Voting on the hosts spares a device wait.

        As in PyTorch, a parameter has no gradient until backward reaches it on some rank. Then it has one on all.
        Those `without_grad` had none before this backward pass.
        """
        pieces = (Piece(p, 0, p.grad) for p in self._layouts if p.grad is not None)
        votes = self._idle_votes(pieces, torch.device("cpu")).tolist()
        unreached = {name for name, vote in zip(self._names, votes, strict=True) if vote}
        idle = set.intersection(*self._mesh.share(unreached))
        for name in unreached & self._held.keys():
            parameter = self._held[name]
            if name in idle and name in without_grad:
                parameter.grad = None
            elif name not in idle and parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def idle(self) -> list[nn.Parameter]:
        """This rank's parameters that no rank has reached in the step just measured."""
        return [self._held[name] for name in self._usage.idle if name in self._held]

    def full(self, layouts: Iterable[Layout]) -> dict[str, Tensor]:
        """The last step's gradients, before clipping, on rank 0. An idle parameter has none."""
        return assemble((x for x in layouts if x.name not in self._usage.idle), self._summed, self._mesh)

    def _idle_votes(self, pieces: Iterable[Piece], device: torch.device) -> Tensor:
        """For each parameter, 1 if this rank has not reached it, or abstains. One is idle if all ranks vote so.

        A user's loss may reach it by a way around the model, which leaves a gradient that is not zero.
        """
        missed = self._usage.take_missed().intersection(self._names)
        if not missed:
            return self._abstentions[device]
        votes = on_device([name in missed for name in self._names], device, torch.float64)
        places = {name: place for place, name in enumerate(self._names)}
        for piece in pieces:
            if (name := self._layouts[piece.parameter].name) in missed:
                is_zero = ~piece.values.any()
                votes[places[name]].mul_(is_zero.cpu() if votes.is_cpu else is_zero)
        return votes.maximum(self._abstentions[device])

    def _summed(self, layout: Layout) -> Tensor:
        parameter = self._held[layout.name]
        piece = self._kept.get(parameter) or Piece(parameter, 0, torch.zeros(0))
        part = self._padded(piece).to(self._mesh.device, dtype_of(layout.dtype), copy=True)
        if (replicas := self._mesh.replicas_of(layout)).size > 1:
            dist.all_reduce(part, group=replicas.processes)
        return part

    def _padded(self, piece: Piece) -> Tensor:
        """The piece in its parameter's shape, with zeros where other ranks have the values."""
        layout = self._layouts[piece.parameter]
        shape = selected_shape(layout.shape, layout.held(self._mesh.place) or {})
        after = math.prod(shape) - piece.start - piece.values.numel()
        return torch.nn.functional.pad(piece.values, (piece.start, after)).view(shape)


def _squared_norm(vectors: list[Tensor]) -> Tensor:
    """Of all together, in fp64. They lie on one device."""
    if not vectors:
        return torch.zeros((), dtype=torch.float64)
    if vectors[0].is_cpu:
        return torch.stack([*map(_squared_norm_on_cpu, vectors)]).sum()
    wide = torch.float64 if any(x.dtype is torch.float64 for x in vectors) else torch.float32
    return torch.stack(torch._foreach_norm(vectors, 2, wide)).double().square().sum()


def _squared_norm_on_cpu(values: Tensor) -> Tensor:
    if values.dtype is torch.float32:
        # Its `vector_norm` adds in one long fp32 chain, which loses 0.1% over ten million elements.
        return torch.stack([chunk @ chunk for chunk in values.split(2**18)]).sum(dtype=torch.float64)
    return torch.linalg.vector_norm(values, dtype=torch.float64).square()  # type: ignore[no-any-return]

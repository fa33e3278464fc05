"""Where a rank sits among the others."""

from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.distributed as dist

from dscc.runtime.comm.group import Group
from dscc.runtime.comm.hosts import Hosts
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.spec.layout import Layout, Place
from dscc.runtime.spec.plan import Plan

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh:
    """Ranks count through tp first, so that its frequent collectives stay within a machine; then dp; then pp."""

    plan: Plan
    rank: int
    device: torch.device
    tp: TensorGroup
    dp: Group = field(default_factory=Group)
    ep: Group = field(default_factory=Group)
    """Neighbours in dp that together hold one copy of the experts."""
    expert_dp: Group = field(default_factory=Group)
    """The ranks in dp that hold the same experts."""
    hosts: Hosts = field(default_factory=Hosts, kw_only=True)

    @classmethod
    def alone(cls, device: torch.device) -> "Mesh":
        return cls(Plan(), 0, device, TensorGroup(device=device))

    @property
    def place(self) -> Place:
        return Place(self.stage, self.tp.rank, self.ep.rank)

    def replicas(self, layout: Layout) -> Group:
        """The data-parallel ranks that hold the same part of a tensor as this one."""
        return self.expert_dp if layout.spread else self.dp

    @property
    def stage(self) -> int:
        return self.rank // (self.plan.tp * self.dp.size)

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.plan.pp - 1

    def rank_at(self, *, stage: int, dp_rank: int, tp_rank: int) -> int:
        return (stage * self.dp.size + dp_rank) * self.plan.tp + tp_rank

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Add `values` up over all ranks, in place."""
        if self.plan.world > 1:
            dist.all_reduce(values)
        return values

    def share(self, value: T) -> list[T]:
        """Every rank's `value`."""
        return self.hosts.share(value)

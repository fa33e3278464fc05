"""DeepSpeed's own MoE layer, as a module that holds all of its experts until it joins its ranks."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.moe import sharded_moe
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from torch import Tensor, nn
from torch.nn import functional as F

from dscc.runtime.adapter.overrides import Override
from dscc.runtime.comm.group import Group
from dscc.runtime.ops.experts.layer import add_balancing_loss
from dscc.runtime.ops.experts.parallel import OwnDispatch
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.spec.moe_options import MoeOptions

_GATE_SETTINGS = (
    "k capacity_factor eval_capacity_factor min_capacity noisy_gate_policy drop_tokens use_rts top2_2nd_expert_sampling"
)


class Layer(MoE, OwnDispatch):  # type: ignore[misc]
    experts_path = "deepspeed_moe.experts.deepspeed_experts"

    def __init__(self, width: int, experts: Sequence[nn.Module], **settings: Any) -> None:
        super().__init__(width, nn.Identity(), len(experts), **settings)
        self.deepspeed_moe.experts.deepspeed_experts = nn.ModuleList(experts)
        self._group = Group()
        self._count_load: Callable[[Tensor, int], None] | None = None
        gate = self.deepspeed_moe.gate
        noisy = gate.noisy_gate_policy not in (None, "None") or (gate.k == 2 and gate.top2_2nd_expert_sampling)
        habits = [habit for habit, has in (("drops tokens", gate.drop_tokens), ("samples", noisy)) if has]
        self.depends_on_plan = bool(habits)
        self.remark = "DeepSpeed's MoE layer runs its own code, and tp does not split it"
        if habits:
            self.remark += f"; it {' and '.join(habits)}, so its results depend on the plan"

    @classmethod
    def like(cls, old: Any) -> "Layer":
        """A model's layer with its settings. One that was built with only a rank's experts has them repeated."""
        inner = old.deepspeed_moe
        own, settings = inner.experts.deepspeed_experts, {key: vars(inner.gate)[key] for key in _GATE_SETTINGS.split()}
        experts = [*own, *(copy.deepcopy(own[number % len(own)]) for number in range(len(own), old.num_experts))]
        new = cls(inner.gate.wg.in_features, experts, use_tutel=inner.use_tutel, **settings)
        new.deepspeed_moe.gate.wg, new.use_residual = inner.gate.wg, old.use_residual
        if old.use_residual:
            new.mlp, new.coefficient = old.mlp, old.coefficient
        new.train(old.training)
        return new

    def join(self, group: Group, count_load: Callable[[Tensor, int], None]) -> None:
        self._group, self._count_load, inner = group, count_load, self.deepspeed_moe
        inner.num_local_experts = inner.experts.num_local_experts = self.num_experts // group.size
        del inner.experts.deepspeed_experts[inner.num_local_experts :]
        inner.ep_size, inner.ep_group, inner.gate.ep_group = group.size, group.processes, group.processes
        inner.gate.register_forward_hook(self._count)

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> Any:
        self._require_equal_sizes(hidden_states)
        with Override.MOE_GRID.replaced(groups, None):
            results = super().forward(hidden_states, used_token)
        self.deepspeed_moe.l_aux = None  # It would keep the autograd graph alive.
        return results

    def _count(self, gate: nn.Module, inputs: Any, results: Any) -> None:
        chosen = results[3].flatten().long()  # A dropped route has -1.
        if self._count_load:
            counts = chosen.new_zeros(self.num_experts + 1).scatter_add_(0, chosen + 1, torch.ones_like(chosen))
            self._count_load(counts[1:], len(chosen))

    def _require_equal_sizes(self, x: Tensor) -> None:
        """These gates size the all-to-all by their own rank's tokens, so unequal batches would hang it."""
        gate = self.deepspeed_moe.gate
        if self._group.size > 1 and (gate.drop_tokens or gate.k == 1):
            bounds = torch.tensor([1, -1], device=x.device) * (x.numel() // x.size(-1))
            dist.all_reduce(bounds, dist.ReduceOp.MAX, group=self._group.processes)
            most, fewest = bounds.abs().tolist()
            if most != fewest:
                raise RunError(
                    f"DeepSpeed's MoE layer needs equally many tokens on each rank, and got {fewest} and {most}; "
                    "pad the batches to one length"
                )


class DeepSpeedMoE(nn.Module):
    """What `replace_moe` makes for `impl="deepspeed"`: the layer, called as the MLP was."""

    def __init__(
        self, width: int, experts: Sequence[nn.Module], options: MoeOptions, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        if options.use_tutel and not sharded_moe.TUTEL_INSTALLED:
            raise DsccError("use_tutel needs Tutel, which is not installed", "install it, or leave use_tutel out")
        factor = options.capacity_factor or 1.0
        self.top_k, self.balancing_weight = options.top_k, options.balancing_weight
        self.layer = Layer(
            width,
            experts,
            k=options.top_k,
            capacity_factor=factor,
            eval_capacity_factor=factor,
            min_capacity=0,
            drop_tokens=options.capacity_factor is not None,
            use_rts=False,
            top2_2nd_expert_sampling=False,
            use_tutel=options.use_tutel,
        )
        self.layer.deepspeed_moe.gate.wg = nn.Linear(width, len(experts), bias=False, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        result, balancing_loss, _ = self.layer(x)
        if self.training and self.balancing_weight:
            add_balancing_loss(self.balancing_weight * balancing_loss)
        if self.top_k == 1:  # Its top-1 gate scales by the expert's probability, which would change the output.
            odds = F.linear(x.float(), self.layer.deepspeed_moe.gate.wg.weight.float()).softmax(-1)
            result = (result / odds.amax(-1, keepdim=True).detach()).to(result.dtype)
        return result  # type: ignore[no-any-return]

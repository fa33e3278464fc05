"""A rank's share of a program as an ordinary module, for a training loop without DeepSpeed's engine."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dscc.runtime.comm.buckets import in_buckets
from dscc.runtime.comm.group import Group
from dscc.runtime.comm.hosts import hosts, rank_and_world
from dscc.runtime.engine.initial_weights import starting_weights
from dscc.runtime.engine.plain_calls import Calls
from dscc.runtime.engine.plain_guards import (
    ASKED_BY_DDP,
    refusal_of_ddp,
    require_no_ddp,
    require_untouched,
    watch_optimizers,
)
from dscc.runtime.program.compiled import CompiledProgram, Weights
from dscc.runtime.rank.assemble import state_dict
from dscc.runtime.rank.gradients import Gradients
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.module import RankModule
from dscc.runtime.rank.parameter_hooks import Averaging, require_no_late_hooks
from dscc.runtime.rank.replicas import equalize
from dscc.runtime.rank.routing import Routing
from dscc.runtime.rank.weights import agreed
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.init import Init
from dscc.runtime.spec.topology import Axes
from dscc.runtime.tensors.rng import seeded


class PlainModule(nn.Module):
    """Its parameters are this rank's parts, under their original names. Every rank calls each method."""

    def __init__(self, program: CompiledProgram, weights: Weights | None, seed: int, init: Init) -> None:
        super().__init__()
        if program.plan.pp > 1:
            raise DsccError(
                f"a plain loop cannot run a pipeline (pp{program.plan.pp})", "use dscc.initialize and train_batch"
            )
        _, world = rank_and_world()
        plan = program.plan.fit(world)
        with hosts().patiently():
            tensors = starting_weights(program, weights, seed, init)

            from dscc.runtime.adapter.engine import Adapter  # Only now, as importing DeepSpeed takes seconds.

        mesh = Adapter(plan, program.manifest.recipe.tuning).mesh
        module = RankModule(program, agreed(tensors, mesh), mesh, apart=True)
        self._rank = _Rank(program, module, mesh, seed)  # Not a module itself, so it adds no names.
        for name, parameter in module.held.items():
            for alias in module.layouts[name].names:
                _register(self, alias, parameter)
        shards = (parameter for name, parameter in module.held.items() if module.layouts[name].assignment)
        watch_optimizers(module, shards)

    def __getattr__(self, name: str) -> Any:
        if name == ASKED_BY_DDP and self._rank.is_split:
            raise refusal_of_ddp(self._rank.mesh.plan)
        return super().__getattr__(name)

    @property
    def rank(self) -> int:
        return self._rank.mesh.rank

    @property
    def dp_rank(self) -> int:
        return self._rank.mesh.data_rank

    @property
    def dp_size(self) -> int:
        return self._rank.mesh.data_size

    @property
    def device(self) -> torch.device:
        return self._rank.mesh.device

    @property
    def balancing_loss(self) -> Tensor | None:
        """Of new experts in the last call, for the caller to add. None if the model's own loss has carried it."""
        return self._rank.calls.balancing_loss

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        rank = self._rank
        require_untouched(self, rank.module.held, rank.module.layouts)
        if rank.is_split:
            require_no_ddp(rank.mesh.plan)
        if rank.mesh.plan.world > 1:
            require_no_late_hooks(rank.module.held, [rank.reduce_afterwards])
        rank.turn += 1
        with seeded(self.device, rank.seed, rank.turn, *rank.mesh.rng_key):
            return rank.calls.run(rank.module, args, kwargs, self.training)

    def keep_logits(self) -> None:
        """From now on, return the logits that the fused loss would spare."""
        self._rank.calls.keep_logits = True

    def routing(self) -> Routing | None:
        """What the routers of all ranks did in the last call."""
        mesh, tally = self._rank.mesh, self._rank.module.tally
        totals = mesh.total(tally.values)
        totals[0] /= self.dp_size
        return tally.read(totals)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the norm of the whole model's gradient, and return that norm."""
        norm = self._rank.gradients.measure(self._rank.gradients.unpartitioned())
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return norm.to(self.device)

    def full_state_dict(self) -> dict[str, Tensor]:
        """On rank 0, the original model's state dict, on the CPU. On the other ranks, an empty dict."""
        return state_dict(self._rank.program.manifest, self._rank.module.value_of, self._rank.mesh)


class _Rank:
    def __init__(self, program: CompiledProgram, module: RankModule, mesh: Mesh, seed: int) -> None:
        self.program, self.module, self.mesh, self.seed, self.turn = program, module, mesh, seed, 0
        self.calls, self.gradients = Calls(program, module, mesh, mesh.ep), Gradients(module.held, module.layouts, mesh)
        self.is_split, self._last_backward = mesh.size(Axes.TP | Axes.EP) > 1, -1
        self._last_start, self._fresh = -1, set[str]()
        """The parameters that had no gradient when that backward pass started."""
        self.calls.on_backward = self._note_start
        for name, parameter in module.held.items():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self.reduce_afterwards)
                if module.layouts[name].spread:  # Its gradient is a sum over the rows of all of ep's ranks.
                    parameter.register_hook(Averaging(mesh.ep.size))

    def reduce_afterwards(self, _: Tensor) -> None:
        if (backward := torch._C._current_graph_task_id()) != self._last_backward:
            self._last_backward = backward
            torch.autograd.Variable._execution_engine.queue_callback(self._reduce)

    def _note_start(self) -> None:
        if (backward := torch._C._current_graph_task_id()) != self._last_start:
            self._last_start, self._fresh = backward, {name for name, x in self.module.held.items() if x.grad is None}

    def _settle_unused(self) -> None:
        """As in PyTorch, a parameter has no gradient until backward reaches it on some rank. Then it has on all."""
        held, missed = self.module.held, self.module.usage.take_missed()
        used = {name for name in missed & held.keys() if (grad := held[name].grad) is not None and grad.any()}
        idle = set.intersection(*self.mesh.share(missed - used))
        for name in (name for name in missed & held.keys() if held[name].requires_grad):
            if name in idle and name in self._fresh:
                held[name].grad = None
            elif name not in idle and held[name].grad is None:
                held[name].grad = torch.zeros_like(held[name])

    def _reduce(self) -> None:
        """What earlier backward passes left is equal on all replicas, so averaging it again changes nothing."""
        self._settle_unused()
        layouts, alike = self.module.layouts, defaultdict[Group, list[Tensor]](list)
        grads = [(layouts[name], x.grad) for name, x in self.module.held.items() if x.grad is not None]
        for layout, grad in grads:
            if (replicas := self.mesh.replicas_of(layout)).size > 1:
                alike[replicas].append(grad)
        for replicas, members in alike.items():
            in_buckets(partial(_average, replicas), members, self.mesh.device)
        equalize(grads, self.mesh)  # The optimizer is the user's, so equal gradients are what keeps replicas equal.
        with torch.no_grad():
            self.module.average_buffers()


def _average(replicas: Group, flat: Tensor) -> None:
    """The ranks' terms are summed in fp32 at least."""
    mean = flat.to(torch.promote_types(flat.dtype, torch.float32)).div_(replicas.size)
    flat.copy_(replicas.summed(mean)())


def _register(root: nn.Module, path: str, parameter: nn.Parameter) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        root = root._modules.setdefault(parent, nn.Module())  # type: ignore[assignment]
    root._parameters[name] = parameter

"""Finds the first op at which a program parts from the original model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from dscc import api
from dscc.commands.verify.dropout import without_dropout
from dscc.commands.verify.reference import is_changed
from dscc.commands.verify.unsharded import Unsharded
from dscc.models import model_of
from dscc.models.live import LiveModel
from dscc.passes.user.probes import Probe
from dscc.runtime.engine.program import Program
from dscc.runtime.ops.probes import Sighting, watching
from dscc.runtime.program.device import local_device
from dscc.runtime.spec.plan import Plan
from dscc.runtime.tensors.dtypes import dtype_of
from dscc.runtime.tensors.parts import select
from dscc.schedules.package import package
from dscc.schedules.schedule import History, Schedule
from dscc.schedules.traced import Traced


@dataclass(frozen=True)
class _Run:
    probes: list[Probe]
    sightings: dict[int, Sighting]


def first_difference(
    batch: dict[str, Tensor], seed: int, training: bool, tolerance: float, program: Program, *, unchanged: bool = False
) -> str | None:
    """A job for the ranks of one stage. Both sides are compiled again with probes, and run on one micro-batch.

    The other side is the program's own tp1 or, with `unchanged`, the model before any step of its schedule.
    """
    model, manifest, device = model_of(program), program.manifest, local_device().type
    changed = model.schedule(batch, manifest.dtype, device)
    if unchanged or not is_changed(program):
        source, dtype = model.original_source, dtype_of(manifest.dtype)
        plain = Schedule(History(source, Traced.of(source, batch, changed.traced.loss, dtype, device)))
    else:
        plain = model.schedule(batch, manifest.dtype, device)
    plan = Plan(tp=manifest.plan.tp, sp=manifest.plan.sp)
    probed, probes = _with_probes(changed, plan, manifest.recipe.derive, training)
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "SGD", "params": {"lr": 0.0}}}
    engine = api.initialize(probed, config=config, seed=seed)
    with without_dropout(), watching() as sightings:
        engine.train_batch([batch])
    on_device = {key: value.to(engine.device) for key, value in batch.items()}
    return _Comparison(
        _Run(probes, sightings), _original(plain, on_device, seed, training), engine.rank, tolerance
    ).first()


def _with_probes(schedule: Schedule, plan: Plan, derive: bool, training: bool) -> tuple[Program, list[Probe]]:
    if not training:
        schedule.history.traced = replace(schedule.traced, training=schedule.traced.evaluation)
    built = package(schedule, plan, derive=derive, probe=True)
    return LiveModel.program(schedule, built), built.probes


def _original(schedule: Schedule, batch: dict[str, Tensor], seed: int, training: bool) -> _Run:
    """At tp1, on this rank alone."""
    program, probes = _with_probes(schedule, Plan(), False, training)
    unsharded = Unsharded(program, seed, next(iter(batch.values())).device)
    with without_dropout(), watching() as sightings:
        unsharded.loss(batch, training=True).backward()
    return _Run(probes, sightings)


class _Comparison:
    """Every rank takes the same decisions, because each error is summed over the ranks."""

    def __init__(self, got: _Run, want: _Run, rank: int, tolerance: float) -> None:
        self._got, self._rank, self._tolerance = got, rank, tolerance
        wanted = {probe.key: want.sightings[number] for number, probe in enumerate(want.probes) if probe.key}
        self._wanted = {number: wanted[probe.key] for number, probe in enumerate(got.probes) if probe.key in wanted}

    def first(self) -> str | None:
        probes = self._got.probes
        for number in self._wanted:
            if self._differs(self._got.sightings[number].value, self._part(number, self._wanted[number].value)):
                return f"the first value that differs comes from {self._new_among(probes[number].sources, number)}"
        for number in reversed(self._wanted):
            want = self._wanted[number].gradient
            if want is not None and self._differs(self._gradient(number), want):
                # A value's gradient is made by the backward of the ops that use it.
                users = [other for other, probe in enumerate(probes) if number in probe.sources]
                return (
                    f"the first gradient that differs comes from {self._new_among(users, min(users, default=number))}"
                )
        return None

    def _new_among(self, numbers: Iterable[int], otherwise: int) -> str:
        """An op that the original lacks could not be compared itself, so it is the likelier cause."""
        return self._got.probes[next((n for n in numbers if n not in self._wanted), otherwise)].description

    def _part(self, number: int, unsharded: Tensor) -> Tensor:
        for dim, assignment in enumerate(self._got.probes[number].held or ()):
            if assignment:
                blocks = unsharded.unflatten(dim, (-1, assignment.size))
                unsharded = select(blocks, {dim + 1: assignment.runs[self._rank]}).flatten(dim, dim + 1)
        return unsharded

    def _gradient(self, number: int) -> Tensor:
        """The unsharded gradient: of a local value, the sum of the ranks' terms."""
        sighting, like = self._got.sightings[number], self._wanted[number].value
        gradient = torch.zeros_like(sighting.value) if sighting.gradient is None else sighting.gradient
        if self._got.probes[number].held is None:
            return gradient
        places = self._part(number, torch.arange(like.numel(), device=like.device).view(like.shape))
        unsharded = like.new_zeros(like.numel()).index_add_(0, places.flatten(), gradient.flatten())
        dist.all_reduce(unsharded)
        return unsharded.view(like.shape)

    def _differs(self, got: Tensor, want: Tensor) -> bool:
        same = got.shape == want.shape
        if same:
            got, want = (x.double().nan_to_num(posinf=0, neginf=0) for x in (got, want))
            same = bool((got - want).norm() <= self._tolerance * want.norm() + 1e-9)
        votes = torch.tensor(float(not same), device=got.device)
        dist.all_reduce(votes)
        return bool(votes)

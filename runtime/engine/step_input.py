"""Draws a step's micro-batches, and has all ranks agree that they are good and on what they add up to."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dscc.runtime.comm.group import Group
from dscc.runtime.engine.batch_checks import checksum, deviation, order_of, unequal_batches, unequal_orders
from dscc.runtime.program.compiled import example_like, tensors_of
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.module import Batch, RankModule, Variant
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.spec.manifest.manifest import Code
from dscc.runtime.spec.topology import DATA


@dataclass(frozen=True)
class StepInput:
    work: list[tuple[Variant, Batch]]
    """This rank's micro-batches, each with the code for it."""
    totals: Tensor
    fillers: int = 0
    """How many of those, at the end, are there only because a rank that shares weights with this one has more."""


def draw(
    batches: Iterable[Mapping[str, Any]], count: int | None, module: RankModule, code: Code, mesh: Mesh, in_step: Group
) -> StepInput:
    """`count` micro-batches for training, or with None all of them for evaluation. Every rank raises a failure.

    The ranks of `in_step` must use the model's modules in one order.
    """
    work, failure = list[tuple[Variant, Batch]](), None
    counts = torch.zeros(code.totals, dtype=torch.float64, device=mesh.device)
    try:
        module.require_current()
        for entry in batches if count is None else _exactly(count, batches):
            batch = {key: value.to(mesh.device, non_blocking=True) for key, value in tensors_of(entry).items()}
            work.append((module.variant(batch, training=count is not None), batch))
            with torch.no_grad():
                for index, value in enumerate(work[-1][0].prelude(batch)):
                    counts[index] += value
    except Exception as error:  # The other ranks must hear of it, or they would wait for this one.
        failure = error
    copies = mesh.size(~DATA)  # So many ranks count each batch.
    codes = [variant.code for variant, _ in work]
    on_host = [
        failure is not None,
        len(work),
        deviation(order_of(codes, code, in_step.number), is_first=in_step.rank == 0, ranks=in_step.size),
        sum(own.totals < code.totals for own in codes),
    ]
    tally = torch.cat([counts.new_tensor(on_host), _measures(work, mesh, copies), counts])
    failures, drawn, orders, shorter, unequal, scales, squares, *sums = mesh.sum(tally).tolist()
    if failures:
        raise _shared(failure, mesh)
    if not drawn:
        raise DsccError("eval_batch was given no batch")
    if unequal:
        raise unequal_batches()
    if orders:
        raise unequal_orders()
    if shorter not in (0, drawn) or not math.isclose(drawn * squares, scales**2, rel_tol=1e-12):
        names = sorted({key for own in codes for key in own.scales}) or ["an entry"]
        raise DsccError(
            f"{', '.join(names)} scales a sum over the batch, and is not the same in all micro-batches of the step",
            "give each, on every rank, the value for the whole step",
        )
    if not shorter and not all(sums[index] for index in code.divisors):
        raise DsccError(
            "the loss is a mean over nothing: every label is ignored, or the mask is all zero", "skip this batch"
        )
    sharers = mesh.replicas if module.store.partitions else mesh.ep
    fillers = 0 if count or sharers.size == 1 else _most(len(work), sharers, mesh.device) - len(work)
    if fillers:
        filler = work[-1][1] if work else {key: x.to(mesh.device) for key, x in example_like(code).items()}
        work += [(module.variant(filler, training=False), filler)] * fillers
    totals = tally[len(tally) - code.totals :] / copies
    return StepInput(work, totals.to(torch.promote_types(module.dtype, torch.float32)), fillers)


def _measures(work: list[tuple[Variant, Batch]], mesh: Mesh, copies: int) -> Tensor:
    """This rank's term for whether its copies have its batches; the sum of the loss's scales; that of their squares."""
    measures = torch.zeros(3, dtype=torch.float64, device=mesh.device)
    if copies > 1:
        digest = checksum((batch for _, batch in work), mesh.data_rank, mesh.device)
        measures[0] = deviation(digest, is_first=mesh.index(~DATA) == 0, ranks=copies)
    for variant, batch in (item for item in work if item[0].code.scales):
        scale = sum(number * batch[key].double().sum() for number, key in enumerate(variant.code.scales, 1))
        measures[1] += scale
        measures[2] += scale * scale
    return measures


def _most(count: int, group: Group, device: torch.device) -> int:
    most = torch.tensor(count, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX, group=group.processes)
    return int(most)


def _exactly(count: int, batches: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    if isinstance(batches, Mapping):
        raise DsccError("train_batch takes an iterator of micro-batches, not one of them", "pass iter([batch])")
    restarts = not isinstance(batches, Iterator)
    drawn = list(islice(batches, count + restarts))
    if len(drawn) < count:
        raise DsccError(f"the iterator ended after {len(drawn)} of the step's {count} micro-batches")
    if len(drawn) > count:
        raise DsccError(
            f"train_batch takes an iterator; a {type(batches).__name__} would start again at each step",
            "call iter() on it once, and pass the result to every step",
        )
    return drawn


def _shared(failure: Exception | None, mesh: Mesh) -> Exception:
    reports = mesh.share(None if failure is None else (isinstance(failure, DsccError), str(failure), mesh.rank))
    if failure is not None:
        return failure
    refusal, message, rank = next(filter(None, reports))
    return DsccError(message) if refusal else RunError(f"rank {rank} could not draw its batches: {message}")

"""`dscc verify`: trains the program and the original side by side, and compares every gradient."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dscc import api
from dscc.commands.diagnose import first_difference
from dscc.commands.feed import open_data
from dscc.commands.ranks import fitted_plan, on_ranks
from dscc.commands.reference import reference_of
from dscc.commands.request import Request
from dscc.commands.shrink import fitting
from dscc.compiler.calling import loss_of
from dscc.compiler.frames import blamed
from dscc.models import source_of
from dscc.runtime.data import micro_batches
from dscc.runtime.errors import DsccError
from dscc.runtime.hosts import hosts
from dscc.runtime.launch import warm_up
from dscc.runtime.launchers import launched
from dscc.runtime.program import Program
from dscc.runtime.terminal import say

Batch = dict[str, Tensor]

LENGTH, MICRO_ROWS = 16, 2
# Plain SGD, because Adam would hide a gradient that is off by a factor.
RATE, CLIP = 0.01, 1.0
TOLERANCE = {"float32": 1e-3, "bfloat16": 1e-1}
"""For a gradient, relative to its norm. A loss must be ten times as close."""
SHOWN = 5


@dataclass(frozen=True)
class Step:
    loss: float
    norm: float
    gradients: Mapping[str, Tensor]
    narrow: bool = False
    """Whether the model's own code computed in 16 bits, as under autocast."""


def run(request: Request, *, steps: int, length: int | None, seed: int) -> bool:
    """Whether the program trains like the original."""
    if not launched():
        warm_up()
    with tempfile.TemporaryDirectory(prefix="dscc") as scratch:
        return _verify(fitting(request.program().for_device(), request, Path(scratch)), steps, length, seed)


def _verify(program: Program, steps: int, length: int | None, seed: int) -> bool:
    source_of(program)  # A stale build is refused here, before launch.
    plan, code = fitted_plan(program), program.manifest.training[0]
    count = max(2, plan.pp) * (plan.dp or 1)
    longest = open_data(program, None, length, seed, usual_length=LENGTH).length
    batches = []
    for step in range(steps):
        varied = longest and max(longest - step % 3, min(longest, 2))
        source = open_data(program, None, varied, seed, usual_length=LENGTH).batches
        batch = source.batch(step, MICRO_ROWS if code.pools else MICRO_ROWS * count)
        batches.append({key: torch.cat([x] * count) for key, x in batch.items()} if code.pools else batch)
        program = program.covering(source.batch(step, MICRO_ROWS), training=not code.random)
    if code.pools:
        say("note: a term pools over each micro-batch, so all micro-batches get the same rows")
    if code.random:
        say("note: the model draws random numbers when it trains, so both sides run in evaluation mode")
    if on_ranks(partial(_compare, batches, seed, not code.random), program):
        return True
    if not launched():
        rows = {key: value[:MICRO_ROWS] for key, value in batches[0].items()}
        job = partial(first_difference, rows, seed, not code.random, TOLERANCE[program.manifest.dtype] / 10)
        found = on_ranks(job, program, program.plan.tp)
        say(found or "compiled afresh, every op agrees: look at edits to the saved source, and at the pipeline")
    return False


def _compare(batches: list[Batch], seed: int, training: bool, program: Program) -> bool:
    config = {
        "train_batch_size": len(next(iter(batches[0].values()))),
        "train_micro_batch_size_per_gpu": MICRO_ROWS,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "SGD", "params": {"lr": RATE}},
    }
    program = program.for_device()
    if not training:
        program = replace(program, manifest=replace(program.manifest, training=program.manifest.evaluation))
    torch.backends.cudnn.allow_tf32 = False  # Or fp32 convolutions would round as fp16 does.
    engine = api.initialize(program, config=config, seed=seed)
    engine.keep_gradients()
    original, same = _original_steps(program, batches, seed, training, engine.device), True
    for number, batch in enumerate(batches, 1):
        loss = engine.train_batch(micro_batches(batch, dp_rank=engine.dp_rank, dp_size=engine.dp_size, rows=MICRO_ROWS))
        got = Step(float(loss), engine.grad_norm or 0.0, engine.full_gradients())
        with hosts().patiently():
            if engine.rank == 0 and same:
                want = next(original)
                same = _report(number, want, got, TOLERANCE["bfloat16" if want.narrow else program.manifest.dtype])
    if engine.rank == 0:
        verdict = "trains like the original" if same else "DIFFERS from the original"
        say(f"{program.manifest.model} at {program.plan} {verdict}")
    return same


def _original_steps(
    program: Program, batches: list[Batch], seed: int, training: bool, device: torch.device
) -> Iterator[Step]:
    """The steps of the unmodified model on `device`, or on the CPU if it was written for that alone."""
    steps, use = _steps_on(device, program, batches, seed, training), program.manifest.device
    try:
        yield next(steps)
    except DsccError as error:
        if device.type == "cpu" or use is None or use.difference:
            raise
        say(f"note: the original runs on the CPU, which it does not tell from a GPU. On the GPU, {error}")
        steps = _steps_on(torch.device("cpu"), program, batches, seed, training)
    yield from steps


def _steps_on(
    device: torch.device, program: Program, batches: list[Batch], seed: int, training: bool
) -> Iterator[Step]:
    """With parameters in fp32, and each whole batch at once."""
    source = reference_of(program)
    model = source.materialize(seed).float().to(device)
    if not (training and model.training):
        model.train(training)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for batch in batches:
        optimizer.zero_grad()
        with blamed("run the original model"):
            with _Precision() as precision:
                loss = loss_of(model, {key: x.to(device) for key, x in batch.items()}, source.loss)
            loss.backward()
        named = model.named_parameters()
        gradients = {name: p.grad.to("cpu", copy=True) for name, p in named if p.grad is not None}
        norm = math.hypot(*(_norm(gradient) for gradient in gradients.values()))
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), CLIP, torch.tensor(norm))
        optimizer.step()
        yield Step(loss.item(), norm, gradients, precision.narrow)


class _Precision(TorchFunctionMode):
    """Notices a value with a gradient in 16 bits, whose rounding depends on how the batch is divided."""

    narrow = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.requires_grad:
            self.narrow |= result.dtype in (torch.bfloat16, torch.float16)
        return result


def _report(number: int, want: Step, got: Step, tolerance: float) -> bool:
    # A gradient that is zero in exact arithmetic, as a key bias's is, is all rounding; hence the floor.
    floor = want.norm * 1e-3
    errors = {}
    for name in {**want.gradients, **got.gradients}:
        left, right = (step.gradients.get(name, torch.zeros(())).float() for step in (want, got))
        errors[name] = _norm(left - right) / (max(_norm(left), floor) or 1)
    wrong = [name for name, error in errors.items() if not error <= tolerance]
    say(
        f"step {number}: loss {got.loss:.6f} (original {want.loss:.6f}), "
        f"norm {got.norm:.6f} (original {want.norm:.6f}), {len(errors)} gradients within {max(errors.values()):.1e}"
    )
    for name in wrong[:SHOWN]:
        say(f"  the gradient of {name} is off by {errors[name]:.2g} of its norm")
    if len(wrong) > SHOWN:
        say(f"  and {len(wrong) - SHOWN} more")
    close = math.isclose(got.loss, want.loss, rel_tol=tolerance / 10) and math.isclose(
        got.norm, want.norm, rel_tol=tolerance
    )
    return close and not wrong


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))

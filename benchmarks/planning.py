"""Hold the planner's predictions against real runs.

Run as `python benchmarks/planning.py PART`:

  memory     the peak of tensor memory, predicted and measured, for four models
  times      every plan for 2 ranks, timed in interleaved rounds, and how near the first choice comes to the fastest
  speed      `dscc plan` beside `dscc compile`, for Llamas of 8B and 70B parameters
  published  predictions for GPUs beside runs that torchtitan has published
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from ranks import IMPORTS, positive, slowest, turned
from report import machine, peak_megabytes, spread, table

from dscc.commands.plan import trial
from dscc.commands.plan.run import compiled
from dscc.commands.plan.target import measure_local
from dscc.commands.ranks import on_ranks
from dscc.commands.request import Request
from dscc.runtime.engine.program import Program
from dscc.runtime.launch.local import warm_up
from dscc.runtime.launch.rank_process import silence
from dscc.runtime.spec.dtypes import full_name
from dscc.runtime.spec.plan import Plan
from dscc.runtime.spec.tuning import Recompute
from dscc.schedules.planner.devices import read_device
from dscc.schedules.planner.prediction import Job
from dscc.schedules.planner.search import Fixed, Planner

ROOT = Path(__file__).resolve().parents[1]
BIG = str(ROOT / "tests/models/llama_8b.py")
LARGEST = "layers=80 width=8192 ffn=28672 heads=64"
MODELS = {
    "Llama": ("examples/model.py", "layers=4 width=256", None),
    "GPT": ("tests/models/fused_gpt.py", "vocab=8192 width=192 depth=4 context=128", None),
    "Llama with 4 experts": ("examples/model.py", "layers=2 width=192", "experts=4,top_k=2"),
    "looped experts": ("tests/models/loop_moe.py", "", None),
}
BATCH, LENGTH = 8, 128
# The usual bucket takes 200 MB, which is known beforehand and would hide the errors on models of this size.
BUCKET = 500_000
RUNS = [  # model, dtype, plan, micro-batch, recompute
    ("Llama", "fp32", "dp1", 8, Recompute.NONE),
    ("Llama", "fp32", "dp1", 8, Recompute.FULL),
    ("Llama", "fp32", "tp2", 4, Recompute.NONE),
    ("Llama", "fp32", "tp2sp", 8, Recompute.NONE),
    ("Llama", "fp32", "pp2", 2, Recompute.NONE),
    ("Llama", "fp32", "dp2zero1", 1, Recompute.NONE),
    ("Llama", "fp32", "dp2zero3", 2, Recompute.NONE),
    ("Llama", "bf16", "dp2zero2", 1, Recompute.FULL),
    ("Llama", "fp32", "tp2", 8, Recompute.SELECTIVE),
    ("GPT", "bf16", "tp2sp", 4, Recompute.SELECTIVE),
    ("GPT", "fp32", "dp2", 1, Recompute.FULL),
    ("GPT", "fp32", "tp2pp2", 2, Recompute.NONE),
    ("GPT", "fp32", "tp2pp2sp", 4, Recompute.FULL),
    ("GPT", "fp32", "dp2zero2", 4, Recompute.NONE),
    ("GPT", "fp32", "dp2zero3", 1, Recompute.FULL),
    ("GPT", "fp32", "dp2zero3", 4, Recompute.SELECTIVE),
    ("Llama", "bf16", "dp2zero3", 1, Recompute.NONE),
    ("GPT", "bf16", "pp2dp2zero1", 1, Recompute.NONE),
    ("Llama with 4 experts", "fp32", "dp2ep2", 4, Recompute.NONE),
    ("Llama with 4 experts", "fp32", "dp2ep2zero1", 1, Recompute.NONE),
    ("Llama with 4 experts", "fp32", "tp2", 8, Recompute.FULL),
    ("looped experts", "fp32", "dp2", 4, Recompute.NONE),
]
# From docs/performance.md of pytorch/torchtitan at 0413364: FSDP2 on 64 A100s of 80 GB.
PUBLISHED = [  # model, its arguments, length, rows a GPU, recompute, tokens a second for each GPU
    ("Llama 3 70B", LARGEST, 8192, 1, Recompute.FULL, 331),
    ("Llama 2 70B", f"{LARGEST} vocab=32000", 4096, 2, Recompute.FULL, 353),
    ("Llama 2 13B", "layers=40 width=5120 ffn=13824 heads=40 key_heads=40 vocab=32000", 4096, 2, Recompute.NONE, 2162),
]


def request_for(model: str, dtype: str) -> Request:
    file, args, moe = MODELS[model]
    return Request(str(ROOT / file), args=tuple(args.split()), dtype=full_name(dtype), moe=moe)


def memory() -> None:
    rows, device = [], read_device("h100" if torch.cuda.is_available() else "cpu")
    for model, dtype, plan, micro_batch, recompute in RUNS:
        request = request_for(model, dtype)
        schedule, job = request.schedule(), Job(device, request.dtype, BATCH, LENGTH, BUCKET)
        predicted = Planner(schedule, job, Fixed(micro_batch, recompute)).best_for(Plan.parse(plan))
        measured = on_ranks(
            partial(trial.peak_bytes, job, micro_batch), compiled(request, schedule, job, predicted.choice)
        )
        sizes = f"{predicted.peak / 1e6:.1f}", f"{measured / 1e6:.1f}", f"{predicted.peak / measured - 1:+.1%}"
        rows.append([model, dtype, plan, str(micro_batch), recompute, *sizes])
        print(*rows[-1], file=sys.stderr)
    print(table(["model", "dtype", "plan", "micro-batch", "recompute", "predicted, MB", "measured, MB", "error"], rows))


def step_milliseconds(job: Job, micro_batch: int, program: Program) -> float:
    """The median time of a step, measured on a rank. Steps are few, since more rounds do more against drift."""
    silence()
    step = trial.stepper(job, micro_batch, program)
    step()
    return median(slowest(step) for _ in range(3))


def interleaved(job: Job, plans: list[tuple[int, Program]], rounds: int) -> list[list[float]]:
    """The step of each micro-batch size and program in each round, on new ranks every time."""
    found: list[list[float]] = [[] for _ in plans]
    for round_ in range(rounds):
        for index in turned(range(len(plans)), round_, rounds):
            micro_batch, program = plans[index]
            found[index].append(on_ranks(partial(step_milliseconds, job, micro_batch), program))
    return found


def times(models: list[str], rounds: int) -> None:
    rows, verdicts, device = [], [], measure_local(2, "float32")
    for model in models:
        request = request_for(model, "fp32")
        schedule, job = request.schedule(), Job(device, "float32", BATCH, LENGTH)
        ranking = Planner(schedule, job, Fixed()).rank(2).fitting
        plans = [(each.choice.micro_batch, compiled(request, schedule, job, each.choice)) for each in ranking]
        found = interleaved(job, plans, rounds)
        for predicted, milliseconds in zip(ranking, found, strict=True):
            choice, figures = predicted.choice, (f"{predicted.seconds * 1e3:.0f}", spread(milliseconds))
            rows.append([model, str(choice.plan), str(choice.micro_batch), *figures])
            print(*rows[-1], file=sys.stderr)
        measured = [median(milliseconds) for milliseconds in found]
        first = ranking[0].choice.plan
        verdicts.append(
            f"- {model}: the first choice, {first}, takes {measured[0] / min(measured):.2f} times the fastest."
        )
    print(table(["model", "plan", "micro-batch", "predicted, ms", "measured, ms"], rows), "", *verdicts, sep="\n")


def usage_of(*arguments: str) -> tuple[float, float]:
    """The CPU seconds and the peak megabytes of a command."""
    with subprocess.Popen([sys.executable, "-m", "dscc", *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: dscc {' '.join(arguments)}")
    return usage.ru_utime + usage.ru_stime, peak_megabytes(usage)


def speed() -> None:
    rows = []
    for name, args, plan, devices in (("8B", "", "tp4pp2", "8"), ("70B", LARGEST, "tp8pp4", "512")):
        model = [BIG, "--dtype", "bf16", *(f"--arg={arg}" for arg in args.split())]
        with tempfile.TemporaryDirectory() as folder:
            compiling, _ = usage_of("compile", *model, "--plan", plan, "-o", folder)
        planning, megabytes = usage_of("plan", *model, "--devices", devices, "--seq-len", "8192")
        figures = f"{compiling:.1f}", f"{planning:.1f}", f"{planning / compiling:.2f}", f"{megabytes:.0f}"
        rows.append([f"{name} on {devices} H100s", *figures])
    print(table(["Llama", "compile, CPU s", "plan, CPU s", "ratio", "peak RSS of plan, MB"], rows))


def published() -> None:
    rows, device = [], replace(read_device("a100"), memory=float("inf"))
    for name, args, length, micro_batch, recompute, rate in PUBLISHED:
        schedule = Request(BIG, args=tuple(args.split()), dtype="bfloat16").schedule()
        job = Job(device, "bfloat16", 64 * micro_batch, length)
        predicted = Planner(schedule, job, Fixed(micro_batch, recompute)).best_for(Plan(dp=64, zero=3))
        ours = micro_batch * length / predicted.seconds
        setting = f"{micro_batch} x {length}", recompute
        rows.append([name, *setting, str(rate), f"{ours:.0f}", f"{ours / rate - 1:+.0%}"])
    print(table(["model", "tokens a GPU", "recompute", "published, tokens/s a GPU", "predicted", "difference"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["memory", "times", "speed", "published"])
    parser.add_argument("--model", action="append", choices=MODELS, help="for times; by default the first three")
    parser.add_argument("--rounds", type=positive, default=3, help="for times")
    options = parser.parse_args()
    if options.part in ("memory", "times"):
        warm_up(IMPORTS)
    timed = partial(times, options.model or [*MODELS][:3], options.rounds)
    {"memory": memory, "times": timed, "speed": speed, "published": published}[options.part]()
    print(f"\n{machine()}.")


if __name__ == "__main__":
    main()

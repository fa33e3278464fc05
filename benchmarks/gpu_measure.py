"""What the GPU benchmark measures in the process of one side."""

import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from gpu_sides import SIDES
from gpu_workloads import Workload
from ranks import device, timed
from results import Run
from sides import fed
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, supported_activities

_KERNELS_LISTED = 15


@dataclass(frozen=True)
class Kernel:
    name: str
    calls: int
    milliseconds: float


@dataclass(frozen=True)
class Profile:
    """The kernels of one step."""

    busy_milliseconds: float
    """The time in which any kernel ran."""
    kernels: list[Kernel]
    """Those that took longest."""


@dataclass(frozen=True)
class Measurement:
    run: Run
    device: str
    profile: Profile | None


def measure(workload: Workload, side: str, *, warm_up: int, steps: int, tiny: bool, profiled: bool) -> Measurement:
    on_cuda = device().type == "cuda"
    if on_cuda and not torch.backends.cuda.is_built():  # On the stand-in, Inductor has no kernels to make.
        torch.compiler.set_stance(force_backend="aot_eager")
    rate = matmul_peak(64 if tiny else 8192)
    rows = workload.micro_batches * workload.rows
    step = fed(SIDES[side](workload), workload.config["vocab_size"], rows, workload.length)
    gc.collect()  # The weights that a side was set up from may hang on a cycle.
    first_losses = [step(index) for index in range(warm_up)]
    if on_cuda:
        torch.cuda.reset_peak_memory_stats()
    milliseconds, losses = zip(*(timed(partial(step, warm_up + index)) for index in range(steps)), strict=True)
    megabytes = torch.cuda.max_memory_allocated() / 1e6 if on_cuda else 0.0
    run = Run(list(milliseconds), [*first_losses, *losses], megabytes, rate, None)
    name = torch.cuda.get_device_name() if on_cuda else "CPU"
    return Measurement(run, name, profile_of(partial(step, warm_up + steps)) if profiled else None)


def matmul_peak(size: int) -> float:
    """The FLOPs a second of bf16 matmuls on random data, before the training has warmed the device and slowed it."""
    left, right, result = torch.randn(3, size, size, device=device(), dtype=torch.bfloat16)

    def seconds_each(count: int = 10) -> float:
        begun = time.perf_counter()
        for _ in range(count):
            torch.mm(left, right, out=result)
        result[0, 0].item()  # It waits for the device.
        return (time.perf_counter() - begun) / count

    seconds_each()
    return 2 * size**3 / median(seconds_each() for _ in range(5))


def profile_of(step: Callable[[], object]) -> Profile:
    """The profile of the GPU's kernels in `step` or, without a GPU, of the CPU's ops."""
    on_gpu = device().type == "cuda" and ProfilerActivity.CUDA in supported_activities()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        timed(step)
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    events = [event for event in profiler.events() if event.device_type == kind and not event.is_user_annotation]
    calls, microseconds = Counter(event.name for event in events), Counter[str]()
    for event in events:
        microseconds[event.name] += event.time_range.elapsed_us()
    longest = [Kernel(name, calls[name], total / 1000) for name, total in microseconds.most_common(_KERNELS_LISTED)]
    return Profile(covered((event.time_range.start, event.time_range.end) for event in events) / 1000, longest)


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union. Kernels of different streams overlap."""
    length, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        length += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return length

"""Starts the ranks of a benchmark, and takes the measurements on each."""

import argparse
import os
import resource
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch
import torch.distributed as dist
import transformers
from report import machine, peak_megabytes
from results import Run
from tqdm import tqdm

from dscc.runtime.launch import local
from dscc.runtime.launch.rank_process import silence

T = TypeVar("T")
Step = Callable[[int], float]
"""Takes the optimizer step of that number on this rank, and returns its loss. The ranks' losses are averaged."""
Side = Callable[[Path], Step]
"""Sets a rank up, from the folder that its workload has filled. It starts the process group."""
Meter = Callable[[Callable[[], object]], int]
"""Takes a step, and returns the bytes of its activations."""

IMPORTS = (
    *local.PRELOAD,
    "dscc.api",
    "dscc.runtime.adapter.engine",
    "torch._inductor.compile_fx",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
)
"""Those of every side, so that they count in no side's memory."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def add_rank_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--threads", type=positive, default=1, help="for each rank")
    parser.add_argument("--timeout", type=positive, default=900, help="seconds for one launch of the ranks")


def start(options: argparse.Namespace, imports: tuple[str, ...] = IMPORTS) -> None:
    if 0 < torch.cuda.device_count() < options.ranks:
        raise SystemExit(f'{options.ranks} ranks need as many GPUs; set CUDA_VISIBLE_DEVICES="" for the CPU')
    os.environ |= {"OMP_NUM_THREADS": str(options.threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    transformers.logging.disable_progress_bar()
    local.warm_up(imports)


def setting(options: argparse.Namespace) -> str:
    kind = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return f"{options.ranks} ranks, threads a rank: {options.threads}; {kind}, {machine()}"


def on_ranks(job: Callable[[], T], options: argparse.Namespace) -> list[T]:
    return local.launch(partial(_as_rank, job), options.ranks, timeout=options.timeout, preload=IMPORTS)


def _as_rank(job: Callable[[], T]) -> T:
    silence()
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which would outlive the rank.
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
    return job()


def turned(items: Iterable[T], round_: int, rounds: int) -> list[T]:
    """The order of a round. It turns, so that nothing always runs at the same point of one."""
    order = list(items)
    first = round_ * max(1, len(order) // rounds) % len(order)
    return order[first:] + order[:first]


def world() -> tuple[int, int]:
    """This rank, and the number of ranks."""
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def device() -> torch.device:
    return torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")


def timed(action: Callable[[], T]) -> tuple[float, T]:
    """Start `action` on all ranks at once. Returns this rank's milliseconds, and the result."""
    dist.barrier()
    begun = time.perf_counter()
    result = action()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - begun), result


def slowest(action: Callable[[], object]) -> float:
    """The milliseconds of `action` on the rank that takes longest."""
    return greatest(timed(action)[0])


def greatest(value: float) -> float:
    """The greatest `value` of all ranks."""
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return max(values)


def train(
    side: Side, folder: Path, warm_up: int, steps: int, activations: Meter | None, rate: Callable[[], float]
) -> Run:
    imports = _peak_megabytes()
    step = side(folder)
    milliseconds, losses = zip(*(timed(partial(step, index)) for index in range(warm_up + steps)), strict=True)
    megabytes = _peak_megabytes() - imports
    held = activations(partial(step, warm_up + steps)) / 1e6 if activations else None
    return Run(list(milliseconds[warm_up:]), list(losses), megabytes, rate(), held)


def _peak_megabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e6
    return peak_megabytes(resource.getrusage(resource.RUSAGE_SELF))


def matmul_rate() -> float:
    """FLOPs a second on this rank while all are busy. The result's memory is reused, so no page fault is timed."""
    size = 8192 if torch.cuda.is_available() else 1536
    left, right, result = torch.randn(3, size, size, device=device())
    milliseconds = [timed(lambda: torch.mm(left, right, out=result))[0] for _ in range(6)]
    return 2 * size**3 / median(milliseconds[1:]) * 1000

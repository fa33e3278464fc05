"""Runs a job on local ranks, as torchrun would, and brings back their results or the cause of their failure.

It uses `multiprocessing` directly, as the process context of `torch.distributed.elastic` does. That context can wait
past any time-out: for a rank that dies while it sends its result, for a thread that a job leaves running, and for
30 s on ranks that catch SIGTERM in order to save. It also keeps the caller's signal handlers for itself.
"""

import contextlib
import math
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import send_handle
from typing import Any, TypeVar

from dscc.runtime.launch import rank_process
from dscc.runtime.launch.failure import Failure
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.system.launchers import LOOPBACK, LOOPBACK_INTERFACE
from dscc.runtime.system.signals import catching

T = TypeVar("T")

PRELOAD = (
    "torch",
    "deepspeed",
    "transformers.modeling_utils",
    # What deepspeed.initialize imports only when it is called.
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.ops.op_builder.all_ops",
    "torch.utils.cpp_extension",
)
_SECONDS_TO_FIND_CAUSE = 3.0


class Stopped(Exception):
    """A run that ended early because a signal asked it to."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.number = number


def warm_up(preload: Sequence[str] = PRELOAD) -> None:
    """Start importing `preload` in the background, for a later `launch`. The server lasts as long as this thread."""
    if not _cuda_devices():
        _fork_server(preload)


def launch(
    job: Callable[[], T],
    world: int,
    *,
    timeout: float | None = None,
    preload: Sequence[str] = PRELOAD,
    polite: bool = False,
) -> list[T]:
    """Run a picklable `job` on `world` ranks and return their results, in the order of the ranks.

    Ranks get torchrun's variables and no process group. They are killed once the last has returned, or one has
    failed, so a job closes its own files. `timeout` is in seconds, from when the ranks have started.

    With `polite`, each request to stop goes to the ranks as SIGTERM, so that a job that catches it can finish
    what it must; `Stopped` is raised once they have. A second Ctrl-C ends them at once.
    """
    context = _context(world, preload)
    pickled_job = pickle.dumps(job)
    sys.stdout.flush()
    sys.stderr.flush()
    with _reserved_port() as port, contextlib.ExitStack() as cleanup:
        ranks: list[_Rank] = []
        cleanup.callback(_end, ranks)
        for index in range(world):
            environment = _environment(index, world, port)
            ranks.append(_Rank.start(context, index, environment, preload))
        for rank in ranks:
            rank.send(pickled_job)
        requests = cleanup.enter_context(_forwarding(ranks)) if polite else []
        results = _results(ranks, timeout, requests)
        if requests:
            raise Stopped(requests[0])
        return results


@contextlib.contextmanager
def _forwarding(ranks: list["_Rank"]) -> Iterator[list[int]]:
    """Sends each request to stop on to the ranks, as SIGTERM. Yields the signals that have come so far."""
    requests: list[int] = []

    def forward(number: int, _: object) -> None:
        if number == signal.SIGINT and requests:
            raise KeyboardInterrupt
        requests.append(number)
        for rank in ranks:
            rank.process.terminate()
        if number == signal.SIGINT:
            with contextlib.suppress(OSError):  # Ctrl-C may have ended the reader of a pipe.
                os.write(2, b"\nstopping after this step; press Ctrl-C again to end at once\n")

    with catching(forward):
        yield requests


@dataclass(frozen=True)
class _Rank:
    """The launcher's side of a rank. The other side is `rank_process.run`."""

    index: int
    process: BaseProcess
    connection: Connection

    @classmethod
    def start(
        cls, context: ForkServerContext | SpawnContext, index: int, environment: dict[str, str], preload: Sequence[str]
    ) -> "_Rank":
        ours, theirs = context.Pipe()
        process = context.Process(target=rank_process.run, args=(theirs, environment, preload), name=f"rank {index}")
        with theirs:
            try:
                process.start()
            except (EOFError, ConnectionError) as error:
                imports = ", ".join(preload)
                raise RunError(f"rank {index} could not start; see whether `import {imports}` works") from error
        return cls(index, process, ours)

    def send(self, job: bytes) -> None:
        # A rank that is already dead is reported by `receive`.
        with contextlib.suppress(ConnectionError):
            for output in rank_process.OUTPUTS:
                send_handle(self.connection, output, self.process.pid)
            self.connection.send_bytes(job)

    def receive(self) -> Any:
        """The result or the `Failure` of a rank that has answered or died."""
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                return pickle.loads(self.connection.recv_bytes())
        self.process.join()
        return Failure.of_exit(self.process.exitcode or 0)


def _context(world: int, preload: Sequence[str]) -> ForkServerContext | SpawnContext:
    if world < 1:
        raise DsccError(f"cannot launch {world} ranks")
    devices = _cuda_devices()
    if not devices:
        return _fork_server(preload)
    if world > devices:
        plural = "s" if devices > 1 else ""
        raise DsccError(
            f"the plan needs {world} ranks, but this machine has {devices} CUDA device{plural}",
            'use a smaller plan, start several machines with torchrun, or set CUDA_VISIBLE_DEVICES="" for the CPU',
        )
    # Importing DeepSpeed may touch CUDA, and a process that has cannot fork.
    return multiprocessing.get_context("spawn")


def _cuda_devices() -> int:
    import torch

    return torch.cuda.device_count()


def _fork_server(preload: Sequence[str]) -> ForkServerContext:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dscc.runtime.launch.fork_server", *preload])
    multiprocessing.forkserver.ensure_running()
    return context


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """A port that no other launch is given meanwhile. Rank 0 can bind it too, as this socket never listens."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


def _environment(rank: int, world: int, port: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_WORLD_SIZE": world,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or max(1, cores // world),
    }
    return dict(os.environ) | {name: str(value) for name, value in variables.items()}


def _results(ranks: list[_Rank], timeout: float | None, requests: Sequence[int]) -> list[Any]:
    """Wait for every rank's result, or raise the true cause of a failure."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    waiting = list(ranks)
    results: dict[int, Any] = {}
    bystanders: list[Exception] = []
    while waiting and (ready := _ready(waiting, deadline)):
        for rank in ready:
            waiting.remove(rank)
            answer = rank.receive()
            if not isinstance(answer, Failure):
                results[rank.index] = answer
            elif requests and answer.exit_code == -signal.SIGTERM:
                raise Stopped(requests[0])  # It had not begun anything that it would have had to finish.
            elif answer.is_bystander:
                # The peer that this rank lost is about to report why.
                bystanders.append(answer.as_error(rank.index))
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_FIND_CAUSE)
            else:
                raise answer.as_error(rank.index)
    if bystanders:
        raise bystanders[0]
    if waiting:
        noun = "rank" if len(waiting) == 1 else "ranks"
        late = ", ".join(str(rank.index) for rank in waiting)
        raise RunError(f"{noun} {late} did not finish within {timeout:g} s")
    return [results[rank.index] for rank in ranks]


def _ready(ranks: list[_Rank], deadline: float) -> list[_Rank]:
    """Wait for ranks that have answered or died; none if the deadline comes first."""
    seconds = None if math.isinf(deadline) else max(0.0, deadline - time.monotonic())
    connections = [rank.connection for rank in ranks]
    # A dead rank's children may hold its connection open, so watch the process too.
    sentinels = [rank.process.sentinel for rank in ranks]
    ready = wait([*connections, *sentinels], seconds)
    return [rank for rank in ranks if rank.connection in ready or rank.process.sentinel in ready]


def _end(ranks: list[_Rank]) -> None:
    for rank in ranks:
        rank.process.kill()
    for rank in ranks:
        rank.process.join()
        rank.process.close()
        rank.connection.close()

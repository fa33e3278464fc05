"""Run a job on local ranks, as torchrun would, and bring back their results or the cause of their failure."""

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
from dscc.runtime.launch.rank_process import Failure
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.system.launchers import LOOPBACK, LOOPBACK_INTERFACE
from dscc.runtime.system.peers import lost_peer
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
    pickled = pickle.dumps(job)
    sys.stdout.flush()
    sys.stderr.flush()
    with _reserved_port() as port, contextlib.ExitStack() as cleanup:
        ranks: list[_Rank] = []
        cleanup.callback(_end, ranks)
        for index in range(world):
            ranks.append(_Rank.start(context, index, _environment(index, world, port), preload))
        for rank in ranks:
            rank.send(pickled)
        requests = cleanup.enter_context(_forwarding(ranks)) if polite else []
        results = _results(ranks, timeout, requests)
        if requests:
            raise Stopped(requests[0])
        return results


@contextlib.contextmanager
def _forwarding(ranks: list["_Rank"]) -> Iterator[list[int]]:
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
        return Failure(_describe_exit(self.process.exitcode or 0))


def _context(world: int, preload: Sequence[str]) -> ForkServerContext | SpawnContext:
    if world < 1:
        raise DsccError(f"cannot launch {world} ranks")
    devices = _cuda_devices()
    if not devices:
        return _fork_server(preload)
    if world > devices:
        raise DsccError(
            f"the plan needs {world} ranks, but this machine has {devices} CUDA device{'s' * (devices > 1)}",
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
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    answers: dict[int, Any] = {}
    bystander: Exception | None = None
    while ready := _ready([rank for rank in ranks if rank.index not in answers], deadline):
        for rank in ready:
            answer = answers[rank.index] = rank.receive()
            if not isinstance(answer, Failure):
                continue
            if requests and answer.summary == _describe_exit(-signal.SIGTERM):
                raise Stopped(requests[0])  # It had not begun the work that it would have had to finish.
            if answer.refusal or not lost_peer(answer.summary):
                raise _error(rank.index, answer)
            # The peer that this rank lost is about to report why.
            bystander = bystander or _error(rank.index, answer)
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_FIND_CAUSE)
    if bystander:
        raise bystander
    if late := [str(rank.index) for rank in ranks if rank.index not in answers]:
        raise RunError(f"rank{'s' * (len(late) > 1)} {', '.join(late)} did not finish within {timeout:g} s")
    return [answers[rank.index] for rank in ranks]


def _ready(ranks: list[_Rank], deadline: float) -> list[_Rank]:
    """Wait for ranks that have answered or died; none if the deadline comes first."""
    if not ranks:
        return []
    seconds = None if math.isinf(deadline) else max(0.0, deadline - time.monotonic())
    # A dead rank's children may hold its connection open, so watch the process too.
    ready = wait([*(rank.connection for rank in ranks), *(rank.process.sentinel for rank in ranks)], seconds)
    return [rank for rank in ranks if rank.connection in ready or rank.process.sentinel in ready]


def _error(rank: int, failure: Failure) -> Exception:
    if failure.refusal:
        refusal = DsccError(failure.summary)
        refusal.__cause__ = RunError(f"on rank {rank}:\n{failure.traceback}")
        return refusal
    error = RunError(f"rank {rank} failed: {failure.summary}")
    if failure.traceback:
        error.add_note(failure.traceback)
    return error


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with status {code} and no result"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"killed by {name}" + (", as happens when memory runs out" if -code == signal.SIGKILL else "")


def _end(ranks: list[_Rank]) -> None:
    for rank in ranks:
        rank.process.kill()
    for rank in ranks:
        rank.process.join()
        rank.process.close()
        rank.connection.close()

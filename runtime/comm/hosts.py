"""How the ranks' hosts agree and wait for each other, apart from the groups that train.

It runs on gloo, so it neither waits for a device nor leaves a collective pending for NCCL's watchdog to find.
"""

import atexit
import pickle
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dscc.runtime.comm.rendezvous import Meeting
from dscc.runtime.comm.shutdown import SECONDS_AT_EXIT, drain_gloo
from dscc.runtime.system.launchers import current_task
from dscc.runtime.system.peers import naming_lost_peers
from dscc.runtime.system.timeout import naming_timeouts, timeout

T = TypeVar("T")

_SECONDS_BETWEEN_SIGNS = 0.25
"""Well under the shortest time-out."""


class Hosts:
    """All ranks make the same calls, in the same order. This one is for a single rank, and has nothing to do."""

    def share(self, value: T) -> list[T]:
        """Every rank's `value`."""
        return [value]

    def broadcast(self, x: Tensor) -> None:
        """Overwrite a contiguous CPU tensor with rank 0's."""

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """A context for work that may take one rank much longer than others. All leave together, unless it raises.

        The time-out does not run for a rank that is inside. It does for one that has not entered or is frozen, and a
        rank that has died is noticed at once. The body must not communicate.
        """
        yield

    def aside(self) -> "Hosts":
        """The same ranks in a second group, for work in the background, whose calls have an order of their own."""
        return self


class _Connected(Hosts):
    """One thread does all the talking, in the order of the calls. So a rank can give signs of life while it works."""

    def __init__(self, meeting: Meeting, connect: Callable[[], Any]) -> None:
        self.meeting = meeting
        self._aside: _Connected | None = None
        self._jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()
        threading.Thread(target=self._serve, name="dscc hosts", daemon=True).start()
        # In the background, so that a rank can refuse its input without waiting for the others.
        self._group = self._last = self._submit(connect)
        atexit.register(self._finish)

    def share(self, value: T) -> list[T]:
        pickles = self._result(self._submit(partial(self._gather, pickle.dumps(value))))
        return [pickle.loads(data) for data in pickles]

    def broadcast(self, x: Tensor) -> None:
        self._result(self._submit(lambda: self._ready().broadcast(x.view(-1).view(torch.uint8), 0).wait()))

    @contextmanager
    def patiently(self) -> Iterator[None]:
        done = threading.Event()
        all_done = self._submit(partial(self._call_the_roll, done))
        try:
            yield
        finally:
            done.set()
        self._result(all_done)

    def aside(self) -> Hosts:
        if self._aside is None:
            self._result(self._group)
            self._aside = _Connected(self.meeting, partial(self.meeting.further_group, "/aside"))
            self._result(self._aside._group)  # Now, as the groups that train may need the same store.
        return self._aside

    def _finish(self) -> None:
        """A thread that returns from gloo while the interpreter is finalising aborts the process."""
        wait([self._last], SECONDS_AT_EXIT)
        drain_gloo()

    def _call_the_roll(self, done: threading.Event) -> None:
        """Each round is a sign of life from every rank, and counts those that are still at work."""
        while True:
            working = torch.tensor([not done.wait(_SECONDS_BETWEEN_SIGNS)], dtype=torch.int64)
            self._ready().allreduce(working).wait()
            if not working.item():
                return

    def _gather(self, data: bytes) -> list[bytes]:
        sizes = [int(size) for size in self._of_each(torch.tensor([len(data)]))]
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
        return [x[:size].numpy().tobytes() for x, size in zip(self._of_each(padded), sizes, strict=True)]

    def _of_each(self, x: Tensor) -> list[Tensor]:
        everyones = [torch.empty_like(x) for _ in range(self.meeting.world)]
        self._ready().allgather([everyones], [x]).wait()
        return everyones

    def _ready(self) -> Any:
        group = self._group.result()
        group._set_default_timeout(timeout())
        return group

    def _submit(self, job: Callable[[], T]) -> Future[T]:
        self._last = Future[Any]()
        self._jobs.put((job, self._last))
        return self._last

    def _serve(self) -> None:
        while True:
            job, future = self._jobs.get()
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    @staticmethod
    def _result(future: Future[T]) -> T:
        with naming_lost_peers(), naming_timeouts():
            return future.result()


def rank_and_world() -> tuple[int, int]:
    """The rank and the world's size in the script's own process group if it has one, else the launcher's."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    task = current_task()
    return (task.rank, task.world) if task else (0, 1)


def hosts() -> Hosts:
    """The hosts of all ranks. The first call starts to connect them."""
    rank, world = rank_and_world()
    return _connected(rank, world) if world > 1 else Hosts()


def meeting() -> Meeting:
    """The meeting of this process with the other ranks."""
    return _connected(*rank_and_world()).meeting


@cache
def _connected(rank: int, world: int) -> _Connected:
    meeting = Meeting(rank, world)
    return _Connected(meeting, meeting.connect)

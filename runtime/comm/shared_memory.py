"""Memory that the CPU ranks of one machine share, so that a collective is a copy and a barrier, and needs no socket."""

import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

SLOT = 2**25
"""The most bytes that a rank can send. Pages that are never written take no memory."""


class SharedMemory:
    """Each rank has two slots, and sends through them in turn.

    A rank reads one round before it sends the next. So whoever has passed a round's barrier knows that all have
    read the round before, and may write over it.
    """

    named: ClassVar[WeakValueDictionary[str, "SharedMemory"]] = WeakValueDictionary()

    def __init__(self, memory: mmap.mmap, processes: dist.ProcessGroup) -> None:
        self._memory, self.processes, self._turn = memory, processes, 0
        self.name = str(processes.group_name)
        self.named[self.name] = self
        self._unread: Callable[[], Tensor] | None = None

    @classmethod
    def shared_by(cls, processes: dist.ProcessGroup) -> "SharedMemory | None":
        """All ranks of the group call it. None, on all, unless each can map the first one's memory."""
        size = 2 * processes.size() * SLOT
        with _anonymous_file(size) as own:
            path, name = _of_each(own, processes)[0]
            memory = _mapped(path, name, size)
            return cls(memory, processes) if all(_of_each(memory is not None, processes)) and memory else None

    def takes(self, x: Tensor) -> bool:
        return x.is_cpu and 0 < x.nbytes <= SLOT

    def send(self, x: Tensor, read: Callable[[list[Tensor]], Tensor]) -> Callable[[], Tensor]:
        """Show `x` to the others. What it returns waits for theirs, and gives `read` of all, which must be no view."""
        if self._unread:
            self._unread()
        self._turn = 1 - self._turn
        starts = ((2 * rank + self._turn) * SLOT for rank in range(self.processes.size()))
        slots = (torch.frombuffer(self._memory, dtype=x.dtype, count=x.numel(), offset=start) for start in starts)
        sent = [slot.view(x.shape) for slot in slots]
        sent[self.processes.rank()].copy_(x.detach())
        barrier: Any = dist.barrier(self.processes, async_op=True)

        @cache
        def wait() -> Tensor:
            barrier.wait()
            self._unread = None
            return read(sent)

        self._unread = wait
        return wait


@contextmanager
def _anonymous_file(size: int) -> Iterator[tuple[str, str]]:
    """Its path for other processes, and its name. It is in no folder, so a killed rank leaves nothing behind."""
    path, name = "", f"dscc-{secrets.token_hex(16)}"
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # Only Linux has such files.
            stack.callback(os.close, descriptor := os.memfd_create(name))
            os.ftruncate(descriptor, size)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        yield path, name


def _mapped(path: str, name: str, size: int) -> mmap.mmap | None:
    with suppress(OSError):
        if name in os.readlink(path):  # On another machine, the path may lead to anything.
            with open(path, "r+b") as file:
                return mmap.mmap(file.fileno(), size)
    return None


def _of_each(value: Any, processes: dist.ProcessGroup) -> list[Any]:
    values = [value] * processes.size()
    dist.all_gather_object(values, value, processes)
    return values

"""A save that is written while training goes on. The ranks' threads agree in a gloo group of their own."""

import atexit
import socket
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import ClassVar

from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.spec.terminal import say
from dscc.runtime.system.memory import available_bytes

_SHARE_OF_MEMORY = 0.5
"""The most that the copies on one host may take of its free memory."""


class Background:
    """At most one save of an engine is under way. Every rank calls each method."""

    _latest: ClassVar[Future[object] | None] = None
    """Of any engine in this process. All have the same group, so each save waits for the one before it."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._save: Future[object] | None = None

    def has_room(self, nbytes: int) -> bool:
        """Whether every host can hold its ranks' copies, of which this rank's has `nbytes`."""
        reports = self._mesh.share((socket.gethostname(), nbytes, available_bytes()))
        needed = Counter[str]()
        for host, size, _ in reports:
            needed[host] += size
        return all(needed[host] <= _SHARE_OF_MEMORY * free for host, _, free in reports)

    def start(self, write: Callable[[Mesh], object]) -> None:
        """`write` must fail on all ranks or on none. The interpreter waits for it before it exits."""
        assert self._save is None, "the earlier save has been settled"
        mesh = replace(self._mesh, hosts=self._mesh.hosts.aside())
        thread = ThreadPoolExecutor(1, "dscc save")
        if Background._latest:
            thread.submit(wait, [Background._latest])
        self._save = Background._latest = thread.submit(write, mesh)
        thread.shutdown(wait=False)
        atexit.register(self._report_at_exit)

    def settle(self, *, block: bool) -> bool:
        """Whether no save is under way any more. If one has failed, all ranks raise its error, once."""
        if self._save is None:
            return True
        if block:
            with self._mesh.hosts.patiently():
                wait([self._save])
        elif not all(self._mesh.share(self._save.done())):
            return False
        save, self._save = self._save, None
        if Background._latest is save:  # Its error would keep the copies alive.
            Background._latest = None
        atexit.unregister(self._report_at_exit)
        save.result()
        return True

    def _report_at_exit(self) -> None:
        if self._save and self._mesh.rank == 0 and (error := self._save.exception()):
            say(f"error: {error}", file=sys.stderr)

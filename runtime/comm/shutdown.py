"""Lets gloo's worker threads finish before the interpreter is finalised.

A worker reports a collective as done, and only then drops its tensors, for which it needs the GIL. Python ends a
thread that is still waiting for the GIL when finalisation begins, and inside a C++ destructor that aborts the process.

`destroy_process_group` does not prevent it: only a group's destructor joins the workers, and DeepSpeed keeps
references to the groups. A last barrier would wait for peers that may be gone. So this looks at the threads alone.
"""

import atexit
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

SECONDS_AT_EXIT = 3.0
"""The longest that an exit is held up for a thread."""
_WORKER_NAME = "pt_gloo_runloop"
_SECONDS_BETWEEN_LOOKS = 0.005


class _Activity(NamedTuple):
    is_asleep: bool
    context_switches: int


def drain_gloo_at_exit() -> None:
    atexit.unregister(drain_gloo)
    atexit.register(drain_gloo)


def drain_gloo() -> None:
    """Returns once all workers have slept through a time in which the GIL was free, so that none is waiting for it.

    A worker that waits for a peer sleeps too, and so holds nothing up.
    """
    deadline = time.monotonic() + SECONDS_AT_EXIT
    before = _workers()
    while before and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        after = _workers()
        if after == before and all(worker.is_asleep for worker in after):
            return
        before = after


def _workers() -> list[_Activity]:
    workers = []
    for thread in psutil.Process().threads():
        with suppress(psutil.Error):  # It has ended meanwhile.
            task = psutil.Process(thread.id)  # Linux describes a thread as it does a process.
            if task.name() == _WORKER_NAME:
                workers.append(_Activity(task.status() == psutil.STATUS_SLEEPING, sum(task.num_ctx_switches())))
    return workers

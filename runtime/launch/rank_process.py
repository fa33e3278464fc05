"""The life of one process that `launch` starts: take on the launcher's state, run the job, report."""

import contextlib
import ctypes
import gc
import importlib
import io
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from dscc.runtime.launch.failure import Failure
from dscc.runtime.system.signals import STOPPING

OUTPUTS = (1, 2)
_PR_SET_PDEATHSIG = 1


def run(launcher: Connection, environment: Mapping[str, str], preload: Iterable[str]) -> None:
    """Receive the launcher's outputs and a pickled job; answer with its result, or a `Failure`."""
    die_with_parent()
    # Ctrl-C and a hang-up reach the whole process group. The launcher alone acts on them, and sends SIGTERM.
    for number in STOPPING:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    os.environ.clear()
    os.environ.update(environment)
    outputs = [recv_handle(launcher) for _ in OUTPUTS]
    pickled_job = launcher.recv_bytes()
    try:
        _import_quietly(preload)
        _write_to(outputs)
        _set_threads(int(environment["OMP_NUM_THREADS"].split(",")[0]))
        job = pickle.loads(pickled_job)
        # Connection.send would put tensors in shared memory, which ends with this process.
        answer = pickle.dumps(job())
    except BaseException as error:
        answer = pickle.dumps(Failure.of_error(error))
    _flush()
    launcher.send_bytes(answer)
    # Leaving would close sockets that other ranks still read, so the launcher ends all ranks together.
    launcher.poll(None)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, which holds even inside a blocked collective."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    launcher = multiprocessing.parent_process()
    if launcher is not None and not launcher.is_alive():
        os._exit(1)


def silence() -> None:
    """Discard this process's output, that of C++ libraries included."""
    _write_to([os.open(os.devnull, os.O_WRONLY) for _ in OUTPUTS])


def _import_quietly(modules: Iterable[str]) -> None:
    silence()
    for module in modules:
        importlib.import_module(module)
    # Collections would otherwise walk the libraries' objects, and copy the pages that forked ranks share.
    gc.freeze()
    gc.enable()


def _write_to(descriptors: Iterable[int]) -> None:
    _flush()
    for descriptor, output in zip(descriptors, OUTPUTS, strict=True):
        os.dup2(descriptor, output)
        os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()


def _set_threads(threads: int) -> None:
    # torch reads OMP_NUM_THREADS when it is imported, which for a forked rank was in the server.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)

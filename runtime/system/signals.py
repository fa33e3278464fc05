"""The ways in which a run is asked to end."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

STOPPING = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
"""What terminals, launchers and schedulers send. Each would end the process at once."""
_SECONDS_BETWEEN_LOOKS = 0.5
_DEEPSPEED_RUNNERS = {"deepspeed", "deepspeed.pt", "ds", "deepspeed.launcher.runner"}


@contextmanager
def catching(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Has `handler` take them, but for one that is ignored, as under nohup."""
    numbers = [number for number in STOPPING if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def stop_with_launcher() -> None:
    """Has this rank send itself SIGTERM once its launcher has ended. `deepspeed` passes no signal on."""

    def watch(launchers: list[psutil.Process]) -> None:
        while all(map(_is_alive, launchers)):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        os.kill(os.getpid(), signal.SIGTERM)

    if launchers := list(_launchers()):
        threading.Thread(target=watch, args=(launchers,), name="dscc launcher", daemon=True).start()


def _launchers() -> Iterator[psutil.Process]:
    """Not any other ancestor: a shell that has started a rank by hand may leave."""
    with suppress(psutil.Error):
        ancestors = psutil.Process().parents()
        for process, parent in zip(ancestors, [*ancestors[1:], None], strict=True):
            if "TORCHELASTIC_RUN_ID" in os.environ and "TORCHELASTIC_RUN_ID" not in process.environ():
                yield process
                return
            if "deepspeed.launcher.launch" in process.cmdline():
                yield process
                if parent and _DEEPSPEED_RUNNERS & {Path(word).name for word in parent.cmdline()[:4]}:
                    yield parent
                return


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False

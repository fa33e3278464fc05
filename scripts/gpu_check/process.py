"""Runs a part's command under a time limit, and keeps all that it prints."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gpu_check import ROOT

_SECONDS_TO_FINISH = 15
"""After an interrupt, pytest still writes the results that it has."""
_LINES_KEPT = 25


@dataclass(frozen=True)
class Ending:
    status: int | None
    """None if it ran out of time."""
    last_lines: str


def run(command: Sequence[str], environment: Mapping[str, str], seconds: float, log: Path) -> Ending:
    """Its output goes to ours and to the end of `log`, as it comes. None of its processes outlives the call."""
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    )
    last = deque[str](maxlen=_LINES_KEPT)
    copier = threading.Thread(target=_copy, args=(process.stdout, log, last), daemon=True)
    copier.start()
    status = None
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_FINISH)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    copier.join(timeout=5)  # A process that has left the group may hold the pipe open.
    return Ending(status, "".join(last))


def _copy(output: IO[str], log: Path, last: deque[str]) -> None:
    with output, log.open("a", buffering=1) as file:
        for line in output:
            file.write(line)
            last.append(line)
            with contextlib.suppress(BrokenPipeError):
                sys.stdout.write(line)
                sys.stdout.flush()

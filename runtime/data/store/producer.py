"""The process that tokenises a stream while a run trains on it. It ends with the process that started it."""

import os
import pickle
import subprocess
import sys
import time
import traceback
import weakref
from contextlib import suppress
from typing import IO

from dscc.runtime.data.encoding.cache import writing
from dscc.runtime.data.store.spool import Spool, private
from dscc.runtime.data.store.workers import exit_after
from dscc.runtime.spec.errors import DsccError

FAULT, WANTED = "fault", "wanted"
"""The files in which it leaves what has stopped it, and reads the amount that it is to reach."""
POLL_SECONDS = 0.05


class Producer:
    def __init__(self, spool: Spool, lock: IO[bytes]) -> None:
        """It takes over the `lock` on writing."""
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C asks the run to end its step, which may need more tokens.
        )
        weakref.finalize(self, _end, self.process)
        assert self.process.stdin
        pickle.dump(pickle.dumps(spool), self.process.stdin)
        self.process.stdin.flush()


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def ask_for(spool: Spool, amount: int) -> None:
    if amount > _wanted(spool):
        with open(spool.folder / WANTED, "wb", opener=private) as file:
            file.write(b"%d\n" % amount)


def _wanted(spool: Spool) -> int:
    """0 while it is being written. Whoever waits asks again."""
    with suppress(OSError, ValueError):
        return int((spool.folder / WANTED).read_bytes())
    return 0


def serve() -> None:
    pickled = pickle.load(sys.stdin.buffer)
    exit_after(lambda: os.read(sys.stdin.fileno(), 1))
    spool: Spool = pickle.loads(pickled)
    try:
        with writing():
            for progress in spool.filling(parallel=False):  # A tokenizer has threads of its own.
                while progress.amount >= _wanted(spool) and not progress.is_complete:
                    time.sleep(POLL_SECONDS)
    except Exception as error:  # The run hears of it when it needs what comes after.
        message = str(error) if isinstance(error, DsccError) else traceback.format_exc()
        with open(spool.folder / f"{FAULT}.draft", "w", encoding="utf-8", opener=private) as file:
            file.write(message)
        os.replace(file.name, spool.folder / FAULT)

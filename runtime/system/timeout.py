"""How long a rank waits for the others."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from dscc.runtime.spec.errors import DsccError, RunError

VARIABLE, DEFAULT_SECONDS, MAX_SECONDS = "DSCC_TIMEOUT", 600, 1_000_000
# gloo and the stores raise a plain RuntimeError, so only their words tell a time-out from another failure.
_TIMED_OUT = re.compile(r"Timed out (waiting|after)|timeout (after|caused pair closure)|client socket has timed out")


def timeout() -> timedelta:
    text = os.environ.get(VARIABLE) or str(DEFAULT_SECONDS)
    try:
        if 1 <= float(text) <= MAX_SECONDS:
            return timedelta(seconds=float(text))
    except ValueError:
        pass
    raise DsccError(f"{VARIABLE} must be a number of seconds from 1 to {MAX_SECONDS}, not {text[:40]!r}")


@contextmanager
def naming_timeouts() -> Iterator[None]:
    """Turns a collective's time-out into an error that says what happened, and how to wait longer."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, RunError) or not _TIMED_OUT.search(str(error)):
            raise
        raise RunError(
            f"timed out after waiting {timeout().total_seconds():g} s for another rank, which has stopped or is slow; "
            f"to wait longer, set {VARIABLE} or --timeout to more seconds"
        ) from error

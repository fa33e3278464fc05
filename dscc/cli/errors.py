"""How an error ends a command."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import format_exception

import typer
from rich.console import Console

from dscc.runtime.launch.local import Stopped
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.spec.terminal import say

FAILED, BAD_INPUT, SIGNALLED = 1, 2, 128


@contextmanager
def reporting(traceback: bool) -> Iterator[None]:
    try:
        yield
    except (DsccError, RunError) as error:
        say(f"error: {error}", file=sys.stderr)
        if traceback:
            say("".join(format_exception(error)).rstrip(), file=sys.stderr)
        raise typer.Exit(BAD_INPUT if isinstance(error, DsccError) else FAILED) from None
    except KeyboardInterrupt:
        raise typer.Exit(SIGNALLED + signal.SIGINT) from None
    except Stopped as stop:
        say(stop, file=sys.stderr)
        raise typer.Exit(SIGNALLED + stop.number) from None
    finally:
        with suppress(OSError):
            Console().show_cursor()  # A rank that was killed may have left it hidden.

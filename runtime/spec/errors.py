"""The errors that dscc reports to its users."""

from collections.abc import Iterable
from difflib import get_close_matches

from dscc.runtime.spec.terminal import printable


class DsccError(Exception):
    """Input that dscc refuses. The first line says what is wrong; the others say where, and the way out."""

    def __init__(self, message: str, *details: str | None) -> None:
        super().__init__(printable("\n  ".join([message, *filter(None, details)])))


class RunError(RuntimeError):
    """A run that had started and could not go on."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class NonFiniteError(RunError):
    """A step whose loss or gradient is NaN or infinite. It has changed nothing, and training can go on."""


def nearest(name: str, known: Iterable[str]) -> str | None:
    """A line for an error that offers the known names most like `name`."""
    close = get_close_matches(name, list(dict.fromkeys(known)), n=3, cutoff=0.4)
    return f"the nearest names are {', '.join(close)}" if close else None

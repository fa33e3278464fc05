"""Holds off Python's garbage collector while a graph is made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected(*, lasting: bool = False) -> Iterator[None]:
    """Nodes are many and all stay alive, so each collection would only walk the heap of torch and transformers.

    With `lasting`, what has been made joins the oldest generation unexamined, which suits a process that soon ends.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if lasting:
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()

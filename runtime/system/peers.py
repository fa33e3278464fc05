"""Tells an error that only says that another rank has gone from the cause of a failure."""

import contextlib
import re
from collections.abc import Iterator

from dscc.runtime.spec.errors import RunError

_LOST_PEER = re.compile(r"connection (closed|reset|refused|was likely closed)|broken pipe|remote process exited", re.I)


def lost_peer(message: str) -> bool:
    """Whether an error only says that another rank has gone."""
    return _LOST_PEER.search(message) is not None


@contextlib.contextmanager
def naming_lost_peers() -> Iterator[None]:
    """Turns a broken connection into an error that says where to look."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, RunError) or not lost_peer(str(error)):
            raise
        raise RunError(f"another rank has ended, and its output has the cause: {error}") from error

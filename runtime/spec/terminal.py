"""Text for a terminal, which may have gone, and which obeys the control characters in whatever it is given."""

import errno
import os
import re
import sys
from typing import TextIO

# C0 but for the tab and the line feed, DEL, C1, what reorders or breaks a line, and what no encoding takes.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` with each control character escaped. Names come from users' files, and must stay text."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def say(*lines: object, file: TextIO | None = None) -> None:
    """Print them. Once nobody is reading, output is discarded: a run that has lost its terminal has yet to save."""
    try:
        print(*map(printable, lines), sep="\n", file=file, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        streams = [sys.__stdout__, sys.__stderr__] if error.errno == errno.EIO else [file or sys.__stdout__]
        with open(os.devnull, "wb") as nowhere:
            for stream in streams:
                if stream:
                    os.dup2(nowhere.fileno(), stream.fileno())

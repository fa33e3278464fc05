"""How much of its host's memory a process can still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller's name, which version 2 leaves empty: the file with the limit, and the entry for what is in use.
_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def available_bytes() -> int:
    """Within the limit of a container or a Slurm job, which psutil does not see."""
    return min([int(psutil.virtual_memory().available), *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in _FILES:
            limit, used = _FILES[controller]
            own = Path(name.lstrip("/"))
            for group in (_GROUPS / controller / path for path in (own, *own.parents)):
                with suppress(OSError, ValueError, KeyError):  # It has no limit.
                    usage = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
                    yield int((group / limit).read_text()) - int(usage[used])

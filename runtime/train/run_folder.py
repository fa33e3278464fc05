"""The folder of a run: its checkpoints, its resolved config and its metrics."""

import json
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dscc.runtime.checkpoint.format.folder import is_checkpoint, newest
from dscc.runtime.spec.credentials import without_credentials
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.system import drafts

METRICS, CONFIG, _LOCK = "metrics.jsonl", "resolved_config.json", ".lock"
_IDS = ".tracker-ids.json"


def new_run(model: str) -> Path:
    """A folder for a run that was given none."""
    name = re.sub(r"[^\w.-]+", "-", Path(model).name.replace(".py", "")).strip(".-")[:60] or "run"
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def checkpoint(self, *, resume: bool) -> Path | None:
        """The checkpoint to go on from. Refuses a folder in which going on would destroy something."""
        if is_checkpoint(self.path):
            raise DsccError(
                f"{self.path} is one checkpoint, and --out takes the folder of a run",
                f"to go on from it, copy it into a new folder; --out {self.path.parent} goes on from the newest there",
            )
        found = newest(self.path)
        logged = os.path.isfile(self.path / METRICS) and os.path.getsize(self.path / METRICS) > 0
        if (found or logged) and not resume:
            raise DsccError(
                f"{self.path} holds a run already", "add --resume to go on with it, or choose another --out"
            )
        if logged and not found and not (self.path / CONFIG).exists():
            raise DsccError(f"{self.path / METRICS} is not from a run of dscc", "choose another --out")
        return found

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out, until this process ends at the latest."""
        lock = FileLock(self.path / _LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise DsccError(f"another run is using {self.path}", "end it first, or choose another --out") from None
        except OSError as error:
            raise DsccError(f"cannot write to the folder {self.path}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def begin(self, step: int, config: Mapping[str, Any]) -> None:
        """Write the config, and drop the metrics of the steps after `step`, which are about to be taken again."""
        self._publish_json(CONFIG, without_credentials(dict(config)))
        with self._writing(METRICS), (self.path / METRICS).open("a+b") as file:
            file.seek(0)
            kept = 0
            for line in file:
                if _step_of(line) in range(1, step + 1):
                    kept = file.tell()
            file.truncate(kept)

    def has_begun(self) -> bool:
        """Whether this host sees what `begin` wrote. Listing a folder has NFS forget what it had not found there."""
        with suppress(OSError):
            os.listdir(self.path.parent)
        with suppress(OSError):
            return CONFIG in os.listdir(self.path)
        return False

    def log(self, entries: Mapping[str, Any]) -> None:
        with self._writing(METRICS), (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(entries, allow_nan=False) + "\n")

    def tracker_ids(self) -> dict[str, str]:
        """What each tracker calls this run, so that a resume goes on with the same curves."""
        file = self.path / _IDS
        return json.loads(file.read_bytes()) if file.is_file() else {}

    def keep_tracker_id(self, tracker: str, run: str) -> None:
        self._publish_json(_IDS, self.tracker_ids() | {tracker: run})

    def settle(self) -> None:
        """Syncs the metrics to disk before a checkpoint, as a resumed run never writes the lines up to it again."""
        with self._writing(METRICS):
            drafts.sync(self.path / METRICS)

    def _publish_json(self, name: str, values: Mapping[str, Any]) -> None:
        draft = self.path / f".{name}.draft"
        with self._writing(name):
            draft.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
            drafts.publish(draft, self.path / name)

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write {self.path / name}: {error.strerror}") from error


def _step_of(line: bytes) -> object:
    """None for a line that a kill has cut short."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else None
    except (ValueError, KeyError, TypeError):
        return None

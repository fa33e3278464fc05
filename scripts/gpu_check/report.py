"""The report: `report.md` to read, and `report.json` with every figure."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from gpu_check import CheckError

Status = Literal["passed", "failed", "timed out", "not finished"]


@dataclass(frozen=True)
class Entry:
    """What came of one part."""

    status: Status
    device: str
    started: str
    seconds: float = 0.0
    markdown: str = ""
    data: Any = None
    last_lines: str = ""
    """Of its output, unless it passed."""


class Report:
    """It is written at each change. Parts of earlier runs stay, so a check can be spread over several commands."""

    def __init__(self, folder: Path) -> None:
        self.markdown, self.log, self._json = folder / "report.md", folder / "log.txt", folder / "report.json"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.log.touch()
            earlier = json.loads(self._json.read_text()) if self._json.exists() else {}
            self.entries = {name: Entry(**fields) for name, fields in earlier.items()}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise CheckError(f"cannot keep a report in {folder}: {error}; choose another --out") from error

    def record(self, part: str, entry: Entry) -> None:
        self.entries[part] = entry
        _replace(self._json, json.dumps({name: asdict(entry) for name, entry in self.entries.items()}, indent=1))
        _replace(self.markdown, self._text())

    def summary(self) -> str:
        rows = [["part", "result", "seconds", "device", "started"], ["---"] * 5]
        rows += [[name, x.status, f"{x.seconds:.0f}", x.device, x.started] for name, x in self.entries.items()]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def _text(self) -> str:
        blocks = ["# dscc on a GPU", self.summary()]
        if any(entry.device != "cuda" for entry in self.entries.values()):
            blocks.append("**Parts on the stand-in are a rehearsal.** No GPU ran them, and their figures mean nothing.")
        for name, entry in self.entries.items():
            blocks += [f"## {name}: {entry.status}", entry.markdown.removeprefix(f"### {name}").strip()]
            if entry.last_lines:
                blocks.append(f"The end of its output, all of which is in {self.log.name}:")
                blocks.append(f"````\n{entry.last_lines.rstrip()}\n````")
        return "\n\n".join(filter(None, blocks))


def _replace(file: Path, text: str) -> None:
    """A kill leaves the old file or the new one."""
    draft = file.with_suffix(".draft")
    draft.write_text(text + "\n")
    draft.replace(file)

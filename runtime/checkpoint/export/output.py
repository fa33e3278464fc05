"""The folder of an export. Only what dscc wrote there is replaced, if it is unchanged and the run can spare it."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from dscc.runtime.checkpoint.format.index import is_inside
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system import drafts
from dscc.runtime.system.file_digest import sha256_of

RECORD, _DRAFT = "dscc_export.json", ".dscc-draft"
_ELSEWHERE = "export to a new or empty folder"
Digests = Mapping[str, list[str]]
"""For each file of an export, the SHA-256 of what dscc may have left there: two while it is being replaced."""


class Output:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.scratch = self.folder / _DRAFT
        self.draft = self.scratch / "files"
        self._is_new = False

    def begin(self) -> None:
        """Make an empty `draft`."""
        if self.folder.exists() and not self.folder.is_dir():
            raise DsccError(f"{self.folder} is a file", _ELSEWHERE)
        self._is_new = not self.folder.exists()
        if not self._is_new and self._earlier() is None and set(os.listdir(self.folder)) - {_DRAFT}:
            raise DsccError(f"{self.folder} holds files that are no earlier export", _ELSEWHERE)
        drafts.begin(self.scratch)
        self.draft.mkdir()

    def spare(self, needs: Iterable[Path]) -> None:
        """Refuse to replace one of these files, or a file of one of these folders, whatever links lead there."""
        present = [self.folder / name for name in self._earlier() or () if os.path.exists(self.folder / name)]
        for need in filter(os.path.exists, needs):
            for file in (need, *(need.iterdir() if need.is_dir() else ())):
                if file.is_file() and any(_is_same_entry(file.resolve(), own) for own in present):
                    raise DsccError(
                        f"the run comes from {need}, which an export to {self.folder} would replace", _ELSEWHERE
                    )

    def publish(self, step: int) -> None:
        """Replace the earlier export. Meanwhile the record lists both, so that the next can go on after a kill."""
        earlier = self._earlier() or {}
        new = {name: [sha256_of(self.draft / name)] for name in drafts.files_in(self.draft)}
        either = {name: [*earlier.get(name, ()), *new.get(name, ())] for name in sorted({*earlier, *new})}
        for name, digests in either.items():
            self._require_replaceable(name, digests, earlier)
        self._record(step, either)
        drafts.publish_into(self.draft, self.folder, earlier, is_required=_is_weights)
        self._record(step, new)

    def clean(self) -> None:
        drafts.discard(self.scratch)
        if self._is_new:
            with suppress(OSError):  # It goes only if the export has failed, and left it empty.
                self.folder.rmdir()

    def _require_replaceable(self, name: str, digests: list[str], earlier: Digests) -> None:
        file, way_out = self.folder / name, "move it, or export elsewhere"
        for parent in (self.folder / parent for parent in Path(name).parents[:-1]):
            if parent.is_symlink() or parent.is_file():
                raise DsccError(f"{parent} is no part of the earlier export", way_out)
        if not os.path.lexists(file):
            return
        if name not in earlier:
            raise DsccError(f"{file} is no part of the earlier export", way_out)
        if file.is_file() and not file.is_symlink() and sha256_of(file) in digests:
            return
        if earlier[name]:
            raise DsccError(f"{file} has changed since dscc wrote it", way_out)
        raise DsccError(
            f"an earlier dscc wrote {file}, and left no way to tell whether it has changed since",
            f"remove {self.folder} if you no longer need it, or export elsewhere",
        )

    def _record(self, step: int, digests: Digests) -> None:
        record = {"step": step, "files": sorted(digests), "sha256": dict(sorted(digests.items()))}
        (self.scratch / RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")
        drafts.publish(self.scratch / RECORD, self.folder / RECORD)

    def _earlier(self) -> Digests | None:
        try:
            record = json.loads((self.folder / RECORD).read_bytes())
            names, digests = record["files"], record.get("sha256", {})
            is_valid = isinstance(names, list) and all(map(is_inside, names))
            return {name: list(digests.get(name, ())) for name in names} if is_valid else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None


def _is_same_entry(one: Path, other: Path) -> bool:
    """Unlike `samefile`, this tells hard links apart, as one outlives the other."""
    return one.name == other.name and one.parent.samefile(other.parent)


def _is_weights(name: str) -> bool:
    return ".safetensors" in name

"""Why a rank has no result, and the error that the launcher raises for it."""

import signal
from dataclasses import dataclass
from traceback import format_exception
from typing import Self

from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.system.peers import lost_peer


@dataclass(frozen=True)
class Failure:
    """An exception or the end of a process, as text, since not every exception survives pickling."""

    summary: str
    traceback: str | None = None
    is_refusal: bool = False
    exit_code: int | None = None

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        traceback = "".join(format_exception(error)).rstrip()
        if isinstance(error, DsccError | RunError):
            return cls(str(error), traceback, is_refusal=isinstance(error, DsccError))
        kind = type(error).__name__
        return cls(f"{kind}: {error}" if str(error) else kind, traceback)

    @classmethod
    def of_exit(cls, code: int) -> Self:
        """`code` is negative for a signal, as in `multiprocessing`."""
        if code >= 0:
            summary = f"it exited with status {code} and no result"
        elif -code == signal.SIGKILL:
            summary = "killed by SIGKILL, as happens when memory runs out"
        else:
            names = {known.value: known.name for known in signal.Signals}
            summary = "killed by " + names.get(-code, f"signal {-code}")
        return cls(summary, exit_code=code)

    @property
    def is_bystander(self) -> bool:
        """Whether the rank failed only because another has gone."""
        return not self.is_refusal and lost_peer(self.summary)

    def as_error(self, rank: int) -> Exception:
        if self.is_refusal:
            refusal = DsccError(self.summary)
            refusal.__cause__ = RunError(f"on rank {rank}:\n{self.traceback}")
            return refusal
        error = RunError(f"rank {rank} failed: {self.summary}")
        if self.traceback:
            error.add_note(self.traceback)
        return error

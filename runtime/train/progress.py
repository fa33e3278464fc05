"""How far a run has come, and where it ends. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """As of a step that was taken. A checkpoint's state has these fields."""

    step: int = 0
    position: int = 0
    """In the run's order of rows: where the last step ended."""
    rows: int = 0
    """How many were trained on, which leaves out those that were skipped."""
    tokens: int | None = 0
    """In those rows, without padding. None for data that has no tokens."""
    bad_steps: int = 0
    """How many were skipped because they were not finite."""

    def after(self, span: range, rows: int, tokens: int | None, bad_steps: int) -> "Progress":
        """One step further. It took `rows` in `span`, after so many `bad_steps`."""
        seen = None if tokens is None else (self.tokens or 0) + tokens
        return Progress(self.step + 1, span.stop, self.rows + rows, seen, self.bad_steps + bad_steps)


@dataclass(frozen=True)
class End:
    step: int
    tokens: int | None = None
    """If given, this decides. Where rows differ in length, `step` may then be an estimate."""

    def is_reached(self, progress: Progress) -> bool:
        return progress.step >= self.step if self.tokens is None else (progress.tokens or 0) >= self.tokens

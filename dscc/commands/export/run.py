"""`dscc export`: a run's newest checkpoint as a folder that is loaded without dscc."""

from pathlib import Path

from safetensors import SafetensorError

from dscc.runtime.checkpoint.export.output import Output
from dscc.runtime.checkpoint.format.folder import before, is_checkpoint, locate
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.spec.terminal import say
from dscc.runtime.system.launchers import is_first

_ATTEMPTS = 5
"""A run that is under way may prune the checkpoint that is being read."""


def run(run: Path, output: Path, dtype: str | None, merge: bool, module: str | None = None, average: int = 1) -> None:
    if not is_first():
        say("note: the export takes one process, so this task leaves it to task 0")
        return None
    for _ in range(_ATTEMPTS):
        checkpoints = _last(run, average)
        try:
            return _export(checkpoints, output, dtype, merge, module)
        except (DsccError, RunError):
            if all(map(is_checkpoint, checkpoints)) or _last(run, average) == checkpoints:
                raise
    raise RunError(f"the run in {run} removes each checkpoint before it is exported; give that run a larger --keep")


def _last(run: Path, count: int) -> list[Path]:
    """The newest first."""
    newest = locate(run)
    kept = [newest, *(before(newest) if count > 1 else ())]
    if len(kept) < count:
        raise DsccError(
            f"--average {count} needs as many checkpoints, and {run} has {', '.join(x.name for x in kept[::-1])}",
            f"give --average {len(kept)}, or train with --keep {count} or more",
        )
    return kept[:count]


def _export(checkpoints: list[Path], output: Path, dtype: str | None, merge: bool, module: str | None) -> None:
    target, (newest, *earlier) = Output(output), checkpoints
    try:
        target.begin()
        from dscc.commands.export.unrecorded import completed_index  # Only now, as torch takes seconds.
        from dscc.runtime.checkpoint.export.export import export_dtype, write_export

        wanted, index = export_dtype(dtype), completed_index(newest)
        exported = write_export(newest, target, wanted, merge=merge, module=module, earlier=earlier, index=index)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot export to {output}: {error}") from error
    finally:
        target.clean()
    what = f"the mean of {', '.join(x.name for x in checkpoints[::-1])}" if earlier else f"step {exported.step}"
    say(f"wrote {f'{module} of ' if module else ''}{what} to {output}, as {exported.form}")

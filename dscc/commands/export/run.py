"""`dscc export`: a run's newest checkpoint as a folder that is loaded without dscc."""

from pathlib import Path

from safetensors import SafetensorError

from dscc.runtime.checkpoint.export.output import Output
from dscc.runtime.checkpoint.format.folder import is_checkpoint, locate
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.spec.terminal import say
from dscc.runtime.system.launchers import is_first

_ATTEMPTS = 5
"""A run that is under way may prune the checkpoint that is being read."""


def run(run: Path, output: Path, dtype: str | None, merge: bool) -> None:
    if not is_first():
        say("note: the export takes one process, so this task leaves it to task 0")
        return None
    for _ in range(_ATTEMPTS):
        checkpoint = locate(run)
        try:
            return _export(checkpoint, output, dtype, merge)
        except (DsccError, RunError):
            if is_checkpoint(checkpoint) or locate(run) == checkpoint:
                raise
    raise RunError(f"the run in {run} removes each checkpoint before it is exported; give that run a larger --keep")


def _export(checkpoint: Path, output: Path, dtype: str | None, merge: bool) -> None:
    target = Output(output)
    try:
        target.begin()
        from dscc.commands.export.unrecorded import completed_index  # Only now, as torch takes seconds.
        from dscc.runtime.checkpoint.export.export import export_dtype, write_export

        wanted = export_dtype(dtype)
        exported = write_export(checkpoint, target, wanted, merge=merge, index=completed_index(checkpoint))
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot export to {output}: {error}") from error
    finally:
        target.clean()
    say(f"wrote step {exported.step} to {output}, as {exported.form}")

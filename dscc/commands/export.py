"""`dscc export`: a run's newest checkpoint as a folder that is loaded without dscc."""

from pathlib import Path

from safetensors import SafetensorError

from dscc.runtime.checkpoint.folder import locate
from dscc.runtime.checkpoint.output import Output
from dscc.runtime.errors import RunError
from dscc.runtime.launchers import is_first
from dscc.runtime.terminal import say


def run(run: Path, output: Path, dtype: str | None, merge: bool) -> None:
    if not is_first():
        say("note: the export takes one process, so this task leaves it to task 0")
        return
    checkpoint, target = locate(run), Output(output)
    try:
        target.begin()
        from dscc.runtime.checkpoint.export import export_dtype, write_export  # Only now, as torch takes seconds.

        exported = write_export(checkpoint, target, export_dtype(dtype), merge=merge)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot export to {output}: {error}") from error
    finally:
        target.clean()
    say(f"wrote step {exported.step} to {output}, as {exported.form}")

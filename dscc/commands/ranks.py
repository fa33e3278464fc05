"""What `train` and `verify` share: running a job on a program's ranks."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from dscc import api
from dscc.models.saved import SavedModel
from dscc.runtime.engine.program import Program
from dscc.runtime.launch.local import launch
from dscc.runtime.program.compiled import CompiledProgram
from dscc.runtime.spec.plan import Plan
from dscc.runtime.system.launchers import current_task, launched
from dscc.runtime.system.peers import naming_lost_peers

T = TypeVar("T")


def fitted_plan(program: CompiledProgram) -> Plan:
    task = current_task()
    return program.plan.fit(task.world if task else program.plan.world)


def on_ranks(job: Callable[[Program], T], program: Program, world: int | None = None, *, polite: bool = False) -> T:
    """Run `job` here if this process is a rank, else on new local ones. Returns this rank's result, or rank 0's.

    `polite` is that of `launch`.
    """
    if launched():
        with naming_lost_peers():
            return job(program)
    with tempfile.TemporaryDirectory(prefix="dscc") as folder:
        program.save(folder)
        origin = program.manifest.recipe.origin
        args = origin.args if origin else {}
        return launch(partial(_load_and_run, job, folder, args), world or program.plan.world, polite=polite)[0]


def _load_and_run(job: Callable[[Program], T], folder: str, args: dict[str, Any]) -> T:
    return job(with_credentials(api.load(folder), args))


def with_credentials(program: Program, args: Mapping[str, Any]) -> Program:
    """A loaded program, with those of its model's arguments that were not saved."""
    manifest, origin = program.manifest, program.manifest.recipe.origin
    if origin is None:
        return program
    assert isinstance(program.model, SavedModel)
    recipe = replace(manifest.recipe, origin=replace(origin, args={**origin.args, **args}))
    manifest = replace(manifest, recipe=recipe)
    return replace(program, manifest=manifest, model=replace(program.model, manifest=manifest))

"""What `train` and `verify` share: running a job on a program's ranks."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from dscc import api
from dscc.runtime.launch import launch, naming_lost_peers
from dscc.runtime.launchers import current_task, launched
from dscc.runtime.plan import Plan
from dscc.runtime.program import Program

T = TypeVar("T")


def fitted_plan(program: Program) -> Plan:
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
        return launch(partial(_load_and_run, job, folder), world or program.plan.world, polite=polite)[0]


def _load_and_run(job: Callable[[Program], T], folder: str) -> T:
    return job(api.load(folder))

"""What a launcher has told this process, through its environment: its rank, and where the ranks meet."""

import os
import re
import socket
import sys
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec

import psutil

from dscc.runtime.spec.errors import DsccError

LOOPBACK, LOOPBACK_INTERFACE = "127.0.0.1", "lo" if sys.platform == "linux" else "lo0"
USUAL_PORT = 29500
"""torch's and DeepSpeed's."""
_JOB_PORTS = range(20_000, 29_000)  # Below the usual one, and below those that Linux gives to outgoing connections.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # From here on, Slurm's steps are a batch script, salloc's shell and the like.
_HOST = re.compile(r"(?:[\w.-]|\[[0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*\])+")


@dataclass(frozen=True)
class Launcher:
    """The names of its variables. Where there are several, the first that is set counts."""

    name: str
    rank: tuple[str, ...]
    world: tuple[str, ...]
    local_rank: tuple[str, ...]
    local_world: tuple[str, ...] = ()
    job: tuple[str, ...] = ()
    """Together they tell one launch from another."""
    passing: str = "export MASTER_ADDR=HOST"
    """How to give all of its tasks that variable."""


TORCH = Launcher("torchrun", ("RANK",), ("WORLD_SIZE",), ("LOCAL_RANK",), ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"))
SLURM = Launcher(
    "srun",
    rank=("SLURM_PROCID",),
    world=("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"),
    local_rank=("SLURM_LOCALID",),
    job=("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_STEP_ID", "SLURM_STEPID"),
)
_MPI = (
    Launcher(
        "Open MPI",
        rank=("OMPI_COMM_WORLD_RANK",),
        world=("OMPI_COMM_WORLD_SIZE",),
        local_rank=("OMPI_COMM_WORLD_LOCAL_RANK",),
        local_world=("OMPI_COMM_WORLD_LOCAL_SIZE",),
        job=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
        passing="mpirun -x MASTER_ADDR=HOST",
    ),
    Launcher(
        "MVAPICH",
        rank=("MV2_COMM_WORLD_RANK",),
        world=("MV2_COMM_WORLD_SIZE",),
        local_rank=("MV2_COMM_WORLD_LOCAL_RANK",),
        local_world=("MV2_COMM_WORLD_LOCAL_SIZE",),
        passing="mpirun -genv MASTER_ADDR HOST",
    ),
    Launcher(
        "MPICH or Intel MPI",
        rank=("PMI_RANK",),
        world=("PMI_SIZE",),
        local_rank=("MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"),
        local_world=("MPI_LOCALNRANKS", "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"),
        passing="mpirun -genv MASTER_ADDR HOST",
    ),
)
# These tell no size, which DeepSpeed's runner adds.
_SIZELESS = Launcher(
    "MPI",
    rank=("PMIX_RANK", "PALS_RANKID", "PMI_ID"),
    world=("WORLD_SIZE",),
    local_rank=("PALS_LOCAL_RANKID", "MPI_LOCALRANKID"),
    local_world=("PALS_LOCAL_SIZE", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class Task:
    """One of the processes that a launcher has started. None stands for what it has not told."""

    launcher: Launcher
    rank: int
    world: int
    local_rank: int | None
    local_world: int | None


def current_task() -> Task | None:
    """This process's task if it is a rank, else None.

    The only task of srun or mpirun is no rank, so it may start ranks itself.
    """
    outer = _scheduled()
    if not (_first_set(TORCH.rank) and _first_set(TORCH.world)):
        if outer is None or outer.world == 1:
            return None
        _require_no_contradiction(outer)
        return outer
    task = _read(TORCH)
    if outer is None or outer.world == 1 or _first_set(("TORCHELASTIC_RUN_ID", "CROSS_RANK")):
        return task
    if task.local_rank is not None and task.world > 1:
        return task
    # No launcher of torch's has set them, so all tasks may have inherited the same values from a shell.
    _require_no_contradiction(outer)
    return outer


def launched() -> bool:
    """Whether this process is already a rank: of torchrun, deepspeed, srun, mpirun or `launch`."""
    return current_task() is not None


def is_first() -> bool:
    """Whether this process is rank 0, or no rank at all."""
    task = current_task()
    return task is None or task.rank == 0


def local_rank() -> int | None:
    """This rank's number on its host, if it was told. A script that starts its ranks itself may set only that."""
    task = current_task()
    if task and task.local_rank is not None:
        return task.local_rank
    return _local_rank(TORCH)


def require_no_peers() -> None:
    """Refuses a world of several in a process that is no rank, and is about to train alone."""
    if (world := _number(TORCH.world, 1) or 1) > 1:
        raise DsccError(
            f"WORLD_SIZE is {world}, but nothing tells this process its rank",
            "start it with torchrun, deepspeed, srun or mpirun, or unset WORLD_SIZE",
        )


def is_on_one_host() -> bool:
    """Whether all ranks are on this machine. A launcher that does not say may have named the loopback as the master."""
    task = current_task()
    if task is None or task.world == 1:
        return task is not None or (_number(TORCH.world, 1) or 1) == 1
    if task.local_world is not None:
        return task.local_world == task.world
    return os.environ.get("MASTER_ADDR", "").strip() in (LOOPBACK, "localhost", "::1")


def meeting_place(task: Task) -> tuple[str, int]:
    """The host and the port at which rank 0 listens. Every task works out the same."""
    host = os.environ.get("MASTER_ADDR", "").strip() or _master(task)
    if not re.fullmatch(r"[\w.:%-]+", host):
        raise DsccError(f"MASTER_ADDR must be one host's name or address, not {host[:40]!r}")
    if port := _number(("MASTER_PORT",), 1, 2**16 - 1):
        return host, port
    job = job_name(task)
    return host, _JOB_PORTS[zlib.crc32(job.encode()) % len(_JOB_PORTS)] if job else USUAL_PORT


def job_name(task: Task) -> str:
    """The same for all tasks of a launch, and for no others on their hosts. Empty if the launcher has none."""
    if _first_set(task.launcher.job):
        return " ".join(os.environ.get(name, "") for name in task.launcher.job)
    if task.launcher is TORCH or task.local_world != task.world:
        return ""
    # On one host, all tasks descend from one process of the launcher, which is the nearest that has no rank itself.
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            if not process.environ().keys().isdisjoint(task.launcher.rank):
                continue
        return f"process {process.pid}"
    return ""


def first_host(hosts: str) -> str:
    """The first host of a Slurm host list, such as `gpu[08-11,14],fat1`."""
    if not re.fullmatch(f"{_HOST.pattern}(,{_HOST.pattern})*", hosts):
        raise DsccError(f"cannot read Slurm's list of hosts {hosts[:80]!r}", "set MASTER_ADDR to the host of task 0")
    return re.sub(r"\[([0-9]+)[^]]*\]", r"\1", _HOST.findall(hosts)[0])


def _scheduled() -> Task | None:
    """The task of srun or mpirun. Inside a Slurm job, mpirun's tasks inherit the variables of its own daemons."""
    slurm = _read_slurm()
    for launcher in _MPI:
        if _first_set(launcher.rank):
            task = _read(launcher)
            # srun sets PMI's rank and size too, but nothing else of MPI's.
            is_sruns = slurm and task.local_rank is None and (slurm.rank, slurm.world) == (task.rank, task.world)
            return slurm if is_sruns else task
    is_placed = _first_set(TORCH.rank) and _first_set(TORCH.world)
    if slurm is None and _first_set(_SIZELESS.rank) and not is_placed:
        return _read(_SIZELESS)
    return slurm


def _read_slurm() -> Task | None:
    """None in a batch script or an interactive shell, which have the variables of task 0 and no other task."""
    if not _first_set(SLURM.rank):
        return None
    step, is_zero = _number(("SLURM_STEP_ID", "SLURM_STEPID"), -(2**31)), _number(SLURM.rank, 0) == 0
    if step is not None and not 0 <= step < _FIRST_SPECIAL_STEP:
        return None
    if is_zero and _first_set(("SLURM_PTY_PORT",)) and _is_typed_in_a_shell():
        return None
    in_step = step is not None or _first_set(("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"))
    # A container may be handed no more than a task's rank, the size and the master.
    is_handed_on = _first_set(("MASTER_ADDR",)) and not _first_set(("SLURM_SUBMIT_DIR", "ENVIRONMENT"))
    if is_zero and not in_step and not (is_handed_on and _first_set(SLURM.world)):
        return None
    task = _read(SLURM)
    return replace(task, local_world=task.world) if _number(("SLURM_STEP_NUM_NODES",), 1) == 1 else task


def _is_typed_in_a_shell() -> bool:
    """Under `srun --pty bash`, the task itself leads the terminal's session."""
    return any(map(os.isatty, range(3))) and os.getsid(0) != os.getpid()


def _read(launcher: Launcher) -> Task:
    world = _number(launcher.world, 1)
    if world is None:
        raise DsccError(
            f"{_first_set(launcher.rank)} makes this process a rank, but {launcher.world[0]} is not set",
            f"pass {launcher.world[0]} on to every task",
        )
    rank = _number(launcher.rank, 0, world - 1) or 0
    return Task(launcher, rank, world, _local_rank(launcher), _number(launcher.local_world, 1))


def _local_rank(launcher: Launcher) -> int | None:
    """Some tools write -1 for none."""
    number = _number(launcher.local_rank, -1)
    return None if number == -1 else number


def _require_no_contradiction(task: Task) -> None:
    for name, value in (("WORLD_SIZE", task.world), ("RANK", task.rank)):
        if (given := _number((name,), 0)) not in (None, value):
            raise DsccError(
                f"{name} is {given}, but {task.launcher.name} has started this process as task {task.rank} "
                f"of {task.world}",
                "unset RANK and WORLD_SIZE: dscc reads the launcher's own variables",
            )


def _master(task: Task) -> str:
    if task.launcher is not TORCH and task.local_world == task.world:
        return LOOPBACK
    hosts = _first_set(("SLURM_STEP_NODELIST",))
    if not hosts and _first_set(("SLURM_STEP_ID", "SLURM_STEPID")):
        hosts = _first_set(("SLURM_JOB_NODELIST", "SLURM_NODELIST"))
    # Any other distribution puts task 0 on the first host.
    if task.launcher is SLURM and hosts and "arbitrary" not in os.environ.get("SLURM_DISTRIBUTION", ""):
        return first_host(os.environ[hosts])
    if task.launcher in _MPI and (host := _master_by_mpi(task)):
        return host
    advice = f"name the host of rank 0, as in `{task.launcher.passing}`"
    if task.launcher in _MPI:
        advice += ", or install mpi4py"
    raise DsccError(
        f"this process is rank {task.rank} of {task.world}, but MASTER_ADDR does not tell it where rank 0 is", advice
    )


def _master_by_mpi(task: Task) -> str | None:
    """DeepSpeed's way, on which its runner for Open MPI counts."""
    if not find_spec("mpi4py"):
        return None
    from mpi4py import MPI  # type: ignore[import-not-found, unused-ignore]

    if MPI.COMM_WORLD.Get_size() != task.world:  # It was built for another MPI.
        return None
    return str(MPI.COMM_WORLD.bcast(socket.gethostname()))


def _first_set(names: tuple[str, ...]) -> str | None:
    return next((name for name in names if os.environ.get(name)), None)


def _number(names: tuple[str, ...], least: int, most: int = 2**32) -> int | None:
    if (name := _first_set(names)) is None:
        return None
    text = os.environ[name].strip()
    if not (re.fullmatch(r"-?[0-9]{1,10}", text) and least <= int(text) <= most):
        limits = f"from {max(least, 0)}"
        if most < 2**32:
            limits += f" to {most}"
        raise DsccError(f"{name} must be a whole number {limits}, not {text[:40]!r}")
    return int(text)

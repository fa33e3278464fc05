"""The process group of all ranks, and this rank's device."""

import contextlib
import io
import logging
import os
import socket
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch.distributed import distributed_c10d

from dscc.runtime.adapter.overrides import Override
from dscc.runtime.comm.hosts import hosts, meeting, rank_and_world
from dscc.runtime.comm.rendezvous import keep_to_loopback
from dscc.runtime.comm.shutdown import drain_gloo_at_exit
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.plan import Plan
from dscc.runtime.system.launchers import current_task, local_rank, require_no_peers
from dscc.runtime.system.timeout import timeout


def require_one_plan(plan: Plan) -> None:
    """Ranks with different plans would make different groups, and wait for each other in those."""
    plans = hosts().share(str(plan))
    if len(set(plans)) > 1:
        raise DsccError(
            f"the ranks have different plans: {', '.join(sorted(set(plans)))}",
            "give all the same; --plan auto on unlike devices needs --device",
        )


def join_world() -> torch.device:
    """Start the process group from the launcher's environment, or one of a single rank, unless there is one."""
    accelerator = get_accelerator()
    backend = "gloo" if accelerator.device_name() == "cpu" else accelerator.communication_backend_name()
    rank, world = rank_and_world()
    if not dist.is_initialized() and current_task() is None:
        require_no_peers()
    keep_to_loopback(world)
    index = _device_index(accelerator, _local_rank(rank))
    if accelerator.device_name() != "cpu":
        accelerator.set_device(index)
    # DeepSpeed takes LOCAL_RANK for the device's index, and fails if Open MPI's differs.
    os.environ["LOCAL_RANK"] = str(index)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = str(index)
    # DeepSpeed makes its further groups without a time-out, so they get torch's default.
    limit = timeout()
    vars(distributed_c10d).update(default_pg_timeout=limit, default_pg_nccl_timeout=limit)
    if dist.is_initialized():
        distributed_c10d._set_pg_timeout(limit)
    elif world == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    elif place := meeting().place:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR=place[0], MASTER_PORT=str(place[1]))
    with Override.SHARED_MEMORY_OP.replaced(import_module("deepspeed.comm.torch"), lambda: None):
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False, timeout=limit)
    drain_gloo_at_exit()
    return torch.device(accelerator.device_name(index))


def _local_rank(rank: int) -> int:
    """The launcher's, else this rank's number among those with the same host name."""
    names = hosts().share(socket.gethostname())
    told = local_rank()
    return names[:rank].count(names[rank]) if told is None else told


def _device_index(accelerator: Any, place: int) -> int:
    """A scheduler may show each task only its own devices, as with `srun --gpus-per-task=1`."""
    if accelerator.device_name() == "cpu":
        return place
    index = place % accelerator.device_count()
    is_moved = any(hosts().share(index != place))
    # Ranks may share a device on a backend of the script's own choice, but not on NCCL.
    if is_moved and not dist.is_initialized() and accelerator.device_name() == "cuda":
        uuid = getattr(torch.cuda.get_device_properties(index), "uuid", None)
        device = f"{uuid} on {socket.gethostname()}" if uuid else None
        _require_own_devices(hosts().share(device))
    return int(index)


def _require_own_devices(devices: list[str | None]) -> None:
    for rank, device in enumerate(devices):
        first = devices.index(device)
        if device and first < rank:
            raise DsccError(
                f"ranks {first} and {rank} would share the GPU {device}",
                "start at most one task for each GPU, or give the tasks more GPUs",
            )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """DeepSpeed prints its topology, and warns of optimizers that dscc has already checked."""
    logger = deepspeed.utils.logger
    level = logger.level
    logger.setLevel(logging.ERROR if level == logging.WARNING else level)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)

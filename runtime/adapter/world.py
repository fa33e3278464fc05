"""The process group, and this rank's place in it."""

import atexit
import contextlib
import io
import logging
import os
import time
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch.distributed import distributed_c10d

from dscc.runtime.board import Board
from dscc.runtime.errors import DsccError
from dscc.runtime.group import Group
from dscc.runtime.mesh import Mesh
from dscc.runtime.plan import Plan
from dscc.runtime.rewrites import Rewrite, Tuning
from dscc.runtime.tensor_parallel import TensorGroup
from dscc.runtime.timeout import timeout


def require_one_plan(plan: Plan) -> None:
    """Ranks with different plans would make different groups, and wait for each other in those."""
    plans = [str(plan)] * plan.world
    if plan.world > 1:
        dist.all_gather_object(plans, str(plan))
    if len(set(plans)) > 1:
        raise DsccError(
            f"the ranks have different plans: {', '.join(sorted(set(plans)))}",
            "give all the same; --plan auto on unlike devices needs --device",
        )


def mesh_of(plan: Plan, grid: Any, device: torch.device, tuning: Tuning) -> Mesh:
    """The groups of DeepSpeed's `grid`, and those of the experts. Its own would mix tensor-parallel ranks."""
    processes, shares = grid.get_slice_parallel_group(), device.type == "cpu" and tuning.enabled(Rewrite.SHARED_MEMORY)
    board = Board.shared_by(processes) if shares and plan.tp > 1 else None
    tp = TensorGroup(grid.get_slice_parallel_rank(), plan.tp, processes, device, board=board)
    dp = Group(grid.get_data_parallel_rank(), plan.dp or 1, grid.get_data_parallel_group())
    if plan.ep == 1:
        return Mesh(plan, dist.get_rank(), device, tp, dp, expert_dp=dp)
    ranks = torch.arange(plan.world).view(plan.pp, -1, plan.ep, plan.tp)

    def along(axis: int) -> Group:
        group, _ = dist.new_subgroups_by_enumeration(ranks.movedim(axis, -1).flatten(0, -2).tolist())
        return Group(dist.get_rank(group), ranks.size(axis), group)

    return Mesh(plan, dist.get_rank(), device, tp, dp, along(2), along(1))


def join_world() -> torch.device:
    """Start the process group from the launcher's environment, or one of a single rank, unless there is one."""
    accelerator = get_accelerator()
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if accelerator.device_name() != "cpu":
        accelerator.set_device(local_rank)
    backend = "gloo" if accelerator.device_name() == "cpu" else accelerator.communication_backend_name()
    # DeepSpeed makes its further groups without a time-out, so they get torch's default.
    limit = timeout()
    vars(distributed_c10d).update(default_pg_timeout=limit, default_pg_nccl_timeout=limit)
    if dist.is_initialized():
        distributed_c10d._set_pg_timeout(limit)
    elif "WORLD_SIZE" not in os.environ:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    # On a CPU it would probe the C++ compiler, then spend a minute building an all-reduce that training never calls.
    with patch("deepspeed.comm.torch.build_shm_op", lambda: None):
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False, timeout=limit)
    atexit.unregister(_let_threads_finish)
    atexit.register(_let_threads_finish)
    return torch.device(accelerator.device_name(local_rank))


def _let_threads_finish() -> None:
    """gloo's threads need the GIL to drop the last collective's tensors, and abort a process that is finalising."""
    time.sleep(0.2)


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

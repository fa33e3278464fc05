"""The time-out ends a run whose rank has stopped, and none whose rank is only slow at work on its host."""

import os
import signal
import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import dscc
from dscc.commands.verify import reference, run
from dscc.runtime.checkpoint import manager
from dscc.runtime.checkpoint.format import shards
from dscc.runtime.comm.hosts import hosts
from dscc.runtime.engine import initial_weights
from dscc.runtime.rank import assemble
from dscc.runtime.rank import module as rank_module
from dscc.runtime.system.timeout import timeout
from tests.models.tiny import LM
from tests.support.cuda_standin import host_syncs
from tests.support.harness import compiled, run_program, run_ranks, sgd_config, share, tokens

LIMIT = 2


@contextmanager
def slow_once(owner, name, rank):
    """On `rank`, the first call of a function outlasts the time-out."""
    function, calls = getattr(owner, name), []

    def slow(*args, **options):
        if dist.get_rank() == rank and not calls:
            time.sleep(LIMIT + 1)
        calls.append(args)
        return function(*args, **options)

    with patch.object(owner, name, slow):
        yield
    assert calls or dist.get_rank() != rank


def hurry():
    """From now on the time-out is short. Starting has its own, as a busy machine can make it slow."""
    os.environ["DSCC_TIMEOUT"] = str(LIMIT)
    for group in list(dist.distributed_c10d._world.pg_map):
        dist.distributed_c10d._set_pg_timeout(timeout(), group)


def export_slowly(folder, program):
    engine = dscc.initialize(program, config=sgd_config())
    engine.train_batch(share(engine, tokens()))
    hurry()
    with slow_once(manager, "write_export", 0):
        engine.export(folder)
    return engine.full_state_dict()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_an_export_may_outlast_the_time_out(where, tmp_path):
    state, _ = run_program(partial(export_slowly, tmp_path), compiled(LM, "dp2zero3"), LM)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), state, rtol=0, atol=0)


def do_everything_slowly(folder, program):
    engine = dscc.initialize(program, config=sgd_config())
    hurry()
    with slow_once(shards, "save_tensors", 1), slow_once(manager, "describe", 0):
        engine.save_checkpoint(folder, "kept")
    with slow_once(shards, "measure", 1):
        assert engine.load_checkpoint(folder) == "kept"
    with slow_once(assemble, "put", 0):
        engine.full_state_dict()
    with slow_once(initial_weights, "checked_weights", 0), slow_once(rank_module, "partition_of", 1):
        return dscc.initialize(program, config=sgd_config()).global_step


def test_so_may_saving_resuming_gathering_and_reading_the_weights(tmp_path):
    assert run_program(partial(do_everything_slowly, tmp_path), compiled(LM, "dp2zero3"), LM) == [0, 0]


def verify_slowly(program):
    dscc.initialize(program, config=sgd_config())
    hurry()
    with slow_once(reference, "model_of", 0):
        return run._compare([tokens(4), tokens(4)], 0, True, program)


def test_so_may_the_original_that_verify_trains():
    assert run_program(verify_slowly, compiled(LM, "tp2"), LM) == [True, True]


def wait_for_a_rank_that(fault):
    dist.init_process_group("gloo")
    hosts().share(None)
    if fault != "dies":  # A death must be noticed without the time-out, which is longer than the test's.
        hurry()
    if dist.get_rank() == 1 and fault == "never comes":
        time.sleep(600)
    with hosts().patiently():
        if dist.get_rank() == 1 and fault == "freezes":
            os.kill(os.getpid(), signal.SIGSTOP)
        if dist.get_rank() == 1:
            # Its sockets close as a dead process's do, but the launcher does not notice and end the other.
            for connection in psutil.Process().net_connections("tcp"):
                os.set_inheritable(connection.fd, False)
            os.execlp("sleep", "sleep", "600")


def error_of_rank_0(fault):
    try:
        wait_for_a_rank_that(fault)
    except dscc.RunError as error:
        raise dscc.DsccError(f"rank 0 saw: {error}") from error


@pytest.mark.parametrize(
    ("fault", "message"),
    [("dies", "another rank has ended"), ("freezes", "timed out after"), ("never comes", "timed out after")],
)
def test_a_rank_that_is_not_at_work_is_noticed(fault, message):
    with pytest.raises(dscc.DsccError, match=f"rank 0 saw: {message}"):
        run_ranks(partial(error_of_rank_0, fault), 2, timeout=60)


def fail_then_go_on():
    with pytest.raises(ZeroDivisionError), hosts().patiently():
        _ = 1 / 0
    return hosts().share("x" * int(os.environ["RANK"]))


def test_ranks_stay_in_step_after_an_error():
    assert run_ranks(fail_then_go_on, 3) == [["", "x", "xx"]] * 3


def syncs_in_agreeing(program):
    mesh = dscc.initialize(program, config=sgd_config())._mesh
    before = host_syncs()
    return mesh.share(mesh.rank), host_syncs() - before


@pytest.mark.cuda
def test_agreeing_does_not_wait_for_the_device(standin):
    assert run_program(syncs_in_agreeing, compiled(LM, "dp2"), LM) == [([0, 1], {})] * 2

"""Own backward code, own state and idle parameters under CUDA's and NCCL's rules."""

from functools import partial

import pytest

from tests.passes import test_idle_parameters as idle
from tests.passes.test_true_gradients import model
from tests.support.harness import assert_trains_alike, compiled, run_program

pytestmark = pytest.mark.cuda


def test_own_backward_code():
    assert_trains_alike(partial(model, "side loss and clamp", "side mean in own code"), "dp2zero3")


def across_a_checkpoint(program, folder):
    engine = idle.engine_for(program, stage=2, offload_optimizer={"device": "cpu"})
    idle.in_steps(engine, idle.BATCHES[:3])
    engine.save_checkpoint(folder)
    engine = idle.engine_for(program, stage=3)
    engine.load_checkpoint(folder)
    return None, idle.in_steps(engine, idle.BATCHES[3:])[1]


def test_idle_parameters(tmp_path):
    program = compiled(idle.Routed, "dp2", idle.BATCHES[0])
    found = run_program(partial(across_a_checkpoint, folder=tmp_path), program, idle.Routed)[0]
    idle.assert_as_in_pytorch(found, "resumed")

"""Each way round a behaviour of DeepSpeed has a test here that fails without it."""

import os
from functools import partial

import pytest
import torch
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode

import dscc
from tests.models.tiny import LM, MLP, Attention
from tests.support.harness import assert_trains_alike, compiled, noisy, run_program, sgd_config, share, tokens

with_shared_heads = partial(LM, attention=partial(Attention, 4, 2), mlp=MLP)


def test_a_zero0_pipeline_clips_by_the_norm_of_all_stages():
    assert_trains_alike(LM, "tp2pp2zero0")


def test_zero_counts_a_partly_shared_parameter_once():
    assert_trains_alike(partial(with_shared_heads, depth=1), "tp3dp2zero1")


def test_the_norm_is_known_without_clipping():
    assert_trains_alike(LM, "dp2zero2", config={"gradient_clipping": 0})


class WidensOnTheWay(LM):
    def __init__(self):
        super().__init__(depth=3)

    def body(self, x):
        x = self.layers[1](self.layers[0](x))
        order = x.argsort(-1)
        return self.layers[2](x).gather(-1, order)


def test_a_middle_stage_has_boundaries_of_two_dtypes():
    def schedule(sch):
        sch.cut_pipeline("layers.0", "layers.2.norm")

    assert_trains_alike(WidensOnTheWay, "pp3", schedule=schedule)


def test_activations_travel_whole_when_their_shapes_change():
    assert_trains_alike(LM, "tp2pp2", config={"pipeline": {"pipe_partitioned": True, "grad_partitioned": True}})


def overlaps(program):
    return dscc.initialize(program, config={"zero_optimization": {"overlap_comm": True}}).deepspeed.zero_overlap_comm()


def test_a_pipeline_does_not_overlap_its_reductions():
    """A CPU has no streams to overlap on, so only the setting can be seen here."""
    assert run_program(overlaps, compiled(LM, "pp2zero1"), LM) == [False, False]


class ReadsTheBatchInTheMiddle(LM):
    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x * (input_ids % 3)[..., None])
        return self.loss(self.head(x), labels)


def test_a_middle_stage_sees_the_batch():
    assert_trains_alike(partial(ReadsTheBatchInTheMiddle, depth=3), "pp3")


def frozen_up_to_the_last_layer():
    model = LM(depth=3)
    for part in (model.embed, *model.layers[:2]):
        part.requires_grad_(False)
    return model


def test_stages_with_nothing_to_train_keep_in_step():
    assert_trains_alike(frozen_up_to_the_last_layer, "pp3")


class LearnsOnlyThroughTheHead(LM):
    def __init__(self):
        super().__init__(tied=True)

    def body(self, x):
        return super().body(x.detach())


def test_a_tied_weight_without_a_gradient_on_one_stage():
    assert_trains_alike(LearnsOnlyThroughTheHead, "pp2")


def steps_of_adam(weights, program):
    made = []

    def optimizer(named):
        made.append(torch.optim.AdamW([parameter for _, parameter in named], lr=0.1, weight_decay=1))
        return made[0]

    engine = dscc.initialize(program, config=sgd_config(), optimizer=optimizer, weights=weights)
    start = engine.full_state_dict()
    engine.train_batch(share(engine, tokens()))
    return start, {int(state["step"]) for state in made[0].state.values()}


def test_bf16_at_zero0_takes_no_hidden_step():
    weights = dict(noisy(LM).bfloat16().state_dict())
    ((start, steps),) = run_program(partial(steps_of_adam, weights), compiled(LM, "zero0", dtype="bf16"), LM)
    torch.testing.assert_close(start, weights, rtol=0, atol=0)
    assert steps == {1}


def profile_a_step(program):
    """The names of the ops that run, and the most bytes that one of them allocates."""
    engine = dscc.initialize(program, config=sgd_config())
    with profile(profile_memory=True) as profiler:
        engine.train_batch(share(engine, tokens()))
    return {event.name for event in profiler.events()}, max(event.cpu_memory_usage for event in profiler.events())


def test_a_lone_replica_does_not_reduce_gradients_with_itself():
    ((ops, _),) = run_program(profile_a_step, compiled(LM, "tp1"), LM)
    assert "aten::flatten_dense_tensors" not in ops
    assert "aten::linear" in ops


@pytest.mark.parametrize(("plan", "dtype"), [("pp2", "bf16"), ("zero1", "fp32")])
def test_a_lone_replica_needs_no_bucket_at_zero1(plan, dtype):
    for _, largest in run_program(profile_a_step, compiled(LM, plan, dtype=dtype), LM):
        assert 0 < largest < 2**20


@pytest.mark.parametrize("device", ["none", "cpu"])
def test_a_lone_replica_trains_alike_at_zero1(device):
    config = {"zero_optimization": {"offload_optimizer": {"device": device}}}
    assert_trains_alike(partial(LM, tied=True), "pp2zero1", config=config)


class GroupSizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            group = next(x for x in args if isinstance(x, torch.ScriptObject))
            self.seen.add(torch.distributed.ProcessGroup.unbox(group).size())
        return op(*args, **kwargs or {})


def sizes_of_the_groups_that_talk(program):
    engine = dscc.initialize(program, config=sgd_config(4))
    with GroupSizes() as sizes:
        engine.train_batch(share(engine, tokens(4)))
    return sizes.seen


@pytest.mark.parametrize("plan", ["pp2", "dp2zero1", "tp2zero2", "tp2zero3"])
def test_no_collective_runs_on_a_group_of_one(plan):
    program = assert_trains_alike(LM, plan)
    assert run_program(sizes_of_the_groups_that_talk, program, LM) == [{2}, {2}]


def test_zero_allocates_no_bucket_of_gigabytes():
    for _, largest in run_program(profile_a_step, compiled(LM, "dp2zero2"), LM):
        assert 0 < largest < 2**29


def test_a_pipeline_evaluates_with_a_monitor_on(tmp_path):
    monitor = {"enabled": True, "output_path": str(tmp_path), "job_name": "run"}
    assert_trains_alike(LM, "pp2", config={"csv_monitor": monitor})
    assert len(next(tmp_path.glob("run/*train_loss.csv")).read_text().splitlines()) == 1 + 2


def one_step(program):
    engine = dscc.initialize(program)
    return engine.train_batch([tokens()]).item()


def test_starting_builds_no_cpp_and_prints_nothing(tmp_path, monkeypatch, capfd):
    """The default optimizer is Adam, which DeepSpeed would also build."""
    compiler = tmp_path / "c++"
    compiler.write_text(f"#!/bin/sh\ntouch {tmp_path}/compiled\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    run_program(one_step, compiled(LM, "pp2zero1"), LM)
    assert list(tmp_path.iterdir()) == [compiler]
    assert capfd.readouterr() == ("", "")


def without_a_launcher(program):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    return one_step(program)


def test_one_rank_needs_no_launcher():
    torch.manual_seed(0)
    expected = LM()(**tokens()).item()
    assert run_program(without_a_launcher, compiled(LM, "tp1"), LM) == [pytest.approx(expected, rel=1e-5)]

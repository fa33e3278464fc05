"""What a DeepSpeed config asks of the engine: optimizers, schedules, offload and fp16. And time-outs."""

import math
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist

import dscc
from dscc.runtime.config import precision
from dscc.runtime.system.timeout import timeout
from tests.models import routed
from tests.models.tiny import LM, MLP, WIDTH, Attention
from tests.support.harness import (
    assert_same_runs,
    assert_same_tensors,
    assert_trains_alike,
    compiled,
    noisy,
    run_program,
    sgd_config,
    share,
    token_batches,
    tokens,
    train_compiled,
    train_original,
)
from tests.support.paths import FIXTURES

CONFIGS = FIXTURES / "configs"
CPU = {"device": "cpu"}
with_copies = partial(LM, tied=True, attention=partial(Attention, 4, 1), mlp=MLP)


@pytest.mark.parametrize(
    ("plan", "zero"),
    [
        ("pp2dp2zero1", {"offload_optimizer": CPU}),
        ("tp2dp2zero2", {"offload_optimizer": CPU}),
        ("tp2dp2zero3", {"offload_optimizer": CPU, "offload_param": CPU}),
    ],
)
def test_offload_does_not_change_the_result(plan, zero):
    assert_trains_alike(with_copies, plan, config={"zero_optimization": zero})


def scheduled(kind, options, rates, named):
    """The reference: no decay on vectors, and each step's rate set by hand."""
    matrices, vectors = [p for _, p in named if p.ndim > 1], [p for _, p in named if p.ndim < 2]
    optimizer, rates = kind([{"params": matrices}, {"params": vectors, "weight_decay": 0}], **options), iter(rates)

    def set_rate(*_):
        rate = next(rates)
        for group in optimizer.param_groups:
            group["lr"] = rate

    optimizer.register_step_pre_hook(set_rate)
    return optimizer


WARM_UP = {"warmup_num_steps": 2, "warmup_type": "linear"}
RANGE = {"warmup_min_lr": 0.01, "warmup_max_lr": 0.05}
SCHEDULES = {
    "WarmupLR": (WARM_UP | RANGE, [0.01, 0.01, 0.03, 0.05, 0.05]),
    "WarmupDecayLR": (WARM_UP | RANGE | {"total_num_steps": 6}, [0.01, 0.01, 0.03, 0.05, 0.04]),
    "WarmupCosineLR": (
        WARM_UP | {"total_num_steps": 6, "warmup_min_ratio": 0.2, "cos_min_ratio": 0},
        [0.0, 0.01, 0.03, 0.05 * (1 + math.cos(math.pi / 4)) / 2, 0.025],
    ),
}


@pytest.mark.parametrize(
    ("build", "plan", "kind", "schedule"),
    [
        (LM, "pp2zero1", "Adagrad", "WarmupLR"),
        (LM, "dp2zero3", "AdamW", "WarmupDecayLR"),
        (partial(routed.lm, routed.Indexed), "ep2zero2", "AdamW", "WarmupCosineLR"),
    ],
)
def test_the_configs_schedule_and_optimizer_spare_biases_and_norms_the_decay(build, plan, kind, schedule):
    (params, rates), options = SCHEDULES[schedule], {"lr": 0.05, "weight_decay": 0.5, "eps": 1e-4}
    config = sgd_config(4, optimizer={"type": kind, "params": options}, scheduler={"type": schedule, "params": params})
    model, batches = noisy(build), token_batches(4, lengths=(5,) * len(rates))
    start = {name: x.clone() for name, x in model.state_dict().items()}
    job = partial(train_compiled, batches=batches, config=config, weights=start)
    runs = run_program(job, compiled(build, plan), build)
    reference = partial(scheduled, getattr(torch.optim, kind), options, rates)
    assert_same_runs(runs, train_original(model, batches, optimizer=reference), start)


def train_as_kept(program):
    engine = dscc.initialize(program, config=CONFIGS / "old_keys.json")
    losses = [engine.train_batch(share(engine, tokens())).item() for _ in range(3)]
    names = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    sized = dscc.initialize(
        program, config={"zero_optimization": {"stage": 3} | dict.fromkeys(names, "auto")}
    ).deepspeed
    sizes = sized.zero_reduce_bucket_size(), sized.zero_prefetch_bucket_size(), sized.zero_param_persistence_threshold()
    return engine.deepspeed.zero_optimization_stage(), losses, sizes


def test_an_old_config_trains_under_zero3_and_auto_sizes_follow_the_model():
    for stage, losses, sizes in run_program(train_as_kept, compiled(LM, "dp2"), LM):
        assert stage == 3
        assert losses[0] > losses[1] > losses[2]
        assert sizes == (WIDTH**2, int(0.9 * WIDTH**2), 10 * WIDTH)


def claim_fp16(claim):
    """torch computes in fp16 on any CPU, only slowly, so the answer alone decides whether DeepSpeed will."""
    from deepspeed.accelerator import get_accelerator

    precision.has_fp16 = lambda: True
    get_accelerator().is_fp16_supported = lambda: claim


def in_long_strides(named):
    """So that updates stand out from the rounding of fp16 weights."""
    return torch.optim.SGD([p for _, p in named], lr=20)


def train_in_fp16(weights, zero, program):
    claim_fp16(True)
    fp16 = {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}
    config = sgd_config(fp16=fp16, zero_optimization=zero)
    engine = dscc.initialize(program, config=config, weights=weights, optimizer=in_long_strides)
    engine.keep_gradients()
    before = engine.full_state_dict()
    while True:
        loss = engine.train_batch(share(engine, tokens()))
        if engine.grad_norm != math.inf:
            break
        torch.testing.assert_close(engine.full_state_dict(), before, rtol=0, atol=0)
    after = engine.full_state_dict()
    updates = {name: after[name].float() - before[name].float() for name in after}
    return engine.deepspeed.skipped_steps, loss.item(), engine.grad_norm, engine.full_gradients(), updates


@pytest.mark.parametrize(
    ("plan", "zero"), [("pp2zero0", {}), ("dp2zero2", {"offload_optimizer": CPU}), ("tp2dp2zero3", {})]
)
def test_fp16_skips_the_steps_that_overflow_and_reports_the_unscaled_norm(plan, zero):
    model = noisy(with_copies)
    start = {name: x.clone() for name, x in model.state_dict().items()}
    runs = run_program(partial(train_in_fp16, start, zero), compiled(with_copies, plan, dtype="fp16"), with_copies)
    want = train_original(model, [tokens()], optimizer=in_long_strides)
    for skipped, loss, norm, *_ in runs:
        assert 0 < skipped < 15
        assert (loss, norm) == pytest.approx((want.steps[0].loss, want.steps[0].norm), rel=3e-3)
    assert_same_tensors(runs[0][3], want.steps[0].gradients, "gradient", 0.02)
    assert_same_tensors(runs[0][4], {name: x - start[name] for name, x in want.state.items()}, "update", 0.02)


def overflow_for_good(program):
    claim_fp16(False)
    config = sgd_config(fp16={"enabled": True, "initial_scale_power": 31, "min_loss_scale": 2**30, "hysteresis": 1})
    with pytest.raises(dscc.DsccError, match="cannot train in fp16 on this cpu"):
        dscc.initialize(program, config=config)
    claim_fp16(True)
    engine = dscc.initialize(program, config=config)
    engine.train_batch(share(engine, tokens()))
    with pytest.raises(dscc.RunError, match="step 2: the gradient's norm is"):
        engine.train_batch(share(engine, tokens()))


def test_fp16_ends_when_the_device_lacks_it_or_the_scale_can_fall_no_further():
    run_program(overflow_for_good, compiled(LM, "zero1", dtype="fp16"), LM)


def wait_for_a_stopped_rank(program):
    """Rank 1 stops once the batches are agreed on, so rank 0 waits in a group that DeepSpeed made."""
    dist.init_process_group("gloo")
    dist.barrier()
    os.environ["DSCC_TIMEOUT"] = "3"
    engine = dscc.initialize(program, config=sgd_config())
    if engine.rank == 1:
        engine.deepspeed.module.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    engine.train_batch(share(engine, tokens()))


def test_a_stopped_rank_ends_the_others_after_the_time_out():
    with pytest.raises(dscc.RunError, match=r"timed out after waiting 3 s for another rank.*DSCC_TIMEOUT"):
        run_program(wait_for_a_stopped_rank, compiled(LM, "dp2zero3"), LM)


@pytest.mark.parametrize("text", ["ten", "0", "-5", "nan", "inf"])
def test_a_time_out_must_be_a_number_of_seconds(text, monkeypatch):
    monkeypatch.setenv("DSCC_TIMEOUT", text)
    with pytest.raises(dscc.DsccError, match="DSCC_TIMEOUT must be a number of seconds"):
        timeout()

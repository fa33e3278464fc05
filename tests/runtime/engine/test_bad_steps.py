"""A step that is not finite leaves no trace: what follows equals, bit for bit, a run that never saw its batch."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import dscc
from tests.models import routed
from tests.models.tiny import LM, MLP, WIDTH
from tests.runtime.engine.test_recipe import claim_fp16
from tests.runtime.test_own_state import Keeps
from tests.support.harness import compiled, run_program, sgd_config, share, tokens

CPU = {"device": "cpu"}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1, "loss_scale_window": 2}}
CAUSES = {"scale": "the loss is nan", "shift": "the loss is inf", "root": "the gradient's norm is nan"}


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().float().mean((0, 1)), 0.1)
        return x - self.mean.to(x.dtype)


class Spoilable(LM):
    """A `scale` of NaN spoils every activation, an infinite `shift` the loss alone, and a `root` of 0 a gradient."""

    def forward(self, input_ids, labels, scale, shift, root):
        x = self.embed(input_ids)
        loss = self.loss(self.head(self.norm(self.body(x * scale[:, None, None].to(x.dtype)))), labels)
        return loss + shift.mean() + (self.norm.weight.square() * root.min()).sqrt().mean()


with_statistics = partial(Spoilable, tied=True, mlp=MLP, statistics=Centred, drop=partial(nn.Dropout, 0.2))
with_own_state = partial(Spoilable, mlp=Keeps)
with_experts = partial(Spoilable, moe=routed.Indexed)


def batch(rows=8, seed=0, spoilt=None):
    """Only the last row is spoilt, so only one dp rank sees it."""
    entries = {"scale": torch.ones(rows), "shift": torch.zeros(rows), "root": torch.ones(rows)}
    if spoilt:
        entries[spoilt][-1] = {"scale": math.nan, "shift": math.inf, "root": 0}[spoilt]
    return tokens(rows, seed=seed) | entries


def at_once(engine, rows):
    return engine.train_batch(share(engine, rows)).item()


def call_by_call(engine, rows):
    losses = []
    for micro_batch in share(engine, rows):
        loss = engine(**micro_batch)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def trained(program, config, folder, spoilers):
    """What a run shows. Each of its steps follows a bad one for each of `spoilers`."""
    engine = dscc.initialize(
        program,
        config=config,
        optimizer=lambda named: torch.optim.AdamW([x for _, x in named], lr=0.01),
        scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
    )
    loops, seen = [at_once, at_once if program.plan.pp > 1 else call_by_call], []
    for number, step in enumerate([*loops, at_once]):
        for spoilt in spoilers:
            with pytest.raises(dscc.NonFiniteError, match=f"step {number + 1}: {CAUSES[spoilt]}, so the weights were"):
                step(engine, batch(seed=9, spoilt=spoilt))
        seen.append((engine.global_step, engine.lr, engine.grad_norm, engine.routing))
        seen.append(engine.eval_batch(share(engine, batch())).item())
        if number == 2:
            engine.load_checkpoint(engine.save_checkpoint(folder))
        seen.append(step(engine, batch(seed=number)))
    counts = engine.deepspeed.global_samples, engine.deepspeed.skipped_steps
    return [*seen, counts, getattr(engine.deepspeed.optimizer, "loss_scale", None)], engine.full_state_dict()


def with_and_without(config, folder, program):
    spoilers = list(CAUSES)
    if "fp16" in config:
        claim_fp16(True)
        spoilers.remove("root")  # A gradient alone is taken for an overflow.
    got, got_state = trained(program, config, folder / "with", spoilers)
    want, want_state = trained(program, config, folder / "without", [])
    assert got == want
    torch.testing.assert_close(got_state, want_state, rtol=0, atol=0)


def assert_leaves_no_trace(folder, build, plan, dtype="fp32", **zero):
    config = sgd_config(zero_optimization=zero, **FP16 if dtype == "fp16" else {})
    run_program(partial(with_and_without, config, folder), compiled(build, plan, batch(2), dtype=dtype), build)


@pytest.mark.parametrize(
    ("build", "plan", "dtype", "zero"),
    [
        (with_statistics, "dp2zero0", "fp32", {}),
        (with_statistics, "tp2pp2", "fp32", {}),
        (with_statistics, "pp2zero1", "bf16", {}),
        (with_statistics, "dp2zero1", "bf16", {"offload_optimizer": CPU}),
        (with_statistics, "dp2zero2", "fp16", {"offload_optimizer": CPU}),
        (with_statistics, "dp2zero3", "fp16", {}),
        (with_own_state, "dp2zero3", "fp32", {"offload_optimizer": CPU, "offload_param": CPU}),
        (with_experts, "ep2zero2", "fp32", {}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_step_that_is_not_finite_leaves_no_trace(tmp_path, build, plan, dtype, zero):
    assert_leaves_no_trace(tmp_path, build, plan, dtype, **zero)

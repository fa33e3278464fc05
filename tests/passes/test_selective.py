"""Selective recomputation: less is kept, no product or collective runs again, and no result changes."""

from collections import Counter
from functools import partial

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.nn import functional as F

from tests.models import routed
from tests.models.tiny import LM, MLP, WIDTH, Attention
from tests.passes.test_rewrites import llama, ops_of_a_step
from tests.passes.test_sequence import saved_bytes
from tests.passes.test_sharding import pretrained_kind
from tests.support.harness import (
    ON_THE_BACKEND,
    TOLERANCE,
    assert_same_runs,
    assert_same_tensors,
    assert_trains_alike,
    compiled,
    noisy,
    run_program,
    sgd_config,
    token_batches,
    tokens,
    train_compiled,
)

SELECTIVE = {"recompute": "selective"}
gpt2 = partial(pretrained_kind, "gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)


@pytest.mark.parametrize(
    ("build", "plan"), [(llama, "tp4sp"), (llama, "dp2zero3"), (gpt2, "tp2pp2"), (routed.mixtral, "tp2ep2")]
)
def test_it_trains_like_the_original(build, plan):
    assert ".selective(" in assert_trains_alike(build, plan, tuning=SELECTIVE).source


def test_a_layer_keeps_only_its_stream_and_its_products():
    usual, selective = (run_program(saved_bytes, compiled(llama, "tp1", tuning=x), llama)[0] for x in ({}, SELECTIVE))
    # For each token of two layers: two norms' results and their scales, the activation, and its product with `up`.
    assert usual - selective == 2 * (2 * 64) * (2 * (32 + 1) + 2 * 24) * 4


@pytest.mark.parametrize("plan", ["tp1", "tp2sp"])
def test_no_product_and_no_collective_runs_again(plan):
    def costly(tuning):
        ops = run_program(ops_of_a_step, compiled(llama, plan, tuning=tuning | ON_THE_BACKEND), llama)[0]
        return Counter({op: count for op, count in ops.items() if "mm" in op[0] or op[0].startswith("c10d")})

    assert costly(SELECTIVE) == costly({}) != Counter()


def plain_gradients(autocast, file, program):
    module = program.module(weights=noisy(llama).state_dict())
    save_model(module, f"{file}{module.rank}")  # It would refuse siblings that share a storage.
    with torch.autocast("cpu", enabled=autocast):
        loss = module(**tokens(2)).loss
    loss.backward()
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, TOLERANCE), (True, 0.05)])
def test_a_plain_loop_has_the_gradients_of_the_program_without_rewrites(autocast, tolerance, tmp_path):
    got, want = (
        run_program(partial(plain_gradients, cast, tmp_path / "shard"), compiled(llama, "tp2sp", tuning=x), llama)[0]
        for cast, x in ((autocast, SELECTIVE), (False, {"disable": "norms,rotary,siblings,overlap"}))
    )
    assert_same_tensors(got, want, "gradient", tolerance)


class Noisy(MLP):
    """Dropout, and a buffer that changes, among the cheap ops."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(WIDTH))
        self.inner = nn.LayerNorm(WIDTH)

    def forward(self, x):
        hidden = self.up(self.inner(x * self.level).tanh())
        self.level.mul_(0.9)
        return self.down(F.dropout(F.gelu(hidden), 0.5, self.training))


def test_the_second_run_has_the_first_ones_masks_and_buffers():
    build = partial(LM, attention=Attention, mlp=Noisy)
    start = noisy(build).state_dict()
    job = partial(train_compiled, batches=token_batches(4), config=sgd_config(4), weights=start)
    kept, recomputed = (run_program(job, compiled(build, "tp2", tuning=x), build) for x in ({}, SELECTIVE))
    assert_same_runs(recomputed, kept[0], start)

"""What a module that runs its own code keeps for itself is updated once for each call, and is in checkpoints."""

import random
from collections import deque
from functools import partial

import pytest
import torch
from torch import nn

import dscc
from tests.models.tiny import LM, MLP, WIDTH
from tests.support.harness import (
    RATE,
    assert_close,
    assert_computes_alike,
    assert_same_tensors,
    compiled,
    noisy,
    run_program,
    sgd_config,
    share,
    tokens,
)


class Warmup:
    steps = 0

    def __call__(self):
        self.steps += 1
        return min(1.0, self.steps / 8)


class Keeps(MLP):
    """Each kind of state changes its result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("public", torch.zeros(WIDTH))
        self.register_buffer("private", torch.zeros(WIDTH), persistent=False)
        self.register_buffer("replaced", torch.zeros(WIDTH), persistent=False)
        self.plain, self.calls, self.recent = torch.zeros(()), 0, deque([0.0], maxlen=2)
        self.warmup, self.generator = Warmup(), random.Random(0)

    def forward(self, x):
        offset = self.public + self.private + self.replaced + self.plain + sum(self.recent) + 0.1 * self.calls
        factor = getattr(self, "factor", 1.0)
        if self.training and x.isfinite().all():
            self.public.data += 0.1
            self.private.add_(0.1 * self.up.weight.detach()[0])
            self.replaced = 0.5 * self.replaced + 0.1
            self.plain -= 0.2
            self.calls += 1
            self.recent.append(self.generator.random())
            self.factor = self.warmup()
        return super().forward(x + offset) * factor


keeping = partial(LM, mlp=Keeps)


@pytest.mark.parametrize("nested", [False, True])
def test_recomputation_sees_the_state_of_the_first_run_and_leaves_none(nested):
    def schedule(sch):
        sch.checkpoint("layers.0.mlp")

    program = assert_computes_alike(keeping, schedule=schedule if nested else None, tuning={"recompute": "full"})
    assert "call_original" in program.source and ".recomputed(" in program.source
    assert "layers.0.mlp keeps state" in program.manifest.training[0].mixing


BATCHES = [tokens(4, seed=seed) for seed in range(4)]


def engine_for(program, build, rows):
    config = sgd_config(4, rows, gradient_clipping=0.0)
    return dscc.initialize(program, config=config, weights=noisy(build).state_dict())


def train_and_save(program, folder):
    engine = engine_for(program, keeping, 4)
    for batch in BATCHES[:2]:
        engine.train_batch(share(engine, batch, 4))
    engine.save_checkpoint(folder)


def resume(program, folder):
    engine = engine_for(program, keeping, 2)
    engine.train_batch(share(engine, BATCHES[3]))  # Loading must take back what this changes.
    engine.load_checkpoint(folder)
    for batch in BATCHES[2:]:
        engine.train_batch(share(engine, batch))
    return engine.full_state_dict(), engine.eval_batch(share(engine, BATCHES[0])).item(), averaged(folder / "means")


class Averages(nn.Module):
    """Its training does not read its statistics, so the mean of the ranks' is the whole batch's."""

    def __init__(self):
        super().__init__()
        self.register_buffer("public", torch.zeros(WIDTH))
        self.register_buffer("private", torch.zeros(WIDTH), persistent=False)

    def forward(self, x):
        if self.training and x.isfinite().all():
            self.public.data.lerp_(x.detach().mean((0, 1)), 0.5)
            self.private.lerp_(x.detach().amax(1).mean(0), 0.5)
        return x if self.training else x * self.private + 5 * self.public


averaging = partial(LM, 1, odd=Averages)


def averaged(folder):
    program = compiled(averaging, "dp2")
    assert not program.manifest.training[0].pools
    engine = engine_for(program, averaging, 2)
    for batch in BATCHES:
        engine.train_batch(share(engine, batch))
    engine.save_checkpoint(folder)
    engine = engine_for(program, averaging, 2)
    engine.load_checkpoint(folder)
    return engine.full_state_dict(), engine.eval_batch(share(engine, BATCHES[0])).item()


def assert_as_in_pytorch(build, state, evaluation):
    model = noisy(build)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for batch in BATCHES:
        optimizer.zero_grad()
        model(**batch).backward()
        optimizer.step()
    assert_same_tensors(state, model.state_dict(), "state", 1e-5)
    assert_close(evaluation, model.eval()(**BATCHES[0]).item(), "evaluation loss", 1e-5)


def test_it_resumes_under_another_plan_and_replicas_stay_one_model(tmp_path):
    run_program(partial(train_and_save, folder=tmp_path), compiled(keeping, "pp2"), keeping)
    *resumed, means = run_program(partial(resume, folder=tmp_path), compiled(keeping, "dp2zero3"), keeping)[0]
    assert_as_in_pytorch(keeping, *resumed)
    assert_as_in_pytorch(averaging, *means)


class CountsOnItsClass(MLP):
    calls = 0

    def forward(self, x):
        CountsOnItsClass.calls += 1
        return super().forward(x) * self.calls if x.isfinite().all() else x


def test_a_counter_outside_the_module_is_refused():
    with pytest.raises(dscc.DsccError, match=r"(?s)changes calls.*test_own_state.py:\d+"):
        compiled(partial(LM, mlp=CountsOnItsClass), "tp1")
    assert CountsOnItsClass.calls == 0

"""Ranks whose kernels round differently, as atomic additions do, still train one model."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dscc
from dscc.runtime.tensors.parts import put
from tests.models import routed
from tests.models.tiny import LM, MLP, WIDTH, Attention
from tests.support.harness import (
    assert_same_tensors,
    compiled,
    noisy,
    run_program,
    sgd_config,
    share,
    token_batches,
    tokens,
)

pytestmark = pytest.mark.cuda

aten = torch.ops.aten


class Rounding(TorchDispatchMode):
    """On each rank but the first, half of what a product or a sum gives is off in its last bit."""

    def __init__(self, rank):
        super().__init__()
        self.generator = torch.Generator().manual_seed(rank) if rank else None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        adds = op.overloadpacket in (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.sum)
        if self.generator and adds and result.dtype is torch.float32:
            up = (torch.rand(result.shape, generator=self.generator) < 0.5).to(result.device)
            result.copy_(result.nextafter(torch.full_like(result, math.inf)).where(up & (result != 0), result))
        return result


class ByTopK(routed.Indexed):
    def __init__(self):
        super().__init__(expert=partial(MLP, 64))  # Beside those, the router is too small to be split.


class ByArgmax(ByTopK):
    def forward(self, x):
        flat = x.flatten(0, 1)
        odds, out = self.router(flat).softmax(-1), torch.zeros_like(flat)
        chosen = odds.argmax(-1)
        for number, expert in enumerate(self.experts):
            out[chosen == number] = expert(flat[chosen == number]) * odds[chosen == number][:, number, None]
        return out.view_as(x)


class ByThreshold(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.mlp = nn.Linear(WIDTH, 2), MLP()

    def forward(self, x):
        first, second = self.router(x).unbind(-1)
        return self.mlp(x * (first > second)[..., None]) * first[..., None]


def with_ties(model):
    """Its weights, with routers that give all experts one large score, so that its last bit decides."""
    state = model.state_dict()
    return state | {
        name: 30 * x[:1].expand_as(x) for name, x in state.items() if ".router." in name or ".gate." in name
    }


def gradients(weights, program):
    """Of one step on ranks that round alike, and of the same on ranks that do not."""
    engine = dscc.initialize(
        program, config=sgd_config(4, optimizer={"type": "SGD", "params": {"lr": 0}}), weights=weights
    )
    engine.keep_gradients()
    found = []
    for rank in (0, engine.rank):
        with Rounding(rank):
            engine.train_batch(share(engine, tokens(4)))
        found.append(engine.full_gradients())
    return found


@pytest.mark.parametrize(
    "build",
    [
        partial(routed.mixtral, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1),
        *(partial(routed.lm, kind, depth=1) for kind in (ByTopK, ByArgmax, ByThreshold, routed.DividesByBusy)),
    ],
    ids=["stacked", "topk", "argmax", "threshold", "own code"],
)
def test_tensor_parallel_ranks_route_alike(build):
    weights = with_ties(noisy(build))
    if "model.layers.0.self_attn.o_proj.weight" in weights:  # The router must see the same bits in both steps.
        weights["model.layers.0.self_attn.o_proj.weight"].zero_()
    want, got = run_program(partial(gradients, weights), compiled(build, "tp2"), build)[0]
    assert_same_tensors(got, want, "gradient")


def test_a_looped_layer_agrees_once():
    assert compiled(partial(routed.lm, ByTopK), "tp2").source.count(".agree(") == 1


def held_after_steps(config, program):
    engine = dscc.initialize(program, config=sgd_config(optimizer={"type": "AdamW", "params": {"lr": 0.01}}) | config)
    with Rounding(engine.rank):
        for batch in token_batches():
            engine.train_batch(share(engine, batch))
    module = engine._module
    return engine._mesh.place, {name: module.value_of(module.layouts[name]).cpu() for name in module.held}


def held_after_plain_steps(program):
    module = program.module()
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
    for batch in token_batches(2):
        optimizer.zero_grad()
        with Rounding(module.rank):
            module(**batch).backward()
        optimizer.step()
    return module._driver.mesh.place, {name: x.detach().cpu() for name, x in module.named_parameters()}


def assert_copies_are_equal(program, ranks):
    copies = 0
    for layout in program.manifest.parameters:
        seen = torch.full(layout.shape, math.nan)
        for place, held in ranks:
            if (selection := layout.held(place)) is not None:
                mine = torch.full(layout.shape, math.nan)
                put(mine, selection, held[layout.name])
                both = ~(seen.isnan() | mine.isnan())
                assert torch.equal(seen[both], mine[both]), layout.name
                seen, copies = mine.where(seen.isnan(), seen), copies + int(both.sum())
    assert copies


class Shared(Attention):
    """One matrix has three query heads, and the key head that both ranks need."""

    def __init__(self):
        super().__init__(heads=3, kv_heads=1)
        del self.q, self.k, self.v
        self.qkv = nn.Linear(WIDTH, 20)

    def project(self, x):
        return self.qkv(x).split([12, 4, 4], -1)


replicated = partial(LM, tied=True, attention=Shared, mlp=MLP)


@pytest.mark.parametrize(
    ("plan", "config"),
    [
        ("tp2", {}),
        ("tp2dp2zero2", {}),
        ("tp2dp2zero3", {}),
        ("tp2zero3", {"zero_optimization": {"offload_param": {"device": "cpu"}}}),
        ("tp2pp2zero1", {}),
    ],
    ids=["tp2", "zero2", "zero3", "offload", "pp2"],
)
def test_replicas_stay_equal_bit_for_bit(plan, config):
    program = compiled(replicated, plan)
    assert any(layout.assignment and layout.assignment.overlaps for layout in program.manifest.parameters)
    assert_copies_are_equal(program, run_program(partial(held_after_steps, config), program, replicated))


def test_replicas_stay_equal_in_a_plain_loop():
    program = compiled(replicated, "tp2")
    assert_copies_are_equal(program, run_program(held_after_plain_steps, program, replicated))


class Normed(MLP):
    def __init__(self):
        super().__init__()
        self.before, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return super().forward(self.norm(self.before(x).mT).mT)


def buffers_after_a_step(program):
    engine = dscc.initialize(program, config=sgd_config())
    with Rounding(engine.rank):
        engine.train_batch(share(engine, tokens(8)))
    return {name: x.cpu() for name, x in engine._module.buffer_values.items()}


def test_running_statistics_stay_equal():
    build = partial(LM, mlp=Normed)
    first, second = run_program(buffers_after_a_step, compiled(build, "tp2"), build)
    assert first["layers.1.mlp.norm.running_mean"].any()
    assert [name for name, x in first.items() if not torch.equal(x, second[name])] == []

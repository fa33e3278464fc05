"""Initial weights with a seed for each tensor."""

import hashlib
import math
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dscc
from dscc.compiler.deferred import streams, tensors, tiles
from dscc.compiler.deferred.replay import compute
from dscc.compiler.loading.source import open_model
from dscc.compiler.loading.weights import weights_of
from dscc.runtime.engine.initial_weights import starting_weights
from dscc.runtime.rank.weights import Lazy, real
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.init import Init
from dscc.runtime.tensors.parts import select
from tests.commands.test_cli import TINY, metrics, variation
from tests.commands.test_cli import dscc as command  # noqa: F401
from tests.compiler.deferred.test_weights import FAMILIES, Odd, built, notes, selections  # noqa: F401
from tests.support.harness import compiled, run_program, sgd_config

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore:the model reads its weights")


def per_tensor(build, seed=0):
    return weights_of(open_model(build).materialize, seed, Init.PER_TENSOR)


class Initialisers(nn.Module):
    def __init__(self):
        super().__init__()
        shape, own = (512, 384), torch.Generator().manual_seed(1)
        self.table, self.head = nn.Embedding(*shape, padding_idx=300), nn.Linear(*shape[::-1], bias=False)
        self.head.weight = self.table.weight
        self.default, self.conv = nn.Linear(*shape), nn.Conv2d(128, 192, 3)
        self.scaled = nn.Parameter(torch.randn(shape) * 0.02 / math.sqrt(8) + 1)
        self.like = nn.Parameter(torch.rand_like(self.scaled).sub_(0.5))
        self.normal = nn.Parameter(torch.normal(3.0, 0.5, shape, generator=own))
        self.truncated = nn.init.trunc_normal_(nn.Parameter(torch.empty(shape)), std=0.5, a=-0.5, b=1)
        self.experts = nn.Parameter(torch.zeros(4, *shape))
        for number, expert in enumerate(self.experts.data):
            nn.init.xavier_normal_(expert.t(), gain=number + 1)
        self.narrow = nn.Linear(*shape, dtype=torch.bfloat16)


def test_each_parameter_has_its_initialisers_distribution_and_numbers_of_its_own():
    weights, plain = per_tensor(Initialisers), Initialisers()
    levels = torch.tensor([0.001, 0.1, 0.3, 0.5, 0.7, 0.9, 0.999])
    for name, want in plain.named_parameters():
        if isinstance(weights[name], Lazy):
            got, want = real(weights[name]), want.detach()
            assert got.dtype == want.dtype
            errors = got.float().quantile(levels) - want.float().quantile(levels)
            assert errors.abs().max() < 0.15 * want.float().std(), name
            rows = got.flatten(0, -2) if got.ndim == 3 else got
            assert len(rows.flatten(1)[:, :16].float().unique(dim=0)) == len(rows), name
    assert weights["head.weight"] is weights["table.weight"] and not real(weights["table.weight"])[300].any()
    assert real(weights["truncated"]).min() >= -0.5 and real(weights["truncated"]).max() <= 1
    assert not torch.equal(real(weights["default.weight"]).bfloat16(), real(weights["narrow.weight"]))
    again, other = per_tensor(Initialisers), per_tensor(Initialisers, seed=1)
    assert torch.equal(real(weights["scaled"]), real(again["scaled"]))
    assert weights["scaled"].fingerprint == again["scaled"].fingerprint != other["scaled"].fingerprint
    assert not torch.equal(real(weights["scaled"]), real(other["scaled"]))


class Draws(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.count += result.numel()
        return result


def test_only_what_is_read_is_drawn(monkeypatch):
    source, drawn, draw = open_model(Initialisers), [], tiles.Tiled._drawn
    monkeypatch.setattr(tiles, "TILE", 2**12)
    monkeypatch.setattr(tiles.Tiled, "_drawn", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    with Draws() as draws:
        weights = weights_of(source.materialize, 0, Init.PER_TENSOR)
    assert not drawn and draws.count < tensors.SMALL
    for name, handle in weights.items():
        if isinstance(handle, Lazy):
            for dim in range(2):
                drawn.clear()
                part = handle.read({dim: ((handle.shape[dim] // 2, handle.shape[dim]),)})
                assert sum(x.numel() for x in drawn) == part.numel(), (name, dim)


def row_by_row():
    model = nn.Embedding(1500, 4)
    for row in model.weight.data:
        row.mul_(2)
    return model


BUILDERS = {name: partial(built, name) for name in FAMILIES} | {"odd": Odd, "row by row": row_by_row}


@pytest.mark.parametrize("name", BUILDERS)
def test_every_part_is_that_of_one_whole(name, monkeypatch):
    monkeypatch.setattr(tensors, "SMALL", 32)
    monkeypatch.setattr(tiles, "TILE", 50)
    handles = {key: x for key, x in per_tensor(BUILDERS[name]).items() if isinstance(x, Lazy)}
    assert any(x.has_own_seed for x in handles.values())
    for key, handle in handles.items():
        whole = compute(handle.now)
        for selection in selections(handle.shape):
            assert torch.equal(handle.read(selection), select(whole, selection)), (key, selection)


def test_a_tiles_stream_has_all_of_its_state_from_its_name():
    twister = np.random.MT19937()
    key = np.frombuffer(hashlib.shake_128(b"name").digest(4 * 624), dtype="<u4")
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}
    drawn = torch.empty(700, dtype=torch.int32).random_(generator=tiles.stream("name"))
    assert drawn.tolist() == (twister.random_raw(700) % 2**31).tolist()


def test_a_constructor_that_cannot_be_deferred_is_refused_with_its_line():
    def build():
        model = nn.Linear(80, 80)
        model.weight.detach().numpy()[0] = 7
        return model

    with pytest.raises(DsccError, match=r"(?s)per-tensor init needs .*numpy\(\)\[0\] = 7.*serial stream"):
        per_tensor(build)


def test_a_long_serial_stream_points_to_the_faster_way(notes, monkeypatch):
    source = open_model(Initialisers)
    weights_of(source.materialize, 0)
    monkeypatch.setattr(streams, "LONG_STREAM", 500_000)
    weights_of(source.materialize, 0, Init.PER_TENSOR)
    assert not notes
    weights_of(source.materialize, 0)
    (note,) = notes
    assert "--init per-tensor" in note


def wide_mixtral():
    return built("MixtralForCausalLM", hidden_size=96, intermediate_size=350, vocab_size=1001, tie_word_embeddings=True)


def starting_states(program):
    engine = dscc.initialize(program, config=sgd_config(), seed=3, init="per-tensor")
    plain = [program.module(seed=3, init="per-tensor")] if program.plan.pp == 1 else []
    return [x.full_state_dict() for x in (engine, *plain)]


@pytest.mark.parametrize("plan", ["tp2dp2zero3", "pp2ep2zero1"])
def test_every_plan_starts_from_the_same_values(plan):
    weights = per_tensor(wide_mixtral, seed=3)
    assert weights["lm_head.weight"].has_own_seed
    for state in run_program(starting_states, compiled(wide_mixtral, plan), wide_mixtral)[0]:
        assert all(torch.equal(value, real(weights[name])) for name, value in state.items())


def test_an_unknown_init_is_refused_and_one_without_effect_is_noted(notes):
    program = compiled(built, "tp1")
    with pytest.raises(DsccError, match=r"(?s)init is 'fast'.*'serial' or 'per-tensor'"):
        dscc.initialize(program, init="fast")
    starting_weights(program, built().state_dict(), 0, Init.PER_TENSOR)
    (note,) = notes
    assert "has no effect" in note


WATCHED = """
def build_model():
    import pathlib

    from dscc.runtime.rank.weights import Lazy

    model = LM(vocab=400, depth=1)
    if isinstance(model.embed.weight, Lazy):
        with pathlib.Path("builds").open("a") as log:
            log.write("per-tensor " if model.embed.weight.has_own_seed else "serial ")
    model.embed.register_buffer("scale", SCALE, persistent=False)
    model.embed.register_forward_hook(lambda module, _, result: result * module.scale)
    return model
"""


@pytest.mark.parametrize(
    ("init", "scale", "needs_stream"),
    [("serial", "ones", False), ("serial", "rand", True), ("per-tensor", "rand", False)],
)
def test_a_resume_runs_the_serial_stream_only_for_a_buffer_that_needs_it(init, scale, needs_stream, command, ranks):
    model = variation(TINY, WATCHED.replace("SCALE", f"torch.{scale}(16)"))
    command("compile", model, "--plan", "tp1", "-o", "program")
    train = "train", "program", "--seq-len", 4, "--resume", "--out"
    command(*train, "whole", "--init", init, "--steps", 2, "--save-every", 1)
    assert set(Path("builds").read_text().split()) == {init}
    Path("builds").unlink()
    shutil.copytree("whole/step-1", "run/step-1")
    other = "serial" if init == "per-tensor" else "per-tensor"
    assert "--init is ignored" in command(*train, "run", "--init", other).out
    assert ("serial" in Path("builds").read_text()) == needs_stream
    assert metrics("run", "loss") == metrics("whole", "loss")[1:]

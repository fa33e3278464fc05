"""Sequence parallelism, on real ranks: between regions each rank has a slice of the tokens, and trains alike."""

import re
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dscc
from dscc.commands.verify.diagnose import first_difference
from tests.models import routed
from tests.models.tiny import LM, MLP, WIDTH, Attention, build_model
from tests.passes.test_sharding import collectives_of_a_step
from tests.support.harness import (
    ON_THE_BACKEND,
    assert_same_runs,
    assert_trains_alike,
    compiled,
    dense,
    noisy,
    run_program,
    sgd_config,
    share,
    token_batches,
    tokens,
    train_compiled,
)


def classes(program):
    return Counter(re.findall(r"^class ([A-Za-z]+)\d*\(", program.source, re.MULTILINE))


class LengthFirst(MLP):
    def forward(self, x):
        return (super().forward(x.transpose(0, 1)) * 2).transpose(0, 1)


class Flattened(MLP):
    """Divides by a norm, which a token of zeros would turn into NaN."""

    def forward(self, x):
        flat = x.transpose(0, 1).flatten(0, 1)
        mixed = super().forward(flat / flat.norm(dim=-1, keepdim=True)) + flat
        return mixed.view(x.size(1), x.size(0), -1).transpose(0, 1)


class MixesTokens(nn.Module):
    """Needs the whole sequence, and gives back a value that all tokens share and one that depends on their place."""

    def __init__(self):
        super().__init__()
        self.places = nn.Embedding(16, WIDTH)

    def forward(self, x):
        return x * x.mean(1, keepdim=True) + x.cumsum(1) + self.places(torch.arange(x.size(1), device=x.device))


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x * self.gain if x.abs().sum() > 0 else x


def test_any_length_and_any_place_of_the_sequence_trains_alike():
    parts = {"first": LengthFirst, "flat": Flattened, "mixes": MixesTokens, "own": Untraceable}
    build = partial(LM, attention=Attention, **parts)
    program = assert_trains_alike(build, "tp3sp", token_batches(4, lengths=(7, 9, 2, 4, 1)))
    assert "self.tp.sum(" not in program.source and "call_original" in program.source
    assert classes(program)["Layer"] == 2  # The last one ends on the labelled places.


class ReadsTheStart(LM):
    """Each layer's MLP reads the embedding, so one gathered value serves both stages."""

    def body(self, x):
        start = self.norm(x)
        for layer in self.layers:
            x = x + layer.mlp(start) * layer.norm(x)
        return x


def test_only_slices_cross_a_cut():
    source = assert_trains_alike(ReadsTheStart, "tp2pp2sp").source
    (shapes,) = re.findall(r"unpack\(\s*received, (\[\[.*?\]\])", source, re.DOTALL)
    # The stream, the first MLP's result, and the start.
    assert eval(shapes, {"labelled": 9}) == [[1, 5, WIDTH]] * 3


@pytest.mark.parametrize(
    ("build", "plan"),
    [(partial(build_model, tied=True), "tp2dp2zero3sp"), (partial(routed.lm, routed.Indexed), "tp2ep2zero2sp")],
)
def test_zero_and_experts(build, plan):
    assert "reduce_scatter" in assert_trains_alike(build, plan).source


class Dropping(MLP):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training)


def test_checkpoint_repeats_the_dropout_of_a_slice():
    build = partial(LM, attention=Attention, mlp=Dropping)
    start = noisy(build).state_dict()
    job = partial(train_compiled, batches=token_batches(4), config=sgd_config(4), weights=start)
    programs = (compiled(build, "tp2sp", schedule=steps) for steps in (None, lambda sch: sch.checkpoint("layers.*")))
    kept, recomputed = (run_program(job, program, build) for program in programs)
    assert_same_runs(recomputed, kept[0], start)


class ShowsItsMasks(nn.Module):
    """The gradient of `places` is zero exactly where dropout struck."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.places = MLP(), MLP(), nn.Parameter(torch.zeros(8, WIDTH))

    def forward(self, x):
        return self.second(F.dropout(self.first(x) + self.places, 0.5, self.training)).sum()


def struck(program):
    engine = dscc.initialize(program, config=sgd_config(1, 1))
    engine.keep_gradients()
    engine.train_batch([{"x": torch.ones(1, 8, WIDTH)}])
    return {name: gradient == 0 for name, gradient in engine.full_gradients().items()}


def test_each_slice_has_its_own_dropout_mask():
    program = compiled(ShowsItsMasks, "tp2sp", {"x": torch.ones(2, 8, WIDTH)})
    assert "reduce_scatter" in program.source
    mask = run_program(struck, program, ShowsItsMasks)[0]["places"]
    assert 0.3 < mask.float().mean() < 0.7 and not torch.equal(*mask.chunk(2))


def saved_bytes(program):
    """Of the distinct storages that a step keeps for backward, besides the parameters."""
    engine, kept = dscc.initialize(program, config=sgd_config(2)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        engine.train_batch(share(engine, dense(tokens(2, 64))))
    weights = {x.untyped_storage().data_ptr() for x in engine.deepspeed.module.parameters()}
    sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in kept}
    return sum(size for pointer, size in sizes.items() if pointer not in weights)


def test_the_saved_activations_shrink():
    """Of a layer, the norm's input and the MLP's are halved. Its two hidden values were halved by tp alone."""
    whole, sliced = (run_program(saved_bytes, compiled(LM, plan), LM) for plan in ("tp2", "tp2sp"))
    halves = (2 * 2 + 1) * (2 * 32 * WIDTH * 4)  # Two for each layer, and the input of the last norm.
    assert all(before - after >= halves for before, after in zip(whole, sliced, strict=True))


def test_a_layer_trades_its_all_reduces_for_one_of_its_small_gradients():
    builds = partial(build_model, depth=1), partial(build_model, depth=2)
    programs = [(compiled(build, "tp2sp", tuning=ON_THE_BACKEND), build) for build in builds]
    one, two = (run_program(collectives_of_a_step, *program)[0] for program in programs)
    forward = {("c10d::_allgather_base_", False): 2, ("c10d::_reduce_scatter_base_", False): 2}
    backward = {("c10d::_allgather_base_", True): 4, ("c10d::_reduce_scatter_base_", True): 2}
    assert two - one == forward | backward | {("c10d::allreduce_", True): 1}


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(1, keepdim=True)


dscc.register_rule(Centred, "... -> ...")  # Wrong, since it mixes the tokens.


class Centres(MLP):
    def forward(self, x):
        return Centred.apply(super().forward(x))


def test_the_diagnosis_finds_an_op_that_goes_wrong_on_a_slice():
    build = partial(LM, depth=1, mlp=Centres)
    found, _ = run_program(partial(first_difference, tokens(2), 0, True, 1e-4), compiled(build, "tp2sp"), build)
    assert "the first value that differs comes from Centred in layers.0.mlp" in found


def test_sp_is_skipped_with_a_note_where_it_has_nothing_to_do():
    assert "sp is skipped: the plan has tp1" in compiled(LM, "sp").manifest.notes
    assert any("no sequence leads" in note for note in compiled(LM, "tp2sp", derive=False).manifest.notes)

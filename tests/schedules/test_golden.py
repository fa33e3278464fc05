"""The graph after each pass, and the emitted source. With `--refresh-goldens`, pytest rewrites them."""

from functools import partial
from itertools import dropwhile

import pytest
import torch
from torch.nn import functional as F

import dscc
from dscc.testing import assert_golden
from examples import llama_schedule
from tests.models import ragged, routed, scored, tiny
from tests.support.harness import tokens
from tests.support.paths import TESTS
from tests.support.versions import unpinned


@pytest.fixture(scope="module")
def llama():
    return dscc.create_schedule(TESTS.parent / "examples" / "llama_schedule.py")


@pytest.fixture
def check(request):
    # These two decide which ops a model's code becomes.
    if others := unpinned("torch", "transformers"):
        pytest.skip(f"the golden graphs are those of the releases in constraints.txt, not of {others}")

    def check(name, schedule, plan, *, first="capture", **options):
        """Compare the graphs from the pass `first` on, and the source, with the folder `name`."""
        program = dscc.compile(schedule, plan=plan, **options)
        passes = dropwhile(lambda step: step != first, program.graphs)
        refresh = request.config.getoption("--refresh-goldens")
        assert_golden(program, TESTS / "golden" / name, passes=passes, refresh=refresh)

    return check


def test_the_hand_written_llama_schedule(check, llama):
    check("llama_schedule", llama, "tp4pp2")


def test_the_derived_schedule_is_the_hand_written_one(llama):
    by_hand = dscc.compile(llama, plan="tp4pp2", derive=False)
    assert dscc.compile(llama_schedule.build_model, plan="tp4pp2").source == by_hand.source


@pytest.mark.parametrize(("name", "derive"), [("lone_column_derived", True), ("lone_column_alone", False)])
def test_a_lone_shard_col(check, name, derive):
    sch = dscc.create_schedule(llama_schedule.build_model)
    sch.shard_col("self_attn.q_proj")
    check(name, sch, "tp4", derive=derive, first="attention")


def test_fused_gpt(check):
    check("fused_gpt", dscc.create_schedule(TESTS / "models" / "fused_gpt.py", args={"depth": 2}), "tp2pp2")


def test_sequence_parallelism(check):
    sch = dscc.create_schedule(TESTS / "models" / "fused_gpt.py", args={"depth": 2, "dropout": 0.1})
    check("sequence", sch, "tp2pp2sp", first="sequence")


def test_selective_recomputation(check, llama):
    check("selective", llama, "tp2sp", recompute="selective", first="selective")


def test_layers_under_torch_compile(check, llama):
    check("torch_compile", llama, "tp2", recompute="selective", torch_compile=True, first="selective")


def test_recomputed_compiled_and_replaced_parts(check):
    sch = dscc.create_schedule(TESTS / "models" / "tiny.py", example=tokens(2), args={"depth": 1})
    sch.replace(sch.find(lambda x: F.gelu(x)), lambda x: x * torch.sigmoid(1.702 * x))
    sch.fuse(sch.find(lambda x: x * torch.sigmoid(1.702 * x)))
    sch.checkpoint("attention")
    check("marked", sch, "tp2", first="sharding")


def test_live_tokens_around_attention_and_a_convolution(check):
    sch = dscc.create_schedule(
        lambda: ragged.LM(ragged.Windowed, ragged.Convolution), example=ragged.rows_of("abC.", "aBCD")
    )
    check("tokens", sch, "tp1", first="targets")


def test_a_divergence_and_a_cross_entropy_in_one_sweep(check):
    build, example = partial(scored.Distilling, scored.forward_kl), ragged.rows_of("abC.", "aBCD")
    check("distillation", dscc.create_schedule(build, example=example), "tp2", first="head")


def test_stacked_experts(check):
    check("mixtral", dscc.create_schedule(lambda: routed.mixtral(num_hidden_layers=1)), "tp2ep2", first="experts")


def test_looped_and_new_experts(check):
    sch = dscc.create_schedule(lambda: tiny.LM(1, looped=routed.SkipsIdle, mlp=tiny.MLP), example=tokens(2))
    sch.replace_moe("mlp", experts=4, top_k=2)
    check("experts", sch, "ep2", first="experts")

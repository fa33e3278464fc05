"""The graph after each pass, and the emitted source. With `--refresh-goldens`, pytest rewrites them."""

import re
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

import dscc
from dscc.compiler.ir.printer import graph_text
from dscc.runtime.spec.tuning import Tuning
from dscc.schedules.package import package
from examples import llama_schedule
from tests.models import routed, tiny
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

    def check(name, schedule, plan, *, derive=True, first="capture"):
        """Compare the graphs from the pass `first` on, and the source, with the folder `name`."""
        graphs = {}

        def observe(step, graph):
            text = graph_text(graph)
            if step == first or text not in graphs.values():  # A pass that changes nothing has no file.
                graphs[f"{len(graphs):02}-{step}.txt"] = text

        source = package(schedule, dscc.Plan.parse(plan), derive=derive, observe=observe).sources["model.py"]
        start = next(index for index, file in enumerate(graphs) if file.endswith(f"-{first}.txt"))
        # The lines of transformers' files move with each of its releases.
        texts = dict(list(graphs.items())[start:]) | {"source.txt": re.sub(r"\.py:\d+", ".py", source)}
        folder = TESTS / "golden" / name
        if request.config.getoption("--refresh-goldens"):
            rewrite(folder, texts)
        assert sorted(file.name for file in folder.iterdir()) == sorted(texts)
        for file, text in texts.items():
            assert text == (folder / file).read_text(encoding="utf-8"), f"{name}/{file} differs"

    return check


def rewrite(folder, texts):
    folder.mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():
        file.unlink()
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")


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
    check("selective", replace(llama, tuning=Tuning.of("selective")), "tp2sp", first="selective")


def test_layers_under_torch_compile(check, llama):
    check("torch_compile", replace(llama, tuning=Tuning.of("selective", True)), "tp2", first="selective")


def test_recomputed_compiled_and_replaced_parts(check):
    sch = dscc.create_schedule(TESTS / "models" / "tiny.py", example=tokens(2), args={"depth": 1})
    sch.replace(sch.find(lambda x: F.gelu(x)), lambda x: x * torch.sigmoid(1.702 * x))
    sch.fuse(sch.find(lambda x: x * torch.sigmoid(1.702 * x)))
    sch.checkpoint("attention")
    check("marked", sch, "tp2", first="sharding")


def test_stacked_experts(check):
    check("mixtral", dscc.create_schedule(lambda: routed.mixtral(num_hidden_layers=1)), "tp2ep2", first="experts")


def test_looped_and_new_experts(check):
    sch = dscc.create_schedule(lambda: tiny.LM(1, looped=routed.SkipsIdle, mlp=tiny.MLP), example=tokens(2))
    sch.replace_moe("mlp", experts=4, top_k=2)
    check("experts", sch, "ep2", first="experts")

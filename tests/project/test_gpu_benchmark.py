"""What the GPU benchmark counts and concludes. Nothing here is timed."""

import math
from dataclasses import replace
from importlib import import_module

import pytest
import torch

import dscc
from tests.support.paths import ROOT


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module


@pytest.mark.parametrize(("name", "billions"), [("lora-8b", 8.03), ("llama-1b", 1.24), ("moe-1b", 1.0)])
def test_a_workload_has_its_size_and_the_flops_that_the_compiler_counts(module, name, billions):
    workload = module("gpu_workloads").WORKLOADS[name]
    with torch.device("meta"):
        assert workload.build().num_parameters() / 1e9 == pytest.approx(billions, abs=0.005)
    tiny = replace(workload.tiny(), config={**workload.tiny().config, "num_hidden_layers": 6})
    batch = dict.fromkeys(("input_ids", "labels"), torch.zeros(tiny.micro_batches * tiny.rows, tiny.length).long())
    counted = dscc.compile(lambda: tiny.build(), plan="dp1", lora=tiny.lora).flops(batch)
    # The compiler counts the masked scores too, and knows that under LoRA the first layer's input needs no gradient.
    assert tiny.flops + tiny.attention_flops == pytest.approx(counted, rel=0.02 if tiny.lora else 1e-9)


def comparison_of(module, name, **sides):
    """Each side is given as its step's milliseconds, its gigabytes and, if it strays, its losses."""
    comparison = module("gpu_results").Comparison(name, module("gpu_workloads").WORKLOADS[name])
    for side, (milliseconds, gigabytes, *losses) in sides.items():
        run = module("results").Run([milliseconds], losses or [12.0, 11.0], 1000 * gigabytes, 800e12, None)
        comparison.add(side, module("gpu_measure").Measurement(run, "a GPU", None))
    return comparison


def test_targets_are_held_against_the_fastest_peer(module):
    comparison = comparison_of(module, "llama-1b", dscc=(500, 30), slow=(900, 60), quick=(650, 40))
    assert [(x.reached, x.met) for x in comparison.verdicts()] == [
        (pytest.approx(1.3), True),
        (pytest.approx(32_768 * 8.22e9 / 0.5 / 800e12, rel=1e-3), True),
        (0.75, False),
    ]
    assert "| dscc | 0.6 times the memory of the best peer | 0.750 | missed |" in comparison.markdown()
    assert comparison.passed


@pytest.mark.parametrize(("milliseconds", "met"), [(2600, True), (2650, False)])
def test_the_published_figure_needs_no_peer(module, milliseconds, met):
    assert [x.met for x in comparison_of(module, "lora-8b", dscc=(milliseconds, 30)).verdicts()] == [met]


def test_no_target_is_met_because_a_peer_failed(module):
    comparison = comparison_of(module, "moe-1b", dscc=(500, 30), slow=(900, 60))
    comparison.failures["quick"] = "out of memory"
    assert [x.met for x in comparison.verdicts()] == [None]
    assert not comparison.passed


@pytest.mark.parametrize(
    ("losses", "alike"),
    [((12.001, 11.05), True), ((12.01, 11.0), False), ((12.0, 12.0), False), ((12.0, math.nan), False)],
)
def test_sides_must_reach_the_same_losses(module, losses, alike):
    assert comparison_of(module, "moe-1b", dscc=(500, 30, *losses), peer=(900, 60)).passed is alike


def test_kernels_that_overlap_count_once_as_busy_time(module):
    assert module("gpu_measure").covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


def test_no_round_starts_that_would_end_too_late(module, monkeypatch):
    gpu, order = module("gpu"), []
    monkeypatch.setattr(gpu, "run_side", lambda comparison, side, *_: order.append(side))
    monkeypatch.setattr(gpu, "time", type("Clock", (), {"monotonic": lambda: 100 * len(order)}))
    options = gpu.parse_options(["--device=cpu", "--tiny", "--seconds=590", "--sides", "dscc", "transformers"])
    list(gpu.compare("moe-1b", options))
    assert order == ["dscc", "transformers", "transformers", "dscc"]

"""What the benchmarks conclude from their measurements. Nothing here is timed."""

import math
from importlib import import_module

import pytest
import torch

from tests.support.paths import ROOT

pytestmark = pytest.mark.quick


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("results")


def result_with(results, loss=2.0):
    def runs(milliseconds, megabytes, loss=2.0):
        return [results.Run([milliseconds], [3.0, loss], megabytes, 1e11, None)]

    sides = {"dscc": runs(100, 50), "dscc-sp": runs(90, 40), "slow": runs(300, 10), "quick": runs(150, 100, loss)}
    return results.Result("work", sides, {"broken": "TypeError: no"}, 1000, 7e9, False, "2 ranks")


def test_stored_results_are_held_against_the_fastest_peer_and_the_limit(results, tmp_path):
    results.write(tmp_path / "results.json", [result_with(results)])
    text = results.markdown(*results.read(tmp_path / "results.json"))
    assert "quick, dscc is 1.50 times as fast (1.50-1.50 by round), with 0.50 times the peak memory" in text
    assert "| dscc | 100.0 (100.0-100.0) | 10000 | 70% |" in text
    assert "broken cannot run: `TypeError: no`" in text


@pytest.mark.parametrize(("loss", "alike"), [(2.0001, True), (2.01, False), (math.nan, False)])
def test_sides_must_reach_the_same_losses(results, loss, alike):
    assert result_with(results, loss).trains_alike is alike


def test_activations_are_what_forward_made_and_still_holds():
    from benchmarks.activations import held_for_backward

    weight, x = torch.nn.Parameter(torch.ones(0)), torch.ones(100, 10)

    def step():
        weight.data = torch.ones(30, 10)  # As ZeRO-3 gathers it.
        (x @ weight.T).tanh().sum().backward()

    # The result of tanh, the loss, and the gradient that backward starts from.
    assert held_for_backward(step) == 4 * (100 * 30 + 2)


def test_the_peak_of_activations_is_that_of_the_largest_micro_batch():
    from benchmarks.activations import forward_peak

    weight, small, large = torch.nn.Parameter(torch.ones(10, 30)), torch.ones(10, 10), torch.ones(100, 10)

    def step():
        for x in (small, large, small):
            (x @ weight).tanh().sum().backward()
        torch.ones(10_000)  # As an optimizer's state.

    # The argument of tanh, and its result.
    assert forward_peak(step) == 4 * 2 * 100 * 30

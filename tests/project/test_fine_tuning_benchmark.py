"""What the fine-tuning benchmark draws, counts and concludes, and that it runs. Nothing here is timed."""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from tests.support.devices import why_unavailable
from tests.support.paths import ROOT


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module


def on_a_cpu(module, name):
    workloads = module("fine_tuning_workloads")
    return workloads.FineTuning(workloads.TASKS[name], workloads.ON_A_CPU, 2)


def test_chat_has_the_padding_and_the_labels_of_real_data_and_a_small_head(module):
    chat = on_a_cpu(module, "chat")
    assert (chat.tokens / chat.places, chat.labels / chat.places) == pytest.approx((0.45, 0.19), abs=0.01)
    assert chat.model.head_flops <= (chat.model.head_flops + chat.model.layer_flops) / 4


@pytest.mark.parametrize(("name", "share"), [("pairs", 0.7), ("groups", 0.8)])
def test_the_limit_counts_a_shared_prompt_once(module, name, share):
    workload = on_a_cpu(module, name)
    assert 1 - workload.labels / workload.tokens == pytest.approx(share, abs=0.01)
    rows = [row.ids.tolist() for row in workload.steps()[0]]
    beginnings = {tuple(ids[:end]) for ids in rows for end in range(1, len(ids))}
    assert workload.distinct_tokens == pytest.approx(len(beginnings), abs=2)  # Random tokens may be equal.


def test_each_figure_is_beside_its_target(module):
    results, findings, chat = module("results"), module("fine_tuning_results"), on_a_cpu(module, "chat")
    sides = {"dscc": (100, 30), "padded": (320, 100), "grouped": (140, 20), "flattened": (200, 20)}
    runs = {side: [results.Run([time], [2.0], 1, 1e11, held)] for side, (time, held) in sides.items()}
    finding = findings.Finding(chat, results.Result("chat", runs, {}, 1000, 7e9, False, "2 ranks"))
    header, _, row = findings.summary([finding]).splitlines()
    assert (
        row == "| chat | 3.20x (meets 3.00x) | 1.40x (misses 1.50x) | grouped | 70% (meets 60%) | 0.30 (meets 0.50) |"
    )
    assert header in (ROOT / "docs/performance.md").read_text()


def run(*command):
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(420)
def test_all_sides_train_alike_on_a_cpu():
    output = run("benchmarks/fine_tuning.py", "--workloads=groups", "--device=cpu", "--tiny", "--rounds=1")
    assert output.splitlines()[-1].startswith("| groups |")
    assert "not measured" not in output


@pytest.mark.slow
@pytest.mark.timeout(420)
def test_gpu_check_rehearses_it(tmp_path):
    if reason := why_unavailable("standin"):
        pytest.skip(reason)
    sides = ["dscc", "flattened-varlen"]
    run(
        "scripts/gpu-check", "chat-lora", "--rehearse", f"--benchmark-args=--sides {' '.join(sides)}", "--out", tmp_path
    )
    (result,) = json.loads((tmp_path / "report.json").read_text())["chat-lora"]["data"]
    assert list(result["runs"]) == sides

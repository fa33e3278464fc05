"""Token files, mixtures and streams, from the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dscc.runtime.data.encoding import documents
from dscc.runtime.data.store import stream
from tests.commands.test_cli import TINY, dscc, metrics, variation  # noqa: F401
from tests.runtime.data.test_data import X, lines
from tests.runtime.data.test_token_files import DOCUMENTS, TOKENS, array, bare, megatron

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("ranks")


def test_the_same_tokens_give_the_same_rows_in_every_format(dscc):
    def shown(data, *options):
        out = dscc("data", TINY, "--data", data, "--json", *options).out
        return [json.loads(line)["input_ids"] for line in out.splitlines()]

    rows, pair = lines(*({"input_ids": ids} for ids in DOCUMENTS)), megatron("web.v1_text_document", DOCUMENTS)
    for data in ([rows], [array("a.npy", TOKENS)], [bare("a.bin", TOKENS), "--token-dtype", "uint16"], [pair]):
        assert shown(*data, "--seq-len", 5) == [TOKENS[0:6], TOKENS[5:11], TOKENS[10:16]]
    assert shown(pair) == DOCUMENTS
    assert "quote a glob" in dscc("data", TINY, "--data", "a.bin", "a.npy", status=2).err
    summary = dscc("data", TINY, "--data", pair, "--rows", 0).out
    assert "5 rows, 18 tokens" in summary and "min 1, median 3, 90% 7" in summary


def test_a_mixture_that_is_resumed_under_another_plan_has_the_losses_of_an_unbroken_run(dscc, monkeypatch):
    monkeypatch.setattr(stream, "LARGE_BYTES", 1000)
    tokens = np.random.default_rng(0).integers(23, size=(3, 100, 12))
    array("web/0.npy", tokens[0, :50]), array("web/1.npy", tokens[0, 50:]), megatron("code", tokens[1, :6].tolist())
    streamed = lines(*({"input_ids": ids} for ids in tokens[2].tolist()))
    data = "--data", "web/*.npy", "--data", "code", "--data", streamed, "--mix", "5,3,2"
    run = "train", TINY, *data, "--seq-len", 8, "--batch", 8, "--lr", 0.01, "--eval-rows", 10
    out = dscc(*run, "--plan", "tp1", "--steps", 6, "--out", "unbroken").out
    assert "data.jsonl is tokenised as it is needed" in out and "code gives 30.0% of the rows, and has 5" in out
    dscc(*run, "--plan", "dp2", "--steps", 3, "--out", "run")

    again = "train", TINY, "--plan", "pp2", "--steps", 6, "--out", "run", "--resume"
    assert "mixes its sources 5,3,2" in dscc(*again, "--mix", "5,2,3", status=2).err
    array("web/1.npy", tokens[0, :50])
    assert "the data is not what the run" in dscc(*again, status=2).err
    array("web/1.npy", tokens[0, 50:])
    out = dscc(*again, "--mix", "0.5,0.3,0.2").out

    assert metrics("run", "loss") == pytest.approx(metrics("unbroken", "loss"), rel=1e-5)
    last, expected = (metrics(folder, "sources")[-1] for folder in ("run", "unbroken"))
    assert last == {name: pytest.approx(numbers, rel=1e-5) for name, numbers in expected.items()}
    epochs = {name: numbers["epoch"] for name, numbers in last.items()}
    assert epochs == pytest.approx({"web/*.npy": 24 / 144, "code": 14 / 5, "data.jsonl": 10 / 147})
    assert f"  code: loss {last['code']['loss']:.4f}  epoch 2.80" in out


def test_a_sources_loss_is_that_of_the_rows_that_it_gives_next(dscc):
    rng = np.random.default_rng(0)
    documents = array("web.npy", rng.integers(23, size=99))
    rows = rng.integers(23, size=(9, 5)).tolist()
    examples = lines(*({"input_ids": ids, "labels": [X] * 4 + ids[4:]} for ids in rows))
    Path("run.toml").write_text(f'data = ["{documents}", "{examples}"]\nmix = [2, 1]')
    dscc("train", TINY, "--config", "run.toml", "--plan", "tp1", "--seq-len", 8, "--steps", 2, "--out", "run")
    web, chat = (numbers["loss"] for numbers in metrics("run", "sources")[0].values())
    # Rows of 8 and of 4 tokens take turns, and have 8 labels and 1.
    assert metrics("run", "loss")[1] == pytest.approx((8 * web + chat) / 9, rel=1e-5) != web


@pytest.mark.parametrize("data", [[], ["--data", "a"], ["--data", "a", "--data", "b", "--data", "c"]])
def test_a_mixture_needs_a_weight_for_each_source(dscc, data):
    refusal = dscc("train", TINY, "--plan", "tp1", *data, "--mix", "7,3", status=2).err
    assert "a folder or a glob is one source" in refusal


ENDLESS = """
def dataset():
    while True:
        ids = torch.randint(23, (int(torch.randint(3, 9, ())),))
        yield {"input_ids": ids, "labels": ids, "source": " " * 100}
"""


@pytest.mark.parametrize("pack", ["--no-pack", "--pack"])
def test_an_endless_data_set_trains_and_resumes_at_its_place(dscc, monkeypatch, pack):
    monkeypatch.setattr(stream, "_LARGE_ROWS", 100)
    run = "train", variation(TINY, ENDLESS), "--seq-len", 8, "--lr", 0.01, "--plan", "tp1", pack
    dscc(*run, "--steps", 4, "--out", "unbroken")
    dscc(*run, "--steps", 2, "--out", "run")
    assert "--epochs needs all rows" in dscc(*run, "--epochs", 1, "--out", "run", "--resume", status=2).err
    assert "--no-stream is ignored" in dscc(*run, "--steps", 4, "--out", "run", "--resume", "--no-stream").out
    assert metrics("run", "loss") == pytest.approx(metrics("unbroken", "loss"), rel=1e-6)
    assert metrics("run", "epoch") == [None] * 4


def test_a_held_out_token_that_the_sample_missed_is_refused_before_launch(dscc, monkeypatch):
    monkeypatch.setattr(documents, "_sample", lambda tokens, most: [])
    data = "--data", array("a.npy", TOKENS), "--eval-data", array("b.npy", [*TOKENS, 60000, *TOKENS])
    refused = dscc("train", TINY, "--plan", "tp1", *data, "--seq-len", 4, "--steps", 2, status=2)
    assert "b.npy has token 60000 at place 18" in refused.err and "training" not in refused.out


def test_a_packed_mixture_keeps_its_budget_its_decay_and_its_skips_through_a_resume(dscc):
    rng = np.random.default_rng(0)
    for name in "abc":
        megatron(name, [rng.integers(23, size=rng.integers(2, 20)).tolist() for _ in range(9)])
    data = "--data", "a", "--data", "b", "--data", "c", "--mix", "45,35,20", "--pack", "--seq-len", 8, "--batch", 4
    recipe = "--tokens", 170, "--lr", 0.01, "--decay-start", 2, "--min-lr", 0.001, "--skip-rows", "2:5,16:19"
    dscc("train", TINY, *data, *recipe, "--plan", "tp1", "--save-every", 3, "--out", "unbroken")
    shutil.copytree("unbroken/step-3", "run/step-3")
    dscc("train", TINY, "--plan", "dp2", "--out", "run", "--resume")
    tokens = metrics("run", "tokens")
    assert tokens[-2] < 170 <= tokens[-1]
    for key in ("step", "rows", "tokens", "lr"):
        assert metrics("run", key) == metrics("unbroken", key)[3:]
    assert metrics("run", "loss") == pytest.approx(metrics("unbroken", "loss")[3:], rel=1e-4)

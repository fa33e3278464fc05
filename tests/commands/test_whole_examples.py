"""Without `--seq-len`, `dscc train` takes each example whole, and each step is as long as its own need."""

import json
from pathlib import Path

import pytest

from tests.commands.test_cli import TINY, dscc, metrics  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("ranks")
OPTIONS = "--data", "rows.jsonl", "--batch", 2, "--lr", 0.02


def write_examples():
    ids = [[(place * step) % 23 for place in range(size)] for step, size in enumerate((9, 20, 31, 150, 40, 300), 1)]
    rows = ({"input_ids": row, "labels": [-100] * (len(row) - 4) + row[-4:]} for row in ids)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_steps_of_their_own_lengths_train_and_resume_like_steps_with_a_given_length(dscc):
    write_examples()
    dscc("train", TINY, "--plan", "tp1", *OPTIONS, "--steps", 3, "--seq-len", 299, "--out", "given")
    assert "up to 299 tokens" in dscc("train", TINY, "--plan", "pp2", *OPTIONS, "--steps", 2, "--out", "run").out
    dscc("train", TINY, "--plan", "dp2", "--steps", 3, "--out", "run", "--resume")
    assert metrics("run", "loss") == pytest.approx(metrics("given", "loss"), rel=1e-4)
    speeds = zip(metrics("run", "tokens_per_second"), metrics("run", "samples_per_second"), strict=True)
    assert sum(2 * tokens / rows for tokens, rows in speeds) == pytest.approx(8 + 19 + 30 + 149 + 39 + 299)
    assert all(0 < share < 1 for share in metrics("run", "skipped"))


def test_a_plan_is_chosen_for_the_longest_example(dscc):
    write_examples()
    out = dscc("train", TINY, "--plan", "auto", "--devices", 1, "--device", "cpu", *OPTIONS, "--steps", 1).out
    assert "299" in next(line for line in out.splitlines() if "--plan auto is" in line)

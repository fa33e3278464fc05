"""What the commands make of rows of unequal length: the padding, the plan and the explanation."""

import json
from pathlib import Path

import pytest

from dscc import api
from dscc.commands.feed import open_data
from dscc.commands.shapes import fitted_for_training
from tests.commands.test_cli import TINY, dscc, metrics, variation  # noqa: F401
from tests.runtime.data.test_data import lines

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("ranks")


def write_examples(*sizes):
    return lines(*({"input_ids": [1] * (size + 1), "loss_mask": [0] * (size - 1) + [1, 1]} for size in sizes))


def with_body(*body, length=8):
    """The tiny model, with other code between its embedding and its head."""
    example = f"def example_batch():\n    return {{k: torch.ones(2, {length}).long() for k in ('input_ids', 'labels')}}"
    return variation(TINY, "\n    ".join(["def body(self, x):", *body]) + f"\nLM.body = body\n{example}")


@pytest.mark.parametrize(
    ("condition", "lengths"),
    [("x.size(1) % 8 == 0", [8, 16, 48]), ("x.size(1) == 200", [200, 200, 200]), ("x.size(1) > 0", [3, 9, 41])],
)
def test_a_step_is_padded_to_a_length_that_the_program_takes(dscc, condition, lengths):
    program = api.compile(with_body(f"assert {condition}", "return x", length=200), plan="tp1")
    batches = open_data(program, write_examples(3, 9, 41), None, 0, usual_length=8).batches
    program, batches = fitted_for_training(program, batches, 1)
    steps = [batches.batch(step, 1) for step in range(3)]
    assert sorted(step["labels"].size(1) for step in steps) == lengths
    assert len(program.manifest.training) == 1 and all(program.find(step, training=True) for step in steps)


def test_the_time_of_a_plan_goes_by_the_mean_and_its_memory_by_the_largest_micro_batch(dscc):
    model = with_body("return x + self.layers[0].mlp(x)")

    def stage(*options):
        command = "explain", model, "--plan", "tp1", "--batch", 4, "--micro-batch", 1, "--json"
        return json.loads(dscc(*command, *options).out)["stages"][0]

    # The last layer's MLP and the head run on the two labelled places of each row, of which one may be the longest.
    uneven, dense = stage("--data", write_examples(10, 10, 20, 400)), stage("--seq-len", 400)
    assert uneven["flops"] == 4 * 2 * 6 * (2 * 16 * 24 + 16 * 23) == dense["flops"] * 2 / 400
    full = lines(*({"input_ids": [1] * size, "labels": [1] * size} for size in (11, 11, 21, 401)), name="full.jsonl")
    labelled = stage("--data", full)
    assert labelled["flops"] == dense["flops"] * 110 / 400
    assert labelled["memory_bytes"] == dense["memory_bytes"]
    out = dscc("plan", model, "--devices", 2, "--data", full, "--pack").out
    assert "(220 on average)" in out and "--micro-batch 1 --seq-len 400 --data full.jsonl --pack" in out


def test_explain_says_which_rewrites_apply_and_which_op_prevents_one(dscc):
    def applies(*arguments):
        found = json.loads(dscc("explain", *arguments, "--plan", "tp1", "--json").out)
        return {x["name"]: x["applies"] for x in found["rewrites"]}

    expected = {"labels": "yes", "padding": "yes", "prefixes": "yes", "balance": "no"}
    assert applies(TINY, "--arg", "depth=1", "--disable", "balance") == expected
    model = with_body("return self.layers[0].mlp(x).flip(1)")
    out = dscc("explain", model, "--plan", "tp1", "--html", "page.html").out
    assert any(line.split()[:4] == ["padding", "no", "flip", "at"] for line in out.splitlines()), out
    assert "flip at varied.py:" in Path("page.html").read_text()


def test_the_masked_places_of_finished_tensors_are_no_tokens(dscc):
    model = variation(
        TINY,
        "class Masked(LM):\n"
        "    def forward(self, input_ids, attention_mask, labels):\n"
        "        return super().forward(input_ids * attention_mask, labels)\n"
        "def build_model():\n    return Masked(1)\n"
        "def dataset():\n"
        "    ids = torch.arange(8)\n"
        "    return [dict(input_ids=ids, labels=ids + 1, attention_mask=(ids < n).long()) for n in (3, 6)]",
    )
    dscc("train", model, "--plan", "dp2", "--batch", 2, "--steps", 1, "--out", "run", "--no-save")
    (speed,), (seconds,), (rate,) = (
        metrics("run", x) for x in ("tokens_per_second", "step_seconds", "tflops_per_device")
    )
    assert speed * seconds == pytest.approx(9)
    assert rate * seconds * 1e12 == pytest.approx(8 * 6 * (2 * 16 * 24 + 16 * 23))

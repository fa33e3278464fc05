"""The examples with a frozen model beside the one that trains, at a tiny size, against plain PyTorch."""

import json
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from dscc.models.opening import open_source
from tests.commands.test_cli import dscc, metrics  # noqa: F401
from tests.project.test_examples import EXAMPLES, run_main
from tests.runtime.checkpoint.test_export import from_pretrained
from tests.runtime.data.test_chat import save_tokenizer
from tests.support.harness import assert_same_tensors, run_ranks

pytestmark = [pytest.mark.usefixtures("ranks"), pytest.mark.slow]

RATE = 1e-3


def publish(folder, width=16, seed=0):
    tokenizer = save_tokenizer(folder=folder)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(seed)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes, **ends)).save_pretrained(
        folder
    )
    return str(folder)


class Plain:
    """Trains a wrapper on whole batches."""

    def __init__(self, model):
        self.model, self.history = model, []
        self._optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], RATE, weight_decay=0)

    def step(self, batch):
        self._optimizer.zero_grad()
        results = self.model(**batch)
        results["loss"].backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self.history.append(pytest.approx({name: x.item() for name, x in results.items()}, rel=1e-3, abs=1e-5))


def assert_same_update(folder, model, start):
    """Adam makes a full step of a gradient that is all rounding, so the tolerance is wide."""
    before = from_pretrained(start).state_dict()
    got, want = (
        {name: x - before[name] for name, x in side.state_dict().items()} for side in (from_pretrained(folder), model)
    )
    assert_same_tensors(got, want, "update", 2e-2)


def test_dpo(tmp_path):
    example, model = runpy.run_path(str(EXAMPLES / "dpo.py")), publish(tmp_path / "model")
    pairs = [
        {"prompt": f"{n} + {n * n} is", "chosen": f" {n + n * n}", "rejected": " no" * (1 + n % 3)} for n in range(24)
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    options = "--plan", "pp2dp2zero1", "--dtype", "fp32", "--lr", RATE, "--out", tmp_path / "out"
    histories = run_ranks(partial(run_main, "dpo.py", model, tmp_path / "pairs.jsonl", *options), 4)

    plain = Plain(example["Preferences"](model))
    for start in (0, 8, 16):
        plain.step(example["collate"](AutoTokenizer.from_pretrained(model), pairs[start : start + 8]))
    for history in histories:  # In the first step the margins are 0 but for rounding, which decides the accuracy.
        assert history[0]["loss"] == pytest.approx(0.693147) and history[1:] == plain.history[1:]
    assert_same_update(tmp_path / "out", plain.model.policy, model)


def test_distillation(dscc):  # noqa: F811
    student, teacher = publish(Path("student").absolute()), publish(Path("teacher").absolute(), 32, seed=1)
    ids = torch.randint(256, (8, 9), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(9) <= torch.arange(8)[:, None], -100)
    rows = ({"input_ids": x.tolist(), "labels": y.tolist()} for x, y in zip(ids, labels, strict=True))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    models = "--arg", f"student={student}", "--arg", f"teacher={teacher}"
    options = "--data", "rows.jsonl", "--batch", 8, "--steps", 3, "--lr", RATE, "--weight-decay", 0, "--out", "run"
    dscc("train", EXAMPLES / "distillation.py", "--plan", "tp2dp2zero3", *models, *options)
    dscc("export", "run", "--module", "student", "-o", "out")

    plain = Plain(open_source(EXAMPLES / "distillation.py", {"student": student, "teacher": teacher}).materialize(0))
    for _ in range(3):
        plain.step({"input_ids": ids, "labels": labels})
    names = "loss", "kl", "perplexity"
    steps = zip(*(metrics("run", name) for name in names), strict=True)
    assert [dict(zip(names, step, strict=True)) for step in steps] == plain.history
    assert_same_update("out", plain.model.student, student)
    assert len(AutoTokenizer.from_pretrained("out")) == plain.model.student.config.vocab_size


def test_grpo(tmp_path):
    example, model = runpy.run_path(str(EXAMPLES / "grpo.py")), publish(tmp_path / "model")
    prompts = ["Once", "In the beginning", "A", "It was a"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    sizes = "--groups", 2, "--group", 4, "--new-tokens", 24
    options = "--plan", "tp2dp2zero2", "--dtype", "fp32", "--lr", RATE, "--out", tmp_path / "out"
    histories = run_ranks(partial(run_main, "grpo.py", model, tmp_path / "prompts.txt", *sizes, *options), 4)

    plain = Plain(example["Grpo"](model))
    for start in (0, 2):
        torch.manual_seed(start)
        batch = example["sample"](plain.model.policy, AutoTokenizer.from_pretrained(model), prompts[start:][:2], 4, 24)
        assert batch["advantages"].any()
        plain.step(batch)
        plain.step(batch)
    assert histories == [plain.history] * 4
    assert_same_update(tmp_path / "out", plain.model.policy, model)

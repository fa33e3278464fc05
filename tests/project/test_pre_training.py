"""Runs the recipe of docs/pre-training.md, with flags that make it tiny."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import transformers

from tests.commands.test_cli import dscc, metrics  # noqa: F401
from tests.commands.test_run import saved
from tests.project.test_docs import blocks
from tests.runtime.data.test_token_files import megatron
from tests.support.paths import ROOT

# ruff: noqa: F811

PAGE = ROOT / "docs" / "pre-training.md"
TINY = {
    "data": "small --seq-len 16",
    "train": "small --seq-len 16 --plan dp2zero1 --batch 10 --tokens 1600 --warmup 2 --decay-start 6 --save-every 2",
    "export": "",
}


def write_inputs():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained("small")
    Path("tokens").mkdir()
    counting = np.arange(8192, dtype="<u2")
    megatron("tokens/web", (counting % 8).reshape(-1, 64).tolist())
    for number in range(2):
        np.save(f"tokens/code-{number}.npy", 8 + counting % 8)
    (16 + counting % 8).tofile("tokens/math.bin")
    Path("recipe.toml").write_text(blocks(PAGE, "toml")[0])


def test_the_recipe_trains_and_exports(dscc, ranks):
    write_inputs()
    for line in blocks(PAGE, "console")[0].splitlines():
        _, _, command, *arguments = shlex.split(line)
        dscc(command, *arguments, *TINY[command].split())
    run = "runs/smol"
    assert metrics(run, "tokens") == [160 * step for step in range(1, 11)]
    decay = [3e-5 + (3e-3 - 3e-5) * left for left in (0.75, 0.5, 0.25)]
    assert metrics(run, "lr") == pytest.approx([1.5e-3, *[3e-3] * 6, *decay])
    assert metrics(run, "loss")[-1] < metrics(run, "loss")[0] - 0.05
    assert set(saved(run)) == {f"step-{step}" for step in (2, 4, 6, 8, 10)}
    assert json.loads(Path(run, "resolved_config.json").read_text())["bf16"]["enabled"]
    exported = transformers.AutoModelForCausalLM.from_pretrained("build/smol")
    assert exported.config.rope_parameters["rope_theta"] == 500000

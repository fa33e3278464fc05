"""The programs under examples/, at a tiny size, against plain PyTorch."""

import json
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from dscc.models.opening import open_source
from tests.commands.test_cli import dscc, metrics  # noqa: F401
from tests.support.harness import run_ranks
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.usefixtures("ranks")


def run_main(name, *arguments):
    return runpy.run_path(str(EXAMPLES / name))["main"](list(map(str, arguments)))


def plain_losses(model, optimizer, batches, loss):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss(batch))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [value.item() for value in losses]


@pytest.mark.slow
def test_a_transformers_model_trains_with_tp_dp_and_zero2(tmp_path):
    sizes = {"vocab_size": 31, "n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 32}
    model = GPT2LMHeadModel(GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **sizes))
    model.save_pretrained(tmp_path)
    options = "--steps", 3, "--seq-len", 8, "--dtype", "fp32", "--lr", 0.01
    losses = run_ranks(partial(run_main, "transformers_zero2.py", tmp_path, *options), 4)
    streams = [torch.Generator().manual_seed(dp_rank) for dp_rank in (0, 1)]
    batches = [torch.cat([torch.randint(31, (2, 8), generator=stream) for stream in streams]) for _ in range(3)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)
    want = plain_losses(model, optimizer, batches, lambda ids: model(input_ids=ids, labels=ids).loss)
    assert torch.tensor(losses).mean(0).tolist() == pytest.approx(want, rel=1e-4)


@pytest.mark.slow
def test_llama_trains_in_three_dimensions_on_a_masked_loss(dscc):  # noqa: F811
    ids = torch.randint(256, (8, 9), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "loss_mask": (torch.arange(9) > torch.arange(8)[:, None]).long()}
    rows = (json.dumps({key: value[index].tolist() for key, value in batch.items()}) for index in range(8))
    Path("rows.jsonl").write_text("\n".join(rows))
    options = "--plan", "tp2pp2dp2zero1", "--data", "rows.jsonl", "--steps", 3, "--out", "run"
    dscc("train", EXAMPLES / "llama_3d.py", *options)
    source = open_source(EXAMPLES / "llama_3d.py", None)
    model = source.materialize(0)
    optimizer = source.optimizer(list(model.named_parameters()))
    want = plain_losses(model, optimizer, [batch] * 3, lambda batch: source.loss(model(ids), batch))
    assert metrics("run", "loss") == pytest.approx(want, rel=1e-4)


@pytest.mark.slow
def test_an_encoder_decoder_trains_alike_in_a_pipeline_and_in_a_plain_loop():
    piped, plain = (
        run_ranks(partial(run_main, "encoder_decoder.py", "--plan", plan, "--steps", 3), world)[0]
        for plan, world in (("pp4", 4), ("tp2", 2))
    )
    assert len(piped) == 3 and piped == pytest.approx(plain, rel=1e-4)


def test_a_hand_written_gpt_learns_to_count_under_zero3(dscc):  # noqa: F811
    sizes = "--arg", "vocab=16", "--arg", "width=32", "--arg", "layers=2", "--seq-len", 8
    options = "--ds-config", EXAMPLES / "zero3.json", "--data", "arange", "--steps", 20, "--lr", 0.02, "--out", "run"
    dscc("train", EXAMPLES / "zero3_gpt.py", "--plan", "dp2", *sizes, *options)
    assert json.loads(Path("run/resolved_config.json").read_text())["zero_optimization"]["stage"] == 3
    assert metrics("run", "loss")[0] > 2.5 > 0.5 > metrics("run", "loss")[-1]

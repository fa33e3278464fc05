"""A published model as the start of another: without its weights, with other nested fields, with more tokens."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from dscc import create_schedule
from dscc.compiler.deferred.tensors import Lazy
from dscc.compiler.loading.source import open_model
from dscc.compiler.loading.weights import weights_of
from dscc.runtime.rank.weights import real
from dscc.runtime.spec.errors import DsccError
from tests.commands.test_cli import TINY, dscc, metrics  # noqa: F401
from tests.compiler.deferred.test_weights import built
from tests.compiler.loading.test_revisions import NAME, OLD, repo  # noqa: F401
from tests.runtime.checkpoint.test_export import from_pretrained, gpt2

# ruff: noqa: F811

SHORT = "--data", "random", "--seq-len", 8, "--batch", 4, "--lr", 0.01


@pytest.mark.usefixtures("ranks")
def test_a_run_from_scratch_reads_no_weights_resumes_and_exports(dscc, repo):
    snapshot = repo / "snapshots" / OLD
    transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1, "ab": 2}, merges=[("a", "b")]).save_pretrained(snapshot)
    (snapshot / "model.safetensors").write_text("reading this would fail")
    run = "train", snapshot, *SHORT, "--arg", "rope_theta=500.0"
    dscc(*run, "--from-scratch", "--plan", "tp1", "--steps", 3, "--out", "unbroken")
    dscc(*run, "--from-scratch", "--plan", "tp2", "--steps", 2, "--out", "run")
    dscc(*run, "--plan", "tp1", "--steps", 3, "--out", "run", "--resume")
    assert metrics("run", "loss") == pytest.approx(metrics("unbroken", "loss"), rel=1e-4)
    dscc("export", "run", "-o", "out")
    assert from_pretrained("out").config.rope_parameters["rope_theta"] == 500
    assert transformers.AutoTokenizer.from_pretrained("out")("aba").input_ids == [2, 0]
    assert json.loads(Path("run/step-3/index.json").read_text())["model"]["origin"]["from_scratch"]


def test_a_hub_name_from_scratch_has_the_initialisers_weights_and_its_commit(repo):
    (repo / "snapshots" / OLD / "model.safetensors").unlink()
    source = create_schedule(NAME, from_scratch=True).traced.source
    torch.manual_seed(3)
    want = transformers.AutoModelForCausalLM.from_config(source.module.config).state_dict()
    for opened in (source, open_model(NAME, {}, source.origin)):
        torch.testing.assert_close(opened.materialize(3).state_dict(), want)
    assert source.tokenizer == f"{NAME}@{OLD}"


def test_from_scratch_is_refused_where_it_would_mean_nothing():
    for model in (TINY, gpt2):
        with pytest.raises(DsccError, match="only a transformers name or folder can be taken from scratch"):
            open_model(model, from_scratch=True)
    with pytest.raises(DsccError, match="--from-scratch is given, and the run began without it"):
        open_model(NAME, {}, open_model(NAME).origin, from_scratch=True)


@pytest.mark.parametrize(
    ("args", "fields"),
    [
        ({"rope_theta": 99.0}, {"rope_theta": 99.0, "rope_type": "default"}),
        ({"rope_parameters.rope_theta": 99.0}, {"rope_theta": 99.0, "rope_type": "default"}),
        (
            {"rope_type": "linear", "rope_parameters.factor": 4.0},
            {"rope_theta": 1e4, "rope_type": "linear", "factor": 4.0},
        ),
    ],
)
def test_nested_fields_reach_the_rotary_table(args, fields):
    got, want = open_model(NAME, args).materialize(0), built(rope_parameters=fields)
    assert got.config.rope_parameters == fields
    assert torch.equal(got.model.rotary_emb.inv_freq, want.model.rotary_emb.inv_freq)
    assert not torch.equal(got.model.rotary_emb.inv_freq, built().model.rotary_emb.inv_freq)


def test_a_nested_field_that_is_unknown_or_ambiguous_is_refused():
    with pytest.raises(DsccError, match=r"'rope_parameters.theta'\n  the nearest names are rope_parameters.rope_theta"):
        open_model(NAME, {"rope_parameters.theta": 1.0})
    with pytest.raises(DsccError, match="the default rope has no factor"):
        open_model(NAME, {"factor": 4.0})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 4, "vocab_size": 9}
    transformers.Gemma3TextConfig(**sizes, architectures=["Gemma3ForCausalLM"]).save_pretrained("gemma")
    with pytest.raises(DsccError, match=r"several config fields 'rope_theta'\n  name one: .*\.full_attention\.rope_t"):
        open_model("gemma", {"rope_theta": 7.0})
    rope = open_model("gemma", {"full_attention.rope_theta": 7.0}).module.config.rope_parameters
    assert (rope["full_attention"]["rope_theta"], rope["sliding_attention"]["rope_theta"]) == (7.0, 1e4)


@dataclass
class Head:
    classes: int = 2
    bias: bool = True


@dataclass
class Settings:
    width: int = 4
    head: Head = field(default_factory=Head)


def classifier(config: Settings):
    return nn.Linear(config.width, config.head.classes, config.head.bias)


def test_a_dataclass_within_a_dataclass_takes_them_too():
    layer = open_model(classifier, {"width": 3, "head.classes": 5, "bias": False}).module
    assert (layer.weight.shape, layer.bias) == ((5, 3), None)


def phi():
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.PhiForCausalLM(transformers.PhiConfig(vocab_size=20000, **sizes))
    nn.init.normal_(model.lm_head.bias)
    return model


@pytest.mark.parametrize("build", [gpt2, phi], ids=["tied", "with a bias"])
def test_a_pretrained_vocabulary_grows_by_mean_tokens(build):
    stored = build().eval()
    stored.save_pretrained("small")
    before = stored.config.vocab_size
    source = open_model("small", {"vocab_size": before + 5, "pad_token_id": before + 1})
    grown, ids = source.materialize(0).eval(), torch.tensor([[1, 2, 3]])
    old, new = grown(ids).logits.split([before, 5], -1)
    torch.testing.assert_close(old, stored(ids).logits)
    torch.testing.assert_close(new, old.mean(-1, keepdim=True).expand_as(new))
    assert (grown.lm_head.weight is grown.get_input_embeddings().weight) == (build is gpt2)
    on_a_rank = weights_of(source.materialize, 0)
    assert isinstance(on_a_rank["lm_head.weight"], Lazy) or build is gpt2
    torch.testing.assert_close({name: real(on_a_rank[name]) for name in grown.state_dict()}, grown.state_dict())
    with pytest.raises(DsccError, match="has shape"):
        open_model("small", {"vocab_size": before - 1}).materialize(0)


@pytest.mark.usefixtures("ranks")
def test_a_grown_model_trains_in_shards_and_exports(dscc):
    gpt2().save_pretrained("small")
    dscc(
        "train",
        "small",
        "--arg",
        "vocab_size=32",
        *SHORT,
        "--steps",
        1,
        "--plan",
        "tp2",
        "--out",
        "run",
        "--lora",
        "r=2",
    )
    dscc("export", "run", "-o", "out", "--merge")
    table, old = (from_pretrained(folder).lm_head.weight for folder in ("out", "small"))
    torch.testing.assert_close(table, torch.cat([old, old.mean(0).expand(9, -1)]))

"""Inferred batches are ones that the model trains on."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import dscc
from dscc.compiler.capture.example import infer_example
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.token_format import TokenFormat
from dscc.schedules.package import tokens_of
from tests.models import fused_gpt, skip_lm, torch_encoder

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 23, "max_position_embeddings": 32}
STACKS = {
    **{f"{stack}_{field}": 2 for stack in ("encoder", "decoder") for field in ("layers", "attention_heads", "ffn_dim")},
    "d_model": 8,
    "vocab_size": 23,
}
SPEECH = {"num_mel_bins": 4, "max_source_positions": 5, "pad_token_id": 0, "decoder_start_token_id": 1}


def build(name, fields):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**fields))


def shapes(example):
    return {key: tuple(value.shape) for key, value in example.items()}


class Tagger(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embed, self.head = nn.Embedding(23, 8), nn.Linear(8, classes)

    def forward(self, x, y, attention_mask):
        return F.cross_entropy(self.head(self.embed(x) * attention_mask[..., None]).transpose(1, 2), y)


class ShiftsItself(Tagger):
    def forward(self, tokens, labels):
        return F.cross_entropy(self.head(self.embed(tokens[:, :-1])).transpose(1, 2), labels[:, 1:])


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("LlamaForCausalLM", TEXT, {"input_ids": (2, 16), "labels": (2, 16)}),
        ("GPT2LMHeadModel", {"n_embd": 8, "n_head": 2, "n_positions": 6}, {"input_ids": (2, 6), "labels": (2, 6)}),
        ("BertForMaskedLM", TEXT, {"input_ids": (2, 16), "labels": (2, 16)}),
        ("BertForSequenceClassification", TEXT, {"input_ids": (2, 16), "labels": (2,)}),
        ("BertForSequenceClassification", {**TEXT, "num_labels": 1}, {"input_ids": (2, 16), "labels": (2,)}),
        ("BertForTokenClassification", TEXT, {"input_ids": (2, 16), "labels": (2, 16)}),
        ("BertForQuestionAnswering", TEXT, {"input_ids": (2, 16), "start_positions": (2,), "end_positions": (2,)}),
        ("BartForConditionalGeneration", STACKS, {"input_ids": (2, 16), "labels": (2, 16)}),
        ("ViTForImageClassification", {**SIZES, "image_size": 32}, {"pixel_values": (2, 3, 32, 32), "labels": (2,)}),
        ("WhisperForConditionalGeneration", STACKS | SPEECH, {"input_features": (2, 4, 10), "labels": (2, 16)}),
    ],
)
def test_transformers_models_train_on_their_example(name, fields, expected):
    model = build(name, fields)
    example = infer_example(model)
    assert shapes(example) == expected
    assert len({value.untyped_storage().data_ptr() for value in example.values()}) == len(example)
    assert model(**example).loss.isfinite()


@pytest.mark.parametrize(
    ("build_model", "expected"),
    [
        (fused_gpt.build_model, {"input_ids": (2, 8), "labels": (2, 8)}),
        (lambda: fused_gpt.build_model(context=5), {"input_ids": (2, 5), "labels": (2, 5)}),
        (skip_lm.build_model, {"idx": (2, 8), "targets": (2, 8)}),
        (torch_encoder.Classifier, {"input_ids": (2, 8), "attention_mask": (2, 8), "labels": (2,)}),
        (lambda: Tagger(3), {"x": (2, 8), "attention_mask": (2, 8), "y": (2, 8)}),
    ],
)
def test_handwritten_models_run_on_their_example(build_model, expected):
    model = build_model()
    state = torch.get_rng_state()
    example = infer_example(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert shapes(example) == expected
    model(**example)
    torch.rand(1)
    torch.testing.assert_close(infer_example(model), example)


@pytest.mark.parametrize(
    ("build_model", "expected"),
    [
        (fused_gpt.build_model, TokenFormat("input_ids", "labels", (), True, 101, 64)),
        (skip_lm.build_model, TokenFormat("idx", "targets", (), True, 101, None)),
        (lambda: Tagger(23), TokenFormat("x", "y", ("attention_mask",), True, 23, None)),
        (lambda: ShiftsItself(23), TokenFormat("tokens", "labels", (), False, 23, None)),
        (lambda: build("LlamaForCausalLM", TEXT), TokenFormat("input_ids", "labels", (), False, 23, 32)),
        (lambda: build("BartForCausalLM", STACKS), TokenFormat("input_ids", "labels", (), True, 23, 1024)),
        (lambda: build("BertForTokenClassification", TEXT), None),
        (lambda: Tagger(3), None),
        (torch_encoder.Classifier, None),
    ],
)
def test_token_format(build_model, expected):
    assert tokens_of(dscc.create_schedule(build_model()).traced) == expected


def test_a_model_that_takes_no_tokens_needs_an_example():
    with pytest.raises(DsccError, match=r"(?s)cannot infer a batch for Linear.*example=.*example_batch\(\)"):
        infer_example(nn.Linear(2, 2))

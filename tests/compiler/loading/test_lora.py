"""LoRA as an option of the compiler."""

import sys
from functools import partial

import peft
import pytest
import torch
import transformers

import dscc
from dscc.compiler.capture.calling import loss_of
from dscc.models import source_of
from dscc.models.opening import open_source
from dscc.runtime.spec.errors import DsccError
from tests.support.harness import VOCAB, assert_close, assert_same_tensors, lone_loss, lone_rank, tokens
from tests.support.paths import MODELS

GPT = MODELS / "fused_gpt.py"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}


def built(name, **fields):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**SIZES | fields))


llama = partial(built, "LlamaForCausalLM", vocab_size=VOCAB)


def adapted(model):
    return {name.removeprefix("base_model.model.") for name, x in model.named_modules() if hasattr(x, "lora_A")}


@pytest.mark.parametrize("kind", ["folder", "file"])
def test_a_saved_program_wraps_its_model_again(kind, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    lora = {"r": 2, "init_lora_weights": False}
    model = tmp_path / "base" if kind == "folder" else GPT
    dscc.compile(model, plan="tp1", lora=lora).save(tmp_path / "program")
    program = dscc.load(tmp_path / "program")
    assert program.manifest.recipe.origin.lora == lora
    assert program.manifest.recipe.tokens == dscc.compile(model, plan="tp1").manifest.recipe.tokens
    assert all(("lora_" in x.name) == x.trainable for x in program.manifest.parameters)
    weightless = program.model.module("")
    assert isinstance(weightless, peft.PeftModel) and weightless.peft_config["default"].r == 2
    assert all(x.is_meta for x in weightless.parameters())

    original, rank = source_of(program).materialize(3), lone_rank(program, program.model.weights(3))
    batch = dict(zip(program.manifest.training[0].inputs, tokens(2).values(), strict=True))
    got, want = lone_loss(rank, batch), loss_of(original, batch, None)
    (got + want).backward()
    assert_close(got.item(), want.item(), "loss")
    sides = (rank.held.items(), original.named_parameters())
    assert_same_tensors(*({name: x.grad for name, x in side if x.requires_grad} for side in sides), "gradient")


def test_a_live_model_stays_as_it_is_and_the_seed_decides_the_adapters():
    model = llama()
    source = open_source(model, None, {"r": 2, "target_modules": {"q_proj"}})
    assert not adapted(model) and all(x.requires_grad for x in model.parameters())
    first, again, other = (source.materialize(seed).model.model.layers[0].self_attn.q_proj for seed in (1, 1, 2))
    assert first.weight.data_ptr() == model.model.layers[0].self_attn.q_proj.weight.data_ptr()
    assert torch.equal(first.lora_A.default.weight, again.lora_A.default.weight)
    assert not torch.equal(first.lora_A.default.weight, other.lora_A.default.weight)


@pytest.mark.parametrize(
    ("build", "head", "task"),
    [
        (llama, "lm_head", "CAUSAL_LM"),
        (partial(built, "BertForSequenceClassification", vocab_size=VOCAB), "classifier", "SEQ_CLS"),
        (partial(built, "ViTForImageClassification"), "classifier", None),
        (GPT, "head", None),
    ],
)
def test_every_linear_layer_but_the_head_gets_an_adapter(build, head, task):
    linear = {name for name, x in open_source(build, None).module.named_modules() if isinstance(x, torch.nn.Linear)}
    model = open_source(build, None, {}).module
    assert head in linear and adapted(model) == linear - {head}
    assert model.peft_config["default"].task_type == task


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"lora_alfa": 2}, "no field 'lora_alfa'\n.*lora_alpha"),
        ({"r": 0}, "cannot add the LoRA adapters.*positive"),
        ({"target_modules": ["nowhere"]}, "cannot add the LoRA adapters.*nowhere"),
        ({"init_lora_weights": "pissa"}, "does not start adapters"),
        ({"r": object()}, "cannot be recorded"),
        (16, "must be a dict"),
    ],
)
def test_bad_fields_are_refused(lora, message):
    with pytest.raises(DsccError, match=message):
        dscc.create_schedule(GPT, lora=lora)


def test_lora_without_peft_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(DsccError, match="pip install peft"):
        dscc.create_schedule(GPT, lora={"r": 2})

"""A model that is changed with other values or with installed code is not taken for the stock one."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

from dscc.runtime.checkpoint.model.stock import differences, skeleton
from dscc.runtime.checkpoint.model.user_code import patches_in
from tests.runtime.checkpoint.test_export_function import llama

pytestmark = pytest.mark.quick


def found_with(scaling):
    model = llama(head_dim=4)
    model.model.layers[0].self_attn.scaling = scaling
    return list(differences(model, skeleton("LlamaForCausalLM", model.config.to_json_string().encode())))


@pytest.mark.parametrize("kind", [torch.tensor, np.float32, np.array, float])
def test_a_number_counts_by_its_value(kind):
    assert found_with(kind(5.0)) == ["model.layers.0.self_attn.scaling is not what the config gives"]
    assert found_with(kind(0.5)) == []


@pytest.mark.parametrize("value", [torch.full((2, 1, 1), 5.0), None, [5.0], torch.tanh])
def test_so_does_anything_else_in_its_place(value):
    assert found_with(value)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (modeling_llama, "rotate_half", modeling_cohere.rotate_half),
        (modeling_llama, "rotate_half", modeling_llama.repeat_kv),
        (modeling_llama, "rotate_half", torch.neg),
        (modeling_llama, "rotate_half", np.fliplr),
        (modeling_llama, "apply_rotary_pos_emb", modeling_cohere.apply_rotary_pos_emb),
        (modeling_llama, "create_causal_mask", torch.ones_like),
        (modeling_llama, "LlamaRMSNorm", modeling_cohere.CohereLayerNorm),
        (modeling_llama.LlamaRMSNorm, "forward", modeling_cohere.CohereLayerNorm.forward),
        (F, "silu", F.relu),
        (F, "gelu", torch.tanh),
        (F, "scaled_dot_product_attention", np.full),
    ],
)
def test_installed_code_in_the_place_of_a_models_own_is_found(monkeypatch, owner, name, value):
    model = llama()
    assert patches_in(model) == ()
    monkeypatch.setattr(owner, name, value)
    assert patches_in(model) == (f"{owner.__name__}.{name} is replaced",)


def test_so_is_it_in_a_registry(monkeypatch):
    model = llama()
    monkeypatch.setitem(modeling_llama.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", np.full)
    assert patches_in(model) == ("ALL_ATTENTION_FUNCTIONS['sdpa'] is not that of transformers",)

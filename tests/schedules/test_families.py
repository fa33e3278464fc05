"""Kinds of model other than a decoder, each on real ranks. `benchmarks/architectures.py` sweeps many more."""

from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.models.loop_moe import LoopMoE
from tests.support.harness import VOCAB, assert_trains_alike, token_batches, tokens

DECODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def from_transformers(name, **settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def share_held(program, fragment):
    """The largest share that a rank holds of any parameter whose name has `fragment`."""
    layouts = [x for x in program.manifest.parameters if fragment in x.name]
    return max(max(x.assignment.counts) / x.assignment.size if x.assignment else 1 for x in layouts)


def with_lora():
    model = from_transformers("LlamaForCausalLM", vocab_size=VOCAB, **DECODER)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))


def test_lora_trains_on_a_split_frozen_base():
    program = assert_trains_alike(with_lora, "tp2pp2")
    assert share_held(program, "base_layer") == 0.5
    assert all(("lora_" in x.name) == x.trainable for x in program.manifest.parameters)


@pytest.mark.parametrize("cut", ["encoder.block.0", "decoder.block.0"])
def test_a_learned_position_bias_crosses_a_cut_in_either_stack(cut):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
    build = partial(
        from_transformers, "T5ForConditionalGeneration", vocab_size=VOCAB, decoder_start_token_id=0, **sizes
    )
    batches = [batch | {"labels": tokens(8, 6 + step)["labels"]} for step, batch in enumerate(token_batches())]
    program = assert_trains_alike(build, "tp2pp2", batches, schedule=lambda sch: sch.cut_pipeline(cut))
    assert program.manifest.recipe.cuts == ((cut, 0),)


def test_stacked_experts_are_split_along_their_hidden_dim():
    settings = {"num_local_experts": 4, "num_key_value_heads": 2, **DECODER}
    program = assert_trains_alike(partial(from_transformers, "MixtralForCausalLM", vocab_size=VOCAB, **settings), "tp2")
    assert share_held(program, "experts") == 0.5


def test_a_loop_over_experts_is_split():
    program = assert_trains_alike(partial(LoopMoE, VOCAB, 16, 2), "tp2pp2")
    assert share_held(program, "experts.0.0.weight") == 0.5


def images(step):
    generator = torch.Generator().manual_seed(step)
    pixels = torch.randn(2, 3, 16 + 4 * step, 16, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(3, (2,), generator=generator)}


def test_a_resnet_is_split_by_channel_with_its_running_statistics():
    settings = {"embedding_size": 8, "hidden_sizes": [8, 12], "depths": [1, 1], "layer_type": "basic", "num_labels": 3}
    build = partial(from_transformers, "ResNetForImageClassification", **settings)
    program = assert_trains_alike(build, "tp2pp2", [images(0), images(1)])  # One micro-batch, as batch norm pools.
    assert share_held(program, "layer.0.convolution") == share_held(program, "layer.1.convolution") == 0.5
    assert any(buffer.assignment for buffer in program.manifest.buffers)


class TimeFirst(nn.Module):
    """`nn.MultiheadAttention` with the batch on axis 1, a depthwise convolution, and layers behind lambdas."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, 16), nn.Linear(16, VOCAB)
        self.attention = nn.ModuleList(nn.MultiheadAttention(16, 4) for _ in range(2))
        self.mix = nn.Sequential(nn.Conv1d(16, 24, 1), nn.Conv1d(24, 24, 3, padding=1, groups=24), nn.Conv1d(24, 16, 1))
        self.steps = [lambda x, layer=layer: layer(x, x, x)[0] for layer in self.attention]

    def forward(self, input_ids, labels):
        x = self.embed(input_ids.T)
        for step in self.steps:
            x = x + step(x)
        x = x + self.mix(x.permute(1, 2, 0)).permute(2, 0, 1)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.T.flatten())


def test_multihead_attention_and_depthwise_convolutions_are_split():
    program = assert_trains_alike(TimeFirst, "tp2")
    assert share_held(program, "in_proj") == share_held(program, "mix.1.weight") == 0.5
    assert "scaled_dot_product_attention" in program.source

"""Attention runs on the fused kernel wherever that computes the same, and stays as it is elsewhere."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

import dscc
from tests.models import fused_gpt
from tests.models.tiny import LM, VOCAB, Attention, distances
from tests.support.harness import (
    assert_computes_alike,
    assert_trains_alike,
    compiled,
    dense,
    lone_loss,
    lone_rank,
    noisy,
    token_batches,
    tokens,
)

CAUSAL, GROUPED, MASKED, PLAIN = {"is_causal"}, {"is_causal", "enable_gqa"}, {"attn_mask"}, set()


class KernelCalls(TorchFunctionMode):
    """Records which options each call of the kernel has."""

    def __init__(self):
        super().__init__()
        self.options = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            given = dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False)) | (kwargs or {})
            used = (name for name in MASKED | GROUPED if given.get(name) is not None and given[name] is not False)
            self.options.append(set(used))
        return function(*args, **kwargs or {})


def kernel_calls(program, build, batch=None):
    batch = dense(batch or tokens())
    module = lone_rank(program.covering(batch), noisy(build).state_dict())
    with KernelCalls() as calls:
        lone_loss(module, batch)
    return calls.options


class AddsItsMask(Attention):
    def masked(self, scores):
        return scores + torch.full(scores.shape[-2:], torch.finfo(scores.dtype).min, device=scores.device).triu(1)


class SelectsWithWhere(Attention):
    def masked(self, scores):
        return torch.where(distances(scores) >= 0, scores, -1e9)


class Unmasked(Attention):
    def masked(self, scores):
        return scores


class Window(Attention):
    """A window that the example is too short to show."""

    size_of_window = 10

    def masked(self, scores):
        return super().masked(scores).masked_fill(distances(scores) >= self.size_of_window, -torch.inf)


class LooksOneAhead(Attention):
    def masked(self, scores):
        return scores.masked_fill(distances(scores) < -1, -torch.inf)


class SeesOnlyThePast(Attention):
    """The first position sees nothing, so its softmax is even."""

    def masked(self, scores):
        return scores.masked_fill(distances(scores) <= 0, -1e9)


class WeakMask(Attention):
    def masked(self, scores):
        return scores.masked_fill(distances(scores) < 0, -2.0)


class SoftCap(Attention):
    def masked(self, scores):
        return super().masked(0.5 * torch.tanh(scores / 0.5))


class LearnedBias(Attention):
    def __init__(self):
        super().__init__()
        self.bias = nn.Embedding(4, 4)

    def masked(self, scores):
        return super().masked(scores + self.bias(distances(scores).clamp(0, 3)).permute(2, 0, 1))


class SoftmaxOverQueries(Attention):
    def attend(self, q, k, v):
        return (q @ k.mT).softmax(-2) @ v


class UsesItsWeightsAgain(Attention):
    def attend(self, q, k, v):
        weights = self.masked(q @ k.mT).softmax(-1)
        return weights @ v + weights.amax(-1, keepdim=True)


class TilesItsKeys(Attention):
    """Heads 0 and 2 share a key, where the kernel would pair 0 with 1."""

    def __init__(self):
        super().__init__(4, 2)

    def repeated(self, x):
        return x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)


class InterleavesItsKeys(Attention):
    def __init__(self):
        super().__init__(4, 2)

    def repeated(self, x):
        return x.repeat_interleave(2, dim=1)


class UsesEinsum(Attention):
    def attend(self, q, k, v):
        weights = self.masked(torch.einsum("bhqd,bhkd->bhqk", q, k)).softmax(-1)
        return torch.einsum("bhqk,bhkd->bhqd", weights, v)


class PassesAMask(Attention):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, distances(q.mT) >= 0, scale=0.3)


@pytest.mark.parametrize(
    ("attention", "options"),
    [
        *((kind, CAUSAL) for kind in (Attention, AddsItsMask, SelectsWithWhere, TilesItsKeys, UsesEinsum, PassesAMask)),
        pytest.param(partial(Attention, 4, 2), GROUPED, id="grouped"),
        (InterleavesItsKeys, GROUPED),
        (Unmasked, PLAIN),
        *((kind, MASKED) for kind in (Window, LooksOneAhead, LearnedBias)),
    ],
)
def test_attention_gets_the_kernels_fastest_options(attention, options):
    build = partial(LM, depth=1, attention=attention)
    assert kernel_calls(assert_computes_alike(build), build, tokens(length=14)) == [options]


@pytest.mark.parametrize("attention", [SeesOnlyThePast, WeakMask, SoftCap, SoftmaxOverQueries, UsesItsWeightsAgain])
def test_what_the_kernel_cannot_compute_is_not_swapped(attention):
    build = partial(LM, depth=1, attention=attention)
    assert kernel_calls(assert_computes_alike(build), build) == []


def test_masks_and_learned_biases_are_split_with_the_heads():
    assert_trains_alike(
        partial(LM, depth=1, a=Window, b=LearnedBias, c=SoftCap, d=SeesOnlyThePast, e=TilesItsKeys), "tp2"
    )


@pytest.mark.parametrize(("paths", "calls"), [(None, 0), (["layers.1"], 1), ([], 2)])
def test_without_derive_only_the_attention_named_is_replaced(paths, calls):
    build = partial(LM, attention=Attention)
    schedule = None if paths is None else lambda sch: sch.replace_attention(*paths)
    assert len(kernel_calls(compiled(build, "tp1", schedule=schedule, derive=False), build)) == calls


def test_a_mask_in_a_buffer_is_causal_until_the_weights_say_otherwise():
    build = partial(fused_gpt.build_model, depth=1)
    program = assert_computes_alike(build)
    assert kernel_calls(program, build) == [CAUSAL]
    with pytest.raises(dscc.DsccError, match=r"layers\.0\.mixer\.visible was causal"):
        dscc.initialize(program, weights=build().state_dict() | {"layers.0.mixer.visible": torch.ones(1, 1, 64, 64)})


def decoder(kind, implementation="sdpa", **fields):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=VOCAB, num_hidden_layers=1, head_dim=4, **sizes | fields)
    return AutoModelForCausalLM.from_config(config, attn_implementation=implementation)


def left_padded(batch):
    mask = (batch["labels"] >= 0).flip(1)
    return batch | {"attention_mask": mask.long(), "labels": batch["labels"].flip(1)}


def unpadded(batch):
    return batch | {"attention_mask": torch.ones_like(batch["labels"])}


def packed(batch):
    rows, length = batch["labels"].shape
    return batch | {"position_ids": torch.arange(length) % (3 + torch.arange(rows)[:, None])}


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_llama_is_causal_and_grouped_unless_a_batch_is_padded(implementation):
    build = partial(decoder, "llama", implementation)
    program = assert_computes_alike(build, [unpadded(tokens()), left_padded(tokens(length=12))])
    assert kernel_calls(program, build, unpadded(tokens())) == [GROUPED]
    assert kernel_calls(program, build, tokens()) == [GROUPED]


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (partial(decoder, "llama"), packed),
        (partial(decoder, "mistral", sliding_window=4), left_padded),
        (partial(decoder, "gemma2", "eager", sliding_window=4, attn_logit_softcapping=0.1), left_padded),
    ],
    ids=["packed documents", "window", "soft cap"],
)
def test_the_mask_of_a_transformers_model_is_kept(build, change):
    assert_computes_alike(build, [change(batch) for batch in token_batches(rows=3, lengths=(3, 12))])


def test_left_padding_on_ranks():
    assert_trains_alike(partial(decoder, "llama"), "tp4", [left_padded(batch) for batch in token_batches()])

"""Tensor parallelism, on real ranks: what is split follows from the dataflow, and never changes the result."""

from collections import Counter
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.profiler import profile

import dscc
from tests.models import fused_gpt, skip_lm, torch_encoder
from tests.models.tiny import LM, MLP, VOCAB, WIDTH, Attention, build_model
from tests.support.harness import (
    ON_THE_BACKEND,
    assert_trains_alike,
    compiled,
    noisy,
    run_program,
    sgd_config,
    share,
    token_batches,
    tokens,
)


def splits(program):
    """The dim and the ranks' shares of each parameter that is split."""
    return {x.name: (x.dim, x.assignment.counts) for x in program.manifest.parameters if x.assignment}


def test_the_derived_schedule_pairs_columns_with_rows():
    found = splits(assert_trains_alike(partial(build_model, depth=1), "tp4"))
    columns = {"attention.q": 4, "attention.k": 4, "attention.v": 4, "mlp.up": 6}
    assert found == {
        **{f"layers.0.{name}.{kind}": (0, (n,) * 4) for name, n in columns.items() for kind in ("weight", "bias")},
        "layers.0.attention.out.weight": (1, (4,) * 4),
        "layers.0.mlp.down.weight": (1, (6,) * 4),
        **dict.fromkeys(["embed.weight", "head.weight", "head.bias"], (0, (6, 6, 6, 5))),
    }


@pytest.mark.parametrize(
    ("heads", "kv_heads", "plan", "queries", "keys"),
    [
        (8, 2, "tp4", (2, 2, 2, 2), (1, 1, 1, 1)),
        (4, 1, "tp2", (2, 2), (1, 1)),
        (9, 3, "tp2", (6, 3), (2, 1)),
        (9, 3, "tp4", (2, 1, 3, 3), (1, 1, 1, 1)),
    ],
)
def test_a_rank_takes_whole_groups_of_heads_or_part_of_one(heads, kv_heads, plan, queries, keys):
    program = assert_trains_alike(partial(LM, depth=1, attention=partial(Attention, heads, kv_heads)), plan)
    layouts = {layout.name: layout for layout in program.manifest.parameters}
    for name, counts in (("q", queries), ("k", keys)):
        assignment = layouts[f"layers.0.attention.{name}.weight"].assignment
        assert (assignment.counts if assignment else (4,) * len(counts)) == tuple(4 * count for count in counts)


class FusedByHead(Attention):
    """Each head's query, key and value lie side by side."""

    def __init__(self):
        super().__init__()
        del self.q, self.k, self.v
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def project(self, x):
        return (part.flatten(2) for part in self.qkv(x).unflatten(-1, (4, 3, 4)).unbind(-2))


class FusedInBlocks(FusedByHead):
    """Two blocks of heads, each with its queries, then values, then keys."""

    def project(self, x):
        q, v, k = (part.flatten(2) for part in self.qkv(x).unflatten(-1, (2, -1)).chunk(3, -1))
        return q, k, v


class NormPerHead(Attention):
    def __init__(self):
        super().__init__(4, 2)
        self.q_norm, self.k_norm = nn.RMSNorm(4), nn.LayerNorm(4)
        self.temperature = nn.Parameter(torch.ones(4, 1, 1))

    def attend(self, q, k, v):
        return super().attend(self.q_norm(q) * self.temperature, self.k_norm(k), v)


class NormOverAllHeads(Attention):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH)

    def project(self, x):
        return self.q_norm(self.q(x)), self.k_norm(self.k(x)), self.v(x)


class HeadsInTheBatchDim(Attention):
    def attend(self, q, k, v):
        scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT)
        return torch.bmm(self.masked(scores).softmax(-1), v.flatten(0, 1)).view(q.shape)


class TalkingHeads(Attention):
    def __init__(self):
        super().__init__()
        self.talk = nn.Parameter(torch.eye(4))

    def masked(self, scores):
        return super().masked(torch.einsum("bhqk,hg->bgqk", scores, self.talk))


class InterleavedGate(MLP):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 48)

    def forward(self, x):
        both = self.up(x)
        return self.down(F.silu(both[..., ::2]) * both[..., 1::2])


class BareMatrices(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.zeros(WIDTH, 24)), nn.Parameter(torch.zeros(24, WIDTH))

    def forward(self, x):
        return torch.einsum("bsh,hw->bsw", (x @ self.up).tanh(), self.down)


class OneMatrixBothWays(MLP):
    def forward(self, x):
        return F.linear(self.up(x).tanh(), self.up.weight.T)


class CalledTwice(MLP):
    def forward(self, x):
        return super().forward(super().forward(x))


class WritesInPlace(MLP):
    def forward(self, x):
        hidden = self.up(x)
        hidden[..., 3:9] *= 2
        return self.down(hidden.relu_()).add_(x)


class SoftmaxOverChannels(MLP):
    def forward(self, x):
        return self.down(self.up(x).softmax(-1))


class MovesChannels(MLP):
    def forward(self, x):
        hidden = self.up(x)
        return self.down(hidden.roll(5, -1) * hidden.flip(-1) + hidden.cumsum(-1))


class SortsChannels(MLP):
    def forward(self, x):
        return self.down(self.up(x).sort(-1).values)


class HiddenValueEscapes(MLP):
    def forward(self, x):
        hidden = self.up(x).tanh()
        return self.down(hidden) * hidden.square().mean(-1, keepdim=True) + hidden[..., 4 : 4 + WIDTH]


class GatedByARouter(MLP):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.down((self.up(x).unflatten(-1, (3, 8)) * self.router(x).softmax(-1)[..., None]).flatten(2))


class ScaledWithoutGradient(MLP):
    def forward(self, x):
        hidden = self.up(x)
        with torch.no_grad():
            scale = hidden.abs().amax(-1, keepdim=True)
        return self.down(hidden / scale)


class Doubling(torch.autograd.Function):
    """Its backward mixes the channels, so it must see all of them."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(-1, keepdim=True)


class CustomBackward(MLP):
    def forward(self, x):
        return self.down(Doubling.apply(self.up(x)))


@pytest.mark.parametrize(
    ("parts", "plan"),
    [
        ((FusedByHead, FusedInBlocks, HeadsInTheBatchDim), "tp4"),
        ((NormPerHead, NormOverAllHeads, TalkingHeads), "tp4"),
        ((partial(Attention, 2), partial(Attention, 1), partial(MLP, 2)), "tp3"),
        ((InterleavedGate, BareMatrices, OneMatrixBothWays, CalledTwice), "tp3"),
        ((WritesInPlace, SoftmaxOverChannels, MovesChannels, SortsChannels), "tp2"),
        ((HiddenValueEscapes, GatedByARouter, ScaledWithoutGradient, CustomBackward), "tp2"),
    ],
    ids=["orders of heads", "across heads", "too few units", "odd weights", "across channels", "side paths"],
)
def test_hand_written_parts(parts, plan):
    assert_trains_alike(partial(LM, depth=1, **{f"part{index}": part for index, part in enumerate(parts)}), plan)


@pytest.mark.parametrize("part", [FusedByHead, FusedInBlocks, InterleavedGate])
def test_a_fused_projection_is_split_without_overlap_or_gather(part):
    program = compiled(partial(LM, depth=1, part=part), "tp4")
    fused = next(x for x in program.manifest.parameters if x.shape == (48, WIDTH))
    assert fused.assignment.counts == (12,) * 4
    assert "gather" not in program.source


def test_an_op_without_a_rule_is_reported():
    notes = compiled(partial(LM, mlp=SortsChannels), "tp2").manifest.notes
    assert any("sort at test_sharding.py" in note and "whole tensors" in note for note in notes)


def pretrained_kind(kind, **fields):
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=2, **sizes | fields)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("gpt2", {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
        ("bloom", {}),
        ("codegen", {"rotary_dim": 4}),
        ("phi3", {"intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 0}),
        ("olmo2", {"intermediate_size": 24}),
    ],
)
def test_transformers_models(kind, fields):
    program = assert_trains_alike(partial(pretrained_kind, kind, **fields), "tp2", token_batches(lengths=(9, 6)))
    whole = [x.name for x in program.manifest.parameters if len(x.shape) == 2 and not x.assignment]
    assert whole == ["transformer.wpe.weight"] * (kind == "gpt2")


def test_one_key_head_in_an_unequal_fused_projection():
    batches = [{"idx": x["input_ids"], "targets": x["labels"]} for x in token_batches(ignore=-1)]
    assert_trains_alike(skip_lm.build_model, "tp2pp2", batches)


def test_torchs_own_encoder():
    batches = [
        {"input_ids": x["input_ids"], "attention_mask": (x["labels"] >= 0).long(), "labels": x["labels"][:, 0] % 5}
        for x in token_batches()
    ]
    assert_trains_alike(partial(torch_encoder.Classifier, depth=2), "tp2pp2", batches)


def test_a_tied_head_follows_its_embedding():
    program = assert_trains_alike(
        partial(LM, tied=True), "tp2", schedule=lambda sch: sch.shard_vocab("embed"), derive=False
    )
    assert splits(program) == {"embed.weight": (0, (12, 11))}


def unusual_steps(sch):
    sch["layers.0"].shard_row("attention.q", "mlp.up")
    sch["layers.0"].shard_col("attention.out", "mlp.down")
    sch["layers.1"].shard_col("attention.k")
    sch["layers.1"].shard_row("mlp.down")
    sch.shard_row("head")


@pytest.mark.parametrize("derive", [True, False])
def test_a_schedule_can_be_slow_but_not_wrong(derive):
    found = splits(assert_trains_alike(build_model, "tp3", schedule=unusual_steps, derive=derive))
    assert [found[f"layers.0.mlp.{name}.weight"][0] for name in ("up", "down")] == [1, 0]
    assert ("layers.1.mlp.up.weight" in found) == derive


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a, self.b = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def adapted():
    model = build_model().requires_grad_(False)
    for layer in model.layers:
        layer.attention.q, layer.mlp.down = LowRank(layer.attention.q), LowRank(layer.mlp.down)
    return model


def test_low_rank_adapters_train_on_a_frozen_base():
    assert_trains_alike(adapted, "tp2pp2")


class WithPadding(LM):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=VOCAB - 2)


def test_the_padding_row_of_a_split_embedding_does_not_learn():
    assert_trains_alike(WithPadding, "tp3")


def state_at_the_start(weights, program):
    return dscc.initialize(program, weights=weights).full_state_dict()


def test_the_state_before_any_step_is_the_original_bit_for_bit():
    build = partial(fused_gpt.build_model, depth=2)
    weights = dict(noisy(build).state_dict())
    first, *others = run_program(partial(state_at_the_start, weights), compiled(build, "tp3pp2"), build)
    torch.testing.assert_close(first, weights, rtol=0, atol=0)
    assert others == [{}] * 5


def collectives_of_a_step(program):
    """How many collectives of each kind run in the forward pass, and how many in the backward pass."""
    engine = dscc.initialize(program, config=sgd_config(2))
    engine.train_batch(share(engine, tokens(2)))
    with profile() as profiler:
        engine.train_batch(share(engine, tokens(2)))

    def in_backward(event):
        return event is not None and (event.name.startswith("autograd::engine") or in_backward(event.cpu_parent))

    return Counter((event.name, in_backward(event)) for event in profiler.events() if event.name.startswith("c10d::"))


@pytest.mark.parametrize(
    ("build", "depth"),
    [(partial(pretrained_kind, "llama", intermediate_size=24), "num_hidden_layers"), (fused_gpt.build_model, "depth")],
    ids=["llama", "fused_gpt"],
)
def test_each_attention_and_each_mlp_costs_one_all_reduce_each_way(build, depth):
    builds = partial(build, **{depth: 1}), partial(build, **{depth: 2})
    programs = [(compiled(build, "tp2", tuning=ON_THE_BACKEND), build) for build in builds]
    one, two = (run_program(collectives_of_a_step, *program)[0] for program in programs)
    assert two - one == {("c10d::allreduce_", False): 2, ("c10d::allreduce_", True): 2}

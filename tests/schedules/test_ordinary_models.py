"""Models that people write every day train, and are split where they have layers to split."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F

import dscc
from tests.models.tiny import LM, MLP, Logits
from tests.support.harness import VOCAB, assert_computes_alike, assert_trains_alike, compiled, token_batches


def whole_matrices(program):
    return [layout.name for layout in program.manifest.parameters if len(layout.shape) > 1 and not layout.assignment]


def swin():
    sizes = {"image_size": 8, "patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}
    return transformers.SwinForImageClassification(transformers.SwinConfig(**sizes, drop_path_rate=0.0, num_labels=5))


@pytest.mark.slow
def test_swin_is_split():
    pixels = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    program = assert_trains_alike(swin, "tp2", [{"pixel_values": pixels, "labels": torch.arange(4)}])
    assert not [name for name in whole_matrices(program) if ".blocks." in name]


def deberta(kind, **settings):
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_position_embeddings": 16}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = getattr(transformers, f"{kind}ForMaskedLM")
    return model(model.config_class(**sizes, **relative, **still, intermediate_size=32, **settings))


class BothDebertas(nn.Module):
    """The first slices by a tensor. The second folds the heads into the rows, and repeats the positions' keys."""

    def __init__(self):
        super().__init__()
        self.first, self.second = deberta("Deberta"), deberta("DebertaV2", position_buckets=4, share_att_key=True)

    def forward(self, input_ids, labels):
        return self.first(input_ids, labels=labels).loss + self.second(input_ids, labels=labels).loss


def test_relative_attention_is_split():
    program = assert_trains_alike(BothDebertas, "tp2")
    assert not [name for name in whole_matrices(program) if ".layer." in name]


class Quantised(MLP):
    def __init__(self, kind):
        super().__init__()
        self.quantise = kind()
        self.quantise.activation_post_process.min_val.fill_(-1)  # From infinity, an update is no number.
        self.quantise.activation_post_process.max_val.fill_(1)

    def forward(self, x):
        return super().forward(self.quantise(x))


class QuantisedByChannel(MLP):
    """Its observer has no size until it has seen the weight."""

    def __init__(self):
        super().__init__()
        self.quantise = quantization.default_per_channel_weight_fake_quant()

    def forward(self, x):
        return self.down(F.linear(x, self.quantise(self.up.weight), self.up.bias))


def quantised_layers():
    kinds = {"plain": quantization.FakeQuantize, "fused": quantization.FusedMovingAvgObsFakeQuantize}
    return LM(**{name: partial(Quantised, kind) for name, kind in kinds.items()})


def test_each_block_keeps_its_own_observers():
    program = assert_trains_alike(quantised_layers, "tp2", token_batches(2))
    assert not [name for name in whole_matrices(program) if name.startswith("layers.")]


def each_token(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="none")


def hardest_tokens(logits, batch):
    return each_token(logits, batch).topk(8).values.mean()


def mean_of_rows(logits, batch):
    return each_token(logits, batch).view(len(logits), -1).sum(1).mean()


def ranking(logits, batch):
    signs = (batch["labels"] > 0).float() * 2 - 1
    ranks = F.margin_ranking_loss(logits[..., 0], logits[..., 1], signs, 0.5, reduction="none")
    return ranks[:, 0].mean() + F.hinge_embedding_loss(logits[..., 2], signs, reduction="sum")


def ctc(logits, batch, reduction="mean"):
    """The targets differ in length, and some are empty."""
    targets, frames = batch["labels"][:, :3], logits.log_softmax(-1).transpose(0, 1)
    lengths = torch.full((len(logits),), logits.size(1), device=logits.device)
    losses = F.ctc_loss(frames, targets.clamp(min=1), lengths, (targets > 12).sum(1), reduction=reduction)
    return losses.mean() if reduction == "none" else losses


@pytest.mark.parametrize(
    "loss", [hardest_tokens, mean_of_rows, ranking, partial(ctc, reduction="sum"), partial(ctc, reduction="none")]
)
def test_a_loss_that_is_not_reduced_has_its_shape(loss):
    assert_computes_alike(Logits, loss=loss)


def test_the_mean_of_ctc_is_that_of_the_whole_step():
    program = assert_trains_alike(Logits, "tp2", loss=ctc)
    assert not program.manifest.notes


def calibrated():
    model = LM(mlp=QuantisedByChannel)
    model(**token_batches(2)[0])
    return model


def test_an_observer_without_a_size_is_refused_until_it_has_run():
    with pytest.raises(dscc.DsccError, match=r"(?s)resizes.*run the model once"):
        compiled(LM(mlp=QuantisedByChannel), "tp1")
    assert_computes_alike(calibrated)

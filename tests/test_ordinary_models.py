"""Models that people write every day train, and are split where they have layers to split."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize
from torch.nn import functional as F

from tests.harness import VOCAB, assert_computes_alike, assert_trains_alike, compiled, token_batches, tokens
from tests.models.tiny import LM, MLP, WIDTH, Logits


def swin(kind="Swin", **settings):
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2}
    model = getattr(transformers, f"{kind}ForImageClassification")
    return model(model.config_class(**sizes, drop_path_rate=0.0, num_labels=5, **settings))


def pictures(rows, side=16):
    generator = torch.Generator().manual_seed(rows + side)
    return {"pixel_values": torch.randn(rows, 3, side, side, generator=generator), "labels": torch.arange(rows) % 5}


def deberta(kind="DebertaV2", **settings):
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_position_embeddings": 16}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = getattr(transformers, f"{kind}ForMaskedLM")
    return model(model.config_class(**sizes, **relative, **still, intermediate_size=32, **settings))


class Quantised(MLP):
    def __init__(self, kind=FakeQuantize):
        super().__init__()
        self.quantise = kind()

    def forward(self, x):
        return super().forward(self.quantise(x))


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

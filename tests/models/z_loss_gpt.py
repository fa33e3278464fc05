"""A GPT whose head is most of its memory, and whose loss has a second term on the logits."""

from torch.nn import functional as F

from tests.models.fused_gpt import FusedGPT


class WithZLoss(FusedGPT):
    def forward(self, input_ids, labels):
        _, logits = super().forward(input_ids)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + logits.logsumexp(-1).square().mean() / 100


def build_model():
    return WithZLoss(vocab=12_000, width=32, depth=2, heads=4)

"""Distillation: a student learns a frozen teacher's distribution over the next token, beside the token itself.

    dscc train examples/distillation.py --plan tp2 --data text.jsonl --out run
    dscc export run --module student -o student

`--arg student=NAME --arg teacher=NAME` chooses the two models, which must have one vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM


class Distillation(nn.Module):
    def __init__(
        self,
        student: str = "HuggingFaceTB/SmolLM2-135M",
        teacher: str = "HuggingFaceTB/SmolLM2-360M",
        temperature: float = 2.0,
        weight: float = 0.5,
    ) -> None:
        super().__init__()
        self.student = AutoModelForCausalLM.from_pretrained(student, dtype=torch.float32)
        self.teacher = AutoModelForCausalLM.from_pretrained(teacher, dtype=torch.float32).requires_grad_(False)
        self.temperature, self.weight = temperature, weight

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        targets = labels[:, 1:]
        counted = targets != -100
        logits = self.student(input_ids=input_ids, use_cache=False).logits[:, :-1].float()
        with torch.no_grad():
            teachers_logits = self.teacher(input_ids=input_ids, use_cache=False).logits[:, :-1].float()

        learnt, taught = ((x / self.temperature).log_softmax(-1) for x in (logits, teachers_logits))
        divergences = F.kl_div(learnt, taught, reduction="none", log_target=True).sum(-1)
        kl = (divergences * counted).sum() / counted.sum()
        cross_entropy = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss = self.weight * self.temperature**2 * kl + (1 - self.weight) * cross_entropy
        return {"loss": loss, "kl": kl, "perplexity": cross_entropy.exp()}

"""Losses that reduce logits over the vocabulary, as users spell them, and a model with two heads."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.models import ragged
from tests.models.tiny import VOCAB, WIDTH

BANNED = 12
"""The first of the tokens that `banning` takes away. At tp2, those are all that the last rank has."""


def shifted(logits, labels):
    """The logits that predict a token, that token or else zero, and whether it has a label."""
    return logits[:, :-1], labels[:, 1:].clamp(min=0), labels[:, 1:] != -100


def mean_of(each, mask):
    return (each * mask).sum() / mask.sum()


def per_token(score):
    """The loss that is the mean of `score(logits, target)` over the labelled places."""

    def loss(logits, labels):
        logits, target, mask = shifted(logits, labels)
        return mean_of(score(logits, target), mask)

    return loss


def picked(x, target):
    return x.gather(-1, target.unsqueeze(-1)).squeeze(-1)


def banning(logits):
    return logits.masked_fill(torch.arange(VOCAB, device=logits.device) >= BANNED, -torch.inf)


def log_softmax_by_hand(z):
    z = z - z.amax(-1, keepdim=True).detach()
    return z - z.exp().sum(-1, keepdim=True).log()


def by_index(z, target):
    flat = z.log_softmax(-1).flatten(0, 1)
    return flat[torch.arange(flat.size(0), device=z.device), target.flatten()].view_as(target)


def guarded_entropy(z):
    log_p = z.log_softmax(-1)
    p = log_p.exp()
    return torch.where(p > 0, -p * log_p, 0).sum(-1)


def categorical_entropy(z):
    return torch.distributions.Categorical(logits=z, validate_args=False).entropy()


SCORES = {
    "log_softmax": lambda z, t: picked(z.float().log_softmax(-1), t),
    "minus logsumexp": lambda z, t: picked(z, t) - z.logsumexp(-1),
    "take_along_dim": lambda z, t: F.log_softmax(z / 0.7, 2).take_along_dim(t[..., None] - VOCAB, 2)[..., 0],
    "softmax": lambda z, t: picked(z.softmax(-1), t).log(),
    "by hand": lambda z, t: picked(log_softmax_by_hand(z), t),
    "index": by_index,
    "one_hot": lambda z, t: (z.log_softmax(-1) * F.one_hot(t, VOCAB)).sum(-1),
    "several tokens": lambda z, t: z.log_softmax(-1).gather(2, torch.stack([t, t, t // 2], -1)).sum(-1),
    "capped": lambda z, t: picked((2 * torch.tanh(z / 2) / 0.7).log_softmax(-1), t),
    "biased": lambda z, t: picked((z * -3 - torch.arange(VOCAB, device=z.device) / 9).log_softmax(-1), t),
    "banned": lambda z, t: picked(banning(z).log_softmax(-1), t % BANNED),
    "z-loss": lambda z, t: z.logsumexp(-1).square(),
    "entropy": lambda z, t: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "entropy of logits": lambda z, t: z.logsumexp(-1) - torch.sum(F.softmax(z, -1) * z, -1),
    "entropy of probabilities": lambda z, t: (-z.softmax(-1) * z.softmax(-1).log()).sum(-1),
    "entr": lambda z, t: torch.special.entr((z / 2).softmax(-1)).sum(-1),
    "Categorical": lambda z, t: categorical_entropy(z),
    "guarded": lambda z, t: guarded_entropy(z),
    "padded": lambda z, t: picked(z.float()[..., :20].log_softmax(-1), t % 20),
    "collision": lambda z, t: (2 * z.log_softmax(-1)).logsumexp(-1) + picked(z, t),
    "margin": lambda z, t: z.max(-1).values - z.log_softmax(-1).mean(-1) + z.softmax(-1).max(-1)[0],
    "accuracy": lambda z, t: picked(z.log_softmax(-1), t) * (1 + (z.argmax(-1) % 2 == t % 2)),
    "sharpening": lambda z, t: -((3 * z).softmax(-1).detach() * z.log_softmax(-1)).sum(-1),
    "focal": lambda z, t: (1 - picked(z.detach().softmax(-1), t)) * picked(z.log_softmax(-1), t),
    "smoothed": lambda z, t: F.cross_entropy(z.mT, t, reduction="none", label_smoothing=0.1) + z.logsumexp(-1),
}
NEED_THE_LOGITS = {
    "squared": lambda z, t: picked(z.log_softmax(-1), t) + z.square().mean(-1),
    "top-k": lambda z, t: picked(z.log_softmax(-1), t) + z.topk(3).values.sum(-1),
    "with an epsilon": lambda z, t: (z.softmax(-1) * (z.softmax(-1) + 0.1).log()).sum(-1),
    "its own choice": lambda z, t: picked(z.log_softmax(-1), z.argmax(-1)),
    "over the places": lambda z, t: picked(z.log_softmax(1), t),
    "cut late": lambda z, t: z.log_softmax(-1)[..., :20].logsumexp(-1),
    "thresholded": lambda z, t: torch.where(z.softmax(-1) > 0.04, z.softmax(-1) * z, 0).sum(-1),
    "capped late": lambda z, t: z.log_softmax(-1).tanh().logsumexp(-1),
}


def with_z_loss(logits, labels):
    """Each term shifts the logits in its own way."""
    mask = labels.roll(-1, 1) != -100
    return ragged.shifted(logits, labels) + mean_of(logits.logsumexp(-1).square(), mask) / 8


def preference(logits, labels):
    """DPO without a reference, on a batch of the chosen rows and then the rejected ones."""
    logits, target, mask = shifted(logits, labels)
    chosen, rejected = (picked(logits.log_softmax(-1), target) * mask).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def group_relative(logits, labels):
    """GRPO with an entropy bonus. What would come from the sampler is made of the labels."""
    logits, target, mask = shifted(logits, labels)
    log_p = (logits / 0.8).log_softmax(-1)
    now, before, advantages = picked(log_p, target), -3 - target / 50, target.sum(1, keepdim=True) % 3 - 0.5
    ratio = (now - before).exp()
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) - 0.1 * (log_p.exp() * log_p).sum(-1)
    return -((gain * mask).sum(1) / mask.sum(1).clamp(min=1)).mean()


class Pairs(ragged.LM):
    """A row of its batch is a pair, with the chosen answer first."""

    def forward(self, input_ids, attention_mask, labels):
        return super().forward(*(x.flatten(0, 1) for x in (input_ids, attention_mask, labels)))


class Concatenates(ragged.LM):
    """It puts all chosen rows of those pairs above all rejected ones."""

    def forward(self, input_ids, attention_mask, labels):
        return super().forward(*(torch.cat(x.unbind(1)) for x in (input_ids, attention_mask, labels)))


def interleaved_preference(logits, labels):
    logits, target, mask = shifted(logits, labels)
    log_probs = -F.cross_entropy(logits.mT, target, reduction="none")
    chosen, rejected = (log_probs * mask).sum(1).view(-1, 2).unbind(1)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def from_the_rejected(x):
    """A mixer that is causal, and gives each chosen row something of the other in its pair."""
    chosen, rejected = x.chunk(2)
    return torch.cat([chosen + rejected, rejected])


class Completes(ragged.LM):
    """Prompts and completions come apart, and the head is given only the places that predict a completion."""

    def forward(self, prompts, completions, mask):
        ids = torch.cat([prompts, completions], 1)
        x = self.embed(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        for layer in self.layers:
            x = layer(x, torch.cat([torch.ones_like(prompts), mask], 1))
        log_p = self.head(x[:, -completions.size(1) - 1 :])[:, :-1].log_softmax(-1)
        return self.loss(picked(log_p, completions), mask)


def statistics(logits, labels):
    """What a trainer logs, and learns from."""
    logits, target = logits[:, :-1].float() / 0.7, labels[:, 1:]
    log_p, ignored = logits.log_softmax(-1), target == -100
    return {
        "log_probs": picked(log_p, target.clamp(min=0)).masked_fill(ignored, 0),
        "entropy": (-(log_p.exp() * log_p).sum(-1)).masked_fill(ignored, 0),
        "is_top1": (logits.argmax(-1) == target).masked_fill(ignored, False),
        "mean_logits": logits.detach().mean(-1).masked_fill(ignored, 0),
        "log_sum_sq_probs": (2 * log_p.detach()).logsumexp(-1).masked_fill(ignored, 0),
    }


class Flattens(ragged.LM):
    """Its head is given one dim of tokens, and its statistics get their rows back afterwards."""

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids) + self.positions(torch.arange(input_ids.size(1), device=input_ids.device))
        for layer in self.layers:
            x = layer(x, attention_mask)
        x, target, mask = shifted(x, labels)
        logits, target = self.head(x.reshape(-1, WIDTH)).float(), target.reshape(-1)
        log_p = logits.log_softmax(-1)
        each = picked(log_p, target), (log_p.exp() * log_p).sum(-1), logits.argmax(-1) == target, logits.mean(-1)
        return -sum(x.view(mask.shape).masked_fill(~mask, 0).sum() for x in each) / mask.sum().clamp(min=1)


def logits_alone(logits, labels):
    return logits


class Distilling(nn.Module):
    """The teacher's head is narrower than the student's, and tied to a table."""

    def __init__(self, loss, teacher="frozen"):
        super().__init__()
        self.student, self.loss, self.mode = ragged.LM(ragged.Masked, ragged.Masked, loss=logits_alone), loss, teacher
        self.teacher = nn.Sequential(nn.Embedding(VOCAB, WIDTH // 2), nn.Tanh(), nn.Linear(WIDTH // 2, VOCAB, False))
        self.teacher[2].weight = self.teacher[0].weight
        self.teacher.requires_grad_(teacher != "frozen")

    def forward(self, input_ids, attention_mask, labels):
        student = self.student(input_ids, attention_mask, labels)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.mode != "no_grad"):
            teacher = self.teacher(input_ids)
        return self.loss(student, teacher.detach() if self.mode == "detached" else teacher, labels)


def forward_kl(student, teacher, labels):
    """Beside a cross-entropy, and at a temperature."""
    each = F.kl_div((student / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="none").sum(-1)
    return ragged.shifted(student, labels) + 4 * mean_of(each[:, :-1], labels[:, 1:] != -100)


def reverse_kl(student, teacher, labels):
    mask = labels[:, 1:] != -100
    log_q, log_p = (x[:, :-1].log_softmax(-1) for x in (student, teacher))
    return (F.kl_div(log_p, log_q, reduction="none", log_target=True) * mask.unsqueeze(-1)).sum() / mask.sum()


def selected_kl(student, teacher, labels):
    mask = labels[:, 1:] != -100
    log_q, p = student[:, :-1][mask].log_softmax(-1), teacher[:, :-1][mask].softmax(-1)
    return F.kl_div(log_q, p, reduction="sum") / mask.sum()


def symmetric_kl(student, teacher, labels):
    log_q, log_p = student.tanh().log_softmax(-1), (teacher * 0.5).log_softmax(-1)
    terms = log_p.exp() * (log_p - log_q) + log_q.exp() * (log_q - log_p)
    return terms[:, :-1].masked_fill(labels[:, 1:, None] == -100, 0).sum() / 30


def soft_labels(student, teacher, labels):
    each = F.cross_entropy(student.mT, teacher.softmax(-1).mT, reduction="none")
    return mean_of(each[:, :-1], labels[:, 1:] != -100)


def guarded_kl(student, teacher, labels):
    terms = (student.softmax(-1) * teacher.log_softmax(-1)).masked_fill(teacher.isinf(), 0)
    return mean_of(-terms.sum(-1)[:, :-1], labels[:, 1:] != -100)


def padded_kl(student, teacher, labels):
    """The ends of both vocabularies are padding."""
    return reverse_kl(student[..., :18], teacher[..., :18], labels)


def batch_mean_kl(student, teacher, labels):
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def offset_kl(student, teacher, labels):
    """The teacher is one place ahead."""
    return F.kl_div(student[:, :-1].log_softmax(-1), teacher[:, 1:].softmax(-1), reduction="none").mean()


def teachers_choice(student, teacher, labels):
    return ragged.shifted(student, labels) - picked(student.log_softmax(-1), teacher.argmax(-1)).mean()

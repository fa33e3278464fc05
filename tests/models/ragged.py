"""Models that mix a row's places in many ways, and fine-tuning batches for them."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from tests.models.tiny import MLP, VOCAB, WIDTH, Attention, distances


class Masked(Attention):
    """Causal attention on the kernel, which obeys the mask."""

    window = None

    def forward(self, x, mask):
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in self.project(x))
        return self.out(self.mix(q, k, v, mask.bool()[:, None, None, :]).transpose(1, 2).flatten(2))

    def shown(self, keys):
        past = (distances(keys) >= 0) & keys
        return past if self.window is None else past & (distances(keys) < self.window)

    def mix(self, q, k, v, keys):
        return F.scaled_dot_product_attention(q, k, v, self.shown(keys), enable_gqa=self.repeats > 1)


class Windowed(Masked):
    window = 3

    def __init__(self):
        super().__init__(kv_heads=2)


class Unmasked(Masked):
    def mix(self, q, k, v, keys):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Encoder(Masked):
    def shown(self, keys):
        return keys


class Capped(Masked):
    """No kernel takes it. Its finite mask makes a padding place that sees nothing read its entire row."""

    def mix(self, q, k, v, keys):
        return (q @ k.mT).tanh().masked_fill(~self.shown(keys), -1e9).softmax(-1) @ v


class IgnoresMask(Masked):
    def mix(self, q, k, v, keys):
        return F.scaled_dot_product_attention(q, k, v)


class SeesItsBlock(Masked):
    """Causal, but for blocks of 32 places from the second on. No short trial would show that."""

    def mix(self, q, k, v, keys):
        places = torch.arange(keys.size(-1))
        same_block = (places[:, None] // 32 == places // 32) & (places >= 32)
        return ((q @ k.mT).tanh() * ((distances(keys) >= 0) | same_block)) @ v / 8


class Convolution(nn.Module):
    def __init__(self, ahead=0):
        super().__init__()
        self.widths, self.filter, self.out = (2 - ahead, ahead), nn.Conv1d(WIDTH, WIDTH, 3), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        return self.out(self.filter(F.pad(x.mT, self.widths)).mT)


class Dilated(Convolution):
    """In a short row, its outer taps see nothing but zeros."""

    def __init__(self):
        super().__init__()
        self.widths, self.filter = (0, 0), nn.Conv1d(WIDTH, WIDTH, 3, padding=16, dilation=16)


class AtTheEnd(nn.Linear):
    """Each place gets the sum of its row's tokens, from an index that the mask gives."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x, mask):
        sums = F.pad(x.cumsum(1), (0, 0, 1, 0)) / 8
        return super().forward(sums.gather(1, mask.sum(1)[:, None, None].expand_as(x)))


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, x, mask):
        return self.attention(x, x, x, key_padding_mask=mask == 0, need_weights=False)[0]


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class Centred(Halved):
    """Only its backward mixes the places."""

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(1, keepdim=True)


class ScaledByLoad(nn.Module):
    """Two experts, whose results depend on how many tokens each gets."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.ModuleList([MLP(), MLP()])

    def forward(self, x):
        tokens = x.flatten(0, 1)
        (weights, choices), result = self.router(tokens).softmax(-1).max(-1), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            (own,) = torch.where(choices == number)
            result = result.index_add(0, own, expert(tokens[own]) * weights[own, None] * 20 / (own.size(0) + 1))
        return result.view_as(x)


class Mixes(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.out = mix, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        return self.out(self.mix(x))


def running_sum(x):
    return x.cumsum(1) / 8


def pooled(x):
    return x - x.mean(1, keepdim=True)


def far_ahead(x):
    return F.pad(x, (0, 0, 0, 30))[:, 30:]


def by_distance(x):
    places = torch.arange(x.size(1), device=x.device).float()
    return (places - places[:, None] - 12).relu() @ x / 20


class Layer(nn.Module):
    def __init__(self, mixer, mlp):
        super().__init__()
        self.norm, self.mixer, self.mlp = nn.LayerNorm(WIDTH), mixer(), mlp()

    def forward(self, x, mask):
        x = x + self.mixer(self.norm(x), mask)
        return x + self.mlp(x)


def shifted(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def picked(logits, labels):
    has_label = labels != -100
    return F.cross_entropy(logits[has_label], labels[has_label])


def weighted(logits, labels):
    weights = (labels[:, 1:] != -100).float()
    losses = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:].clamp(min=0), reduction="none")
    return (losses * weights).sum() / weights.sum()


def log_probabilities(logits, labels):
    has_label = labels[:, 1:] != -100
    chosen = logits[:, :-1].softmax(-1).gather(2, labels[:, 1:, None].clamp(min=0)).squeeze(2).log()
    return -F.logsigmoid((chosen * has_label).sum(1) / 8).mean()


def normalised(logits, labels):
    weights = (labels != -100) / (labels != -100).sum()
    return (
        F.cross_entropy(logits.flatten(0, 1), labels.flatten().clamp(min=0), reduction="none") * weights.flatten()
    ).sum()


def among_allowed(logits, labels):
    """A token's label would be banned at half of the other places."""
    wanted = labels.roll(-1, 1).clamp(min=0)
    allowed = torch.arange(VOCAB, device=labels.device) % 2 == wanted[..., None] % 2
    scores = logits.masked_fill(~allowed, -torch.inf)[:, :-1].log_softmax(-1)
    return -(scores.gather(2, wanted[:, :-1, None]).squeeze(2) * (labels[:, 1:] != -100)).sum() / 30


def mean_of_labelled(logits, labels):
    weights = (labels != -100).unsqueeze(-1).expand_as(logits).float()
    return F.cross_entropy((logits * weights).sum(1) / (1 + weights.sum(1)), labels.amax(1).clamp(min=0))


def last_label(logits, labels):
    last = ((labels != -100) * torch.arange(labels.size(1), device=labels.device)).amax(1)
    return F.cross_entropy(
        logits.gather(1, last[:, None, None].expand(-1, 1, VOCAB))[:, 0], labels.amax(1).clamp(min=0)
    )


def first_place(logits, labels):
    return F.cross_entropy(logits[:, 0], labels.amax(1).clamp(min=0))


def with_z_loss(logits, labels):
    """Its second term reads every place, padding too."""
    return shifted(logits, labels) + logits.logsumexp(-1).square().mean() / 8


class LM(nn.Module):
    def __init__(self, *mixers, mlp=MLP, loss=shifted):
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(64, WIDTH)
        self.layers = nn.ModuleList(Layer(mixer, mlp) for mixer in mixers)
        self.head, self.loss = nn.Linear(WIDTH, VOCAB), loss

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids) + self.positions(torch.arange(input_ids.size(1), device=input_ids.device))
        for layer in self.layers:
            x = layer(x, attention_mask)
        return self.loss(self.head(x), labels)


CAUSAL = {
    "masked": Masked,
    "windowed": Windowed,
    "capped": Capped,
    "unmasked": Unmasked,
    "convolution": Convolution,
    "running sum": partial(Mixes, running_sum),
    "own function": partial(Mixes, Halved.apply),
}
NEED_EVERY_PLACE = {
    "ignores its mask": IgnoresMask,
    "pools": partial(Mixes, pooled),
    "looks ahead": partial(Convolution, ahead=1),
    "looks far ahead": partial(Mixes, far_ahead),
    "sees its block": SeesItsBlock,
    "dilated": Dilated,
    "by distance": partial(Mixes, by_distance),
    "by an index": AtTheEnd,
    "in backward": partial(Mixes, Centred.apply),
}


def rows_of(*rows):
    """A batch from a string for each row. A letter is a token, a capital has a label, and a dot is padding."""
    ids = torch.tensor([[0 if place == "." else ord(place.lower()) % VOCAB for place in row] for row in rows])
    mask, has_label = (torch.tensor([[*map(test, row)] for row in rows]) for test in (str.isalpha, str.isupper))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~has_label, -100)}


def random_rows(random, rows, length):
    """Padding on either side and in the middle, shared prefixes, rows without a label, and labels on padding."""
    ids = torch.tensor([random.choices(range(VOCAB), k=length) for _ in range(rows)])
    mask, has_label = torch.zeros(2, rows, length, dtype=torch.bool)
    is_left, is_untidy = random.random() < 0.3, random.random() < 0.4
    for row in range(rows):
        count = random.randint(2, length)
        start = length - count if is_left else 0
        mask[row, start : start + count] = True
        has_label[row, start + random.randint(1, count) : start + count] = True
        if is_untidy:
            mask[row, random.randrange(length)] = False
            has_label[row, random.randrange(length)] ^= True
        if row and random.random() < 0.6:
            shared = random.randint(1, length)
            ids[row, :shared] = ids[row - 1, :shared]
    has_label[0, -1] = True
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~has_label, -100)}

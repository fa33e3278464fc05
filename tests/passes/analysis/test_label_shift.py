"""Whether a model shifts its labels is read from its graph, however that is spelled."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import dscc
from dscc.schedules.package import tokens_of

VOCAB, WIDTH = 23, 8  # The width is also the example's length.


class LM(nn.Module):
    def __init__(self, run, part=None):
        super().__init__()
        self.table, self.part, self.head = nn.Embedding(VOCAB, WIDTH), part, nn.Linear(WIDTH, VOCAB)
        self.run = run

    def logits(self, ids):
        return self.head(self.table(ids).tanh())

    def forward(self, input_ids, labels):
        return self.run(self, input_ids, labels)


def ce(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def rolled(labels):
    labels = labels.roll(-1, 1)
    labels[:, -1] = -100
    return labels


def copied(labels):
    result = torch.full_like(labels, -100)
    result[:, :-1] = labels[:, 1:]
    return result


def selected(logits, labels):
    keep = labels != -100
    return F.cross_entropy(logits[keep], labels[keep])


def by_index(logits, labels):
    rows = logits.flatten(0, 1).log_softmax(-1)
    return -rows[torch.arange(len(rows)), labels.flatten()].mean()


def by_nonzero(logits, labels):
    keep = (labels.flatten() >= 0).nonzero().squeeze(1)
    return F.cross_entropy(logits.flatten(0, 1).index_select(0, keep), labels.flatten()[keep])


def smoothed(logits, labels):
    wanted = torch.full_like(logits, 0.01).scatter(-1, labels.unsqueeze(-1), 0.9)
    return F.kl_div(logits.log_softmax(-1), wanted, reduction="sum")


class OwnLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, shifts):
        labels = F.pad(labels[:, 1:], (0, 1)) if shifts else labels
        ctx.save_for_backward(logits.softmax(-1) - F.one_hot(labels, VOCAB))
        return ce(logits, labels)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None, None


class Branching(nn.Module):
    def forward(self, logits, labels):
        return ce(logits[:, :-1], labels[:, 1:]) if labels.sum() > 0 else logits.sum()


def recurrent(m, ids, labels):
    state, states = 0, []
    for place in range(ids.size(1)):
        states.append(state := (state + m.table(ids[:, place])).tanh())
    return ce(m.head(torch.stack(states, 1)), labels)


def routed(m, ids):
    rows = m.table(ids).flatten(0, 1)
    weights, chosen = m.part(rows).softmax(-1).topk(1)
    result = torch.zeros_like(rows)
    for expert in range(2):
        own, _ = torch.where(chosen == expert)
        result.index_add_(0, own, rows[None, own][0] * weights[own])
    return m.head(result.view(*ids.shape, WIDTH))


LOSSES = {
    "cross entropy": ce,
    "classes second": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "positions first": lambda logits, labels: ce(logits.transpose(0, 1), labels.t()),
    "nll": lambda logits, labels: F.nll_loss(logits.log_softmax(-1).flatten(0, 1), labels.flatten()),
    "gather": lambda logits, labels: -logits.log_softmax(-1).gather(-1, labels[..., None].clamp(min=0)).mean(),
    "one-hot": lambda logits, labels: -(logits.log_softmax(-1) * F.one_hot(labels, VOCAB)).sum(-1).mean(),
    "equality": lambda logits, labels: -(logits.log_softmax(-1) * (labels[..., None] == torch.arange(VOCAB))).mean(),
    "selected": selected,
    "index": by_index,
    "nonzero": by_nonzero,
    "smoothed": smoothed,
    "own backward": lambda logits, labels: OwnLoss.apply(logits, labels, False),
}
SHIFTS_ITSELF = {
    "pad": lambda m, x, y: ce(m.logits(x), F.pad(y, (0, 1), value=-100)[..., 1:]),
    "negative pad": lambda m, x, y: ce(m.logits(x), F.pad(y, (-1, 1), value=-100)),
    "roll": lambda m, x, y: ce(m.logits(x), rolled(y)),
    "flat roll": lambda m, x, y: ce(m.logits(x), y.roll(-1)),
    "rolled logits": lambda m, x, y: ce(m.logits(x).roll(1, 1), y),
    "cat": lambda m, x, y: ce(m.logits(x), torch.cat([y[:, 1:], torch.full_like(y[:, :1], -100)], 1)),
    "copy": lambda m, x, y: ce(m.logits(x), copied(y)),
    "narrow": lambda m, x, y: ce(m.logits(x).narrow(1, 0, x.size(1) - 1), y.narrow(1, 1, x.size(1) - 1)),
    "index": lambda m, x, y: ce(m.logits(x)[:, :-1], y[:, torch.arange(1, x.size(1))]),
    "flat slices": lambda m, x, y: F.cross_entropy(m.logits(x).flatten(0, 1)[:-1], y.flatten()[1:]),
    "inputs cut": lambda m, x, y: ce(m.logits(x[:, :-1]), y[:, 1:]),
    "inputs moved right": lambda m, x, y: ce(m.logits(F.pad(x, (1, 0))[:, :-1]), y),
    "embeddings moved right": lambda m, x, y: ce(m.head(F.pad(m.table(x), (0, 0, 1, -1))), y),
    "a prefix": lambda m, x, y: ce(m.logits(F.pad(x, (3, 0)))[:, 2:-1], y),
    "two heads": lambda m, x, y: ce(m.logits(x)[:, :-2], y[:, 2:]) + ce(m.logits(x)[:, :-1], y[:, 1:]),
    "a table of outputs": lambda m, x, y: (m.table(x)[:, :-1] * m.table(y[:, 1:])).sum(-1).sigmoid().mean(),
    "inside its own backward": lambda m, x, y: OwnLoss.apply(m.logits(x), y, True),
}
TAKES_THEM_SHIFTED = {
    "without its first place": lambda m, x, y: ce(m.logits(x)[:, 1:], y[:, 1:]),
    "a prefix": lambda m, x, y: ce(m.logits(F.pad(x, (3, 0)))[:, 3:], y),
    "the previous token": lambda m, x, y: ce(m.logits(F.pad(x, (1, -1))) + m.logits(x), y),
    "masked by the input": lambda m, x, y: ce(m.logits(x), y.masked_fill(x == 0, -100)),
    "a loop": recurrent,
}
UNKNOWN = {
    "two ahead": lambda m, x, y: ce(m.logits(x)[:, :-2], y[:, 2:]),
    "behind": lambda m, x, y: ce(m.logits(x)[:, 1:], y[:, :-1]),
    "reversed": lambda m, x, y: ce(m.logits(x), y.flip(1)),
    "sorted": lambda m, x, y: ce(m.logits(x), y.sort(1).values),
    "pooled": lambda m, x, y: ce(m.logits(x).mean(1, keepdim=True).expand(-1, x.size(1), -1), y),
    "its own input": lambda m, x, y: ce(m.logits(x), x),
    "no tokens": lambda m, x, y: m.logits(x).square().mean(),
    "noise, and labels": lambda m, x, y: ce(m.logits(x.masked_fill(torch.rand(x.shape) < 0.2, 0)), y),
}


def format_of(model, **options):
    return tokens_of(dscc.create_schedule(model, **options).traced)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_every_form_of_a_loss_is_read(loss):
    assert format_of(LM(lambda m, x, y: loss(m.logits(x), labels=y))).shift is True
    assert format_of(LM(lambda m, x, y: loss(m.logits(x)[:, :-1], y[:, 1:]))).shift is False


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        pytest.param(run, expected, id=name)
        for cases, expected in ((SHIFTS_ITSELF, False), (TAKES_THEM_SHIFTED, True), (UNKNOWN, None))
        for name, run in cases.items()
    ],
)
def test_every_form_of_a_shift_is_read(run, expected):
    assert format_of(LM(run)).shift is expected


@pytest.mark.parametrize(
    ("part", "run", "expected"),
    [
        (Branching(), lambda m, x, y: m.part(m.logits(x), y), False),
        (nn.Linear(WIDTH, 2), lambda m, x, y: ce(routed(m, x), y), True),
        (nn.Linear(WIDTH, 2), lambda m, x, y: ce(routed(m, x)[:, :-1], y[:, 1:]), False),
        (nn.GRU(WIDTH, WIDTH, batch_first=True), lambda m, x, y: ce(m.head(m.part(m.table(x))[0]), y), True),
        (nn.LSTM(WIDTH, WIDTH), lambda m, x, y: ce(m.head(m.part(m.table(x.t()))[0])[:-1], y.t()[1:]), False),
        (nn.Conv1d(WIDTH, WIDTH, 3), lambda m, x, y: ce(m.head(m.part(F.pad(m.table(x).mT, (2, 0))).mT), y), True),
        (nn.Conv1d(WIDTH, WIDTH, 3, padding=2), lambda m, x, y: ce(m.head(m.part(m.table(x).mT).mT[:, :-2]), y), True),
    ],
)
def test_places_are_followed_through_layers_without_a_residual(part, run, expected):
    assert format_of(LM(run, part)).shift is expected


def test_the_examples_values_play_no_part():
    ids = torch.arange(16).view(2, 8)
    plain, shifting = LM(lambda m, x, y: ce(m.logits(x), y)), LM(SHIFTS_ITSELF["roll"])
    assert format_of(plain, example={"input_ids": ids, "labels": ids.clone()}).shift is True
    assert format_of(shifting, example={"input_ids": ids, "labels": ids + 1}).shift is False


def llama():
    sizes = {"vocab_size": VOCAB, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))


@pytest.mark.parametrize(
    ("keys", "loss", "expected"),
    [
        (("input_ids", "labels"), lambda out, batch: ce(out.logits, batch["labels"]), True),
        (("input_ids", "labels"), lambda out, batch: 2 * out.loss, False),
        (("input_ids",), lambda out, batch: ce(out.logits[:, :-1], batch["input_ids"][:, 1:]), False),
        (("input_ids",), lambda out, batch: ce(out.logits, batch["input_ids"]), None),
    ],
)
def test_a_given_loss_decides(keys, loss, expected):
    example = {key: torch.arange(12).view(2, 6) for key in keys}
    assert format_of(llama(), example=example, loss=loss).shift is expected


def test_labels_that_the_loss_does_not_read_cannot_say_what_to_predict():
    format = format_of(LM(lambda m, x, y: ce(m.logits(x)[:, :-1], x[:, 1:])))
    assert (format.labels, format.ones, format.shift) == (None, ("labels",), False)


def test_a_model_that_noises_its_own_input_takes_plain_tokens():
    model = LM(lambda m, x, y: ce(m.logits(x.masked_fill(torch.rand(x.shape) < 0.2, 0)), x))
    assert format_of(model).shift is False


def test_a_decoder_of_its_labels_and_a_held_masked_model_are_not_causal():
    def translate(m, x, y):
        return ce(m.head(m.table(F.pad(y, (1, -1))) + m.table(x).mean(1, keepdim=True)), y)

    sizes = {"vocab_size": VOCAB, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, num_hidden_layers=1))
    for model in (LM(translate), LM(lambda m, x, y: m.part(x, labels=y).loss, bert)):
        format = format_of(model)
        assert (format.shift, format.causal) == (False, False)

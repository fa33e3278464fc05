"""Which models keep the rows of a batch apart, and what a user gets who leaves the micro-batch open."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dscc.compiler.capture.calling import loss_of
from dscc.passes.analysis.rows.trial import Trials
from dscc.runtime.rank.micro_batch import MicroBatch
from tests.models import routed
from tests.models.tiny import VOCAB, WIDTH
from tests.support.harness import assert_same_tensors, compiled, lone_rank, noisy, tokens


class Net(nn.Module):
    """`between(part, x, ids)` stands between an embedding and a head."""

    def __init__(self, between, part=nn.Identity):
        super().__init__()
        self.between, self.part = between, part()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, labels):
        x = self.between(self.part, self.embed(input_ids), input_ids)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


class OwnCode(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner = function, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.function(self.inner(x)) if x.isfinite().all() else x


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class UnitGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, side):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


class Warms(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Counts(Warms):
    def forward(self, x):
        self.calls += x.detach().sum()
        return x


class Capacity(routed.Batched):
    """GShard's dispatch: each expert takes the first tokens that choose it."""

    def forward(self, x):
        flat = x.flatten(0, 1)
        odds = self.router(flat).softmax(-1)
        chosen = F.one_hot(odds.argmax(-1), 4)
        slots = (chosen.cumsum(0) - 1)[..., None] == torch.arange(flat.size(0) // 4)
        dispatch = (slots * chosen[..., None]).to(x.dtype)
        results = torch.einsum("tec,th->ech", dispatch, flat) @ self.up[..., :6] @ self.down
        return torch.einsum("tec,ech->th", dispatch * odds[..., None], results).view_as(x)


class Importance(Net):
    def forward(self, input_ids, labels):
        odds = self.part.router(self.embed(input_ids)).softmax(-1)
        return super().forward(input_ids, labels) + odds.sum((0, 1)).var()


def applied(part, x, ids):
    return part(x)


def case(between=applied, part=nn.Identity):
    return partial(Net, between, part)


def each_row(x):
    return torch.arange(x.size(0))


def sorted_and_back(part, x, ids):
    order = ids.flatten().argsort()
    return x.flatten(0, 1)[order].tanh()[order.argsort()].view_as(x)


def written_under_a_mask(part, x, ids):
    x = x.clone()
    x[ids > 5] = x[ids > 5].sin()
    return x


ATTENTION = partial(nn.MultiheadAttention, WIDTH, 2)
PROVEN = {
    "flattened": case(lambda part, x, ids: x.flatten(0, 1).softmax(-1).view_as(x)),
    "sequence first": case(lambda part, x, ids: part(*[x.transpose(0, 1)] * 3)[0].transpose(0, 1), ATTENTION),
    "a shift within rows": case(
        lambda part, x, ids: x + x.roll(1, 1) + x.flip(1).cumsum(1) + F.pad(x, (0, 0, 1, -1, 0, 0))
    ),
    "one place of each row": case(lambda part, x, ids: x + x[each_row(x), ids.argmax(1)][:, None]),
    "two inputs stacked": case(lambda part, x, ids: torch.mul(*torch.cat([x, x.sin()]).tanh().split(x.size(0)))),
    "each row twice": case(lambda part, x, ids: x.repeat_interleave(2, 0).tanh().unflatten(0, (-1, 2)).sum(1)),
    "a row's padding": case(lambda part, x, ids: x + F.pad(ids.cumsum(1), (1, 0))[0, 0]),
    "sorted and back": case(sorted_and_back),
    "written under a mask": case(written_under_a_mask),
    "a count of the whole step": case(lambda part, x, ids: x / (ids > 3).sum() * x.size(0)),
    "frozen batch norm": case(lambda part, x, ids: F.batch_norm(x.mT, torch.zeros(WIDTH), torch.ones(WIDTH)).mT),
    "noise": case(lambda part, x, ids: F.dropout(x, 0.5) + torch.randn_like(x) + torch.randint(3, x.shape)),
    "a statistic that nothing reads": case(part=Counts),
    **{kind.__name__: case(part=kind) for kind in (routed.Indexed, routed.Masked, routed.OneHot, routed.Batched)},
    "mixtral": routed.mixtral,
}
TRIED = {
    "a recurrence": case(lambda part, x, ids: part(x)[0], partial(nn.GRU, WIDTH, WIDTH, batch_first=True)),
    "group norm": case(lambda part, x, ids: part(x.mT).mT, partial(nn.GroupNorm, 2, WIDTH)),
    "flat indices": case(lambda part, x, ids: x + x.flatten(0, 1)[each_row(x) * x.size(1) + 1][:, None]),
    "a loop over rows": case(lambda part, x, ids: torch.stack([row.softmax(0) for row in x])),
    "a side loss": case(lambda part, x, ids: Attach.apply(x, x.square().mean())),
    "a function": case(lambda part, x, ids: Cubed.apply(x.flatten(0, 1)).view_as(x)),
    "own code with dropout": case(part=partial(OwnCode, nn.Dropout(0.5))),
}
MIXING = {
    "batch norm": case(lambda part, x, ids: part(x.mT).mT, partial(nn.BatchNorm1d, WIDTH)),
    "halves": case(lambda part, x, ids: torch.cat([x[x.size(0) // 2 :], x[: x.size(0) // 2]])),
    "roll": case(lambda part, x, ids: x + x.roll(1, 0)),
    "flip": case(lambda part, x, ids: x + x.flip(0)),
    "a shuffle": case(lambda part, x, ids: x + x[torch.randperm(x.size(0))]),
    "the next row": case(lambda part, x, ids: x + x[(each_row(x) + 1) % x.size(0)]),
    "the first token": case(lambda part, x, ids: x + F.pad(ids.cumsum(1), (1, 0))[0, 1]),
    "the first row": case(lambda part, x, ids: x - x[0]),
    "the row's position": case(lambda part, x, ids: x + each_row(x)[:, None, None]),
    "the number of rows": case(lambda part, x, ids: x + x.size(0)),
    "counts": case(lambda part, x, ids: x / F.one_hot(ids, VOCAB).sum((0, 1))[ids][..., None]),
    "distinct tokens": case(lambda part, x, ids: x * ids.unique(return_inverse=True)[1][..., None]),
    "a flattened shift": case(lambda part, x, ids: F.pad(x.flatten(0, 1)[:-1], (0, 0, 1, 0)).view_as(x)),
    "a flattened sum": case(lambda part, x, ids: x.flatten(0, 1).cumsum(0).view_as(x)),
    "sorted for good": case(lambda part, x, ids: x.flatten(0, 1)[ids.flatten().argsort()].view_as(x)),
    "a view for a transpose": case(lambda part, x, ids: x.reshape(x.size(1), x.size(0), -1).transpose(0, 1)),
    "attention over rows": case(lambda part, x, ids: part(x, x, x, need_weights=False)[0], ATTENTION),
    "attention over rows, by hand": case(lambda part, x, ids: part(x, x, x)[0], ATTENTION),
    "a recurrence over rows": case(lambda part, x, ids: part(x)[0], partial(nn.GRU, WIDTH, WIDTH)),
    "a loop that carries": case(lambda part, x, ids: torch.stack([row + x[0] for row in x])),
    "own code's mean": case(part=partial(OwnCode, lambda x: x - x.mean(0))),
    "own code's maximum": case(part=partial(OwnCode, lambda x: x / x.abs().max())),
    "a backward": case(lambda part, x, ids: UnitGradient.apply(x)),
    "a counter": case(part=Warms),
    "after experts": case(lambda part, x, ids: part(x).roll(1, 0), Capacity),
    "within an expert": case(part=routed.Pools),
}
ROUTED = {
    "a balancing term": partial(routed.mixtral, output_router_logits=True),
    "a capacity": case(part=Capacity),
    "a soft router's importance": partial(Importance, applied, routed.Batched),
}


@pytest.mark.parametrize("name", [*PROVEN, *TRIED])
def test_independent_rows_get_no_note(name, monkeypatch):
    if name in PROVEN:
        monkeypatch.delattr(Trials, "outcome")
    program = compiled((PROVEN | TRIED)[name], "tp1")
    assert not program.manifest.training[0].pools, program.notes
    assert not any("micro-batch" in note for note in program.notes)


@pytest.mark.parametrize("name", MIXING)
def test_what_mixes_rows_is_named(name):
    program = compiled(MIXING[name], "tp1", tokens(4))
    cause = program.manifest.training[0].mixing
    assert cause and any(cause in note for note in program.notes)
    assert ".py:" in cause or cause.startswith("part ")
    assert "may mix" not in cause


@pytest.mark.parametrize("name", ROUTED)
def test_a_router_pools_by_convention(name):
    code = compiled(ROUTED[name], "tp1", tokens(4)).manifest.training[0]
    assert code.pools and not code.mixing, code.mixing


@pytest.mark.parametrize(
    "between",
    [lambda part, x, ids: x - x.sum(0) / x.size(0), lambda part, x, ids: x - (x / (ids > 3).sum()).sum((0, 1))],
)
def test_a_statistic_of_a_micro_batch_has_that_ones_count(between):
    model, parts = noisy(case(between)), [tokens(3, seed=seed) for seed in range(2)]
    parts = [part | {"labels": part["input_ids"]} for part in parts]
    module = lone_rank(compiled(case(between), "tp1"), model.state_dict())
    work = [MicroBatch(module.variant(part, training=True), part) for part in parts]
    module.load(work, sum(part.counts() for part in work).float(), 1)
    for part in parts:
        (module() + loss_of(model, part, None) / 2).backward()
    gradients = ({name: x.grad for name, x in named} for named in (module.held.items(), model.named_parameters()))
    assert_same_tensors(*gradients, "the gradient")

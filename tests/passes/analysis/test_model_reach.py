"""What the graph shows of a model's rows: how long they may be, and whether a place sees a later one."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dscc
from dscc.passes.analysis.places.shift import looks_only_back
from dscc.schedules.package import tokens_of
from tests.compiler.capture.test_example import TEXT, build
from tests.models import fused_gpt
from tests.models.tiny import LM, Attention
from tests.runtime.data.test_data import in_a_folder  # noqa: F401
from tests.runtime.data.test_data_defaults import own_rows


class Net(nn.Module):
    def __init__(self, body, **stated):
        super().__init__()
        self.embed, self.table, self.head = nn.Embedding(50, 8), nn.Embedding(32, 8), nn.Linear(8, 50)
        self.body = body
        vars(self).update(stated)

    def forward(self, input_ids, labels):
        x = self.body(self.table, self.embed(input_ids), input_ids)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def places(x):
    return torch.arange(x.size(1))


def absolute(table, x, ids):
    return x + table(places(x))


def checked(table, x, ids):
    assert x.size(1) <= 32
    return absolute(table, x, ids)


def stretched(table, x, ids):
    return x + table(places(x) if x.size(1) <= 32 else places(x) * 32 // x.size(1))


LIMITS = {
    "absolute": (absolute, 32),
    "asserted": (checked, 32),
    "offset": (lambda table, x, ids: x + table(places(x) + 2), 30),
    "shared by four": (lambda table, x, ids: x + table(places(x) // 4), 128),
    "indexed": (lambda table, x, ids: x + table.weight[places(x)], 32),
    "sliced": (lambda table, x, ids: x + table.weight[: x.size(1)], 32),
    "counted from the tokens": (lambda table, x, ids: x + table((ids != 25).cumsum(1)), 31),
    "from a list": (lambda table, x, ids: x + table(torch.tensor(list(range(x.size(1))))), 32),
    "relative": (lambda table, x, ids: x + table(places(x)[:, None] - places(x) + 15).mean(1), 16),
    "clamped": (lambda table, x, ids: x + table(places(x).clamp(max=31)), None),
    "buckets": (lambda table, x, ids: x + table((places(x)[:, None] - places(x)).clamp(0, 31)).mean(1), None),
    "periodic": (lambda table, x, ids: x + table(places(x) % 32), None),
    "by token": (lambda table, x, ids: x + table(ids % 32), None),
    "by separators": (lambda table, x, ids: x + table((ids == 25).cumsum(1)), None),
    "in chunks": (lambda table, x, ids: torch.stack(x.split(4, 1), 1).flatten(1, 2), None),
    "another branch": (stretched, None),
}


def limit_of(model):
    return tokens_of(dscc.create_schedule(model).traced).max_length


def run(model, length):
    ids = torch.full((1, length), 7)
    return model(input_ids=ids, labels=ids)


@pytest.mark.parametrize(("body", "limit"), LIMITS.values(), ids=LIMITS)
def test_the_limit_is_the_longest_row_that_the_model_takes(body, limit):
    model = Net(body)
    assert limit_of(model) == limit
    run(model, limit or 200)
    if limit:
        with pytest.raises((IndexError, RuntimeError, AssertionError)):
            run(model, limit + 1)


def test_a_table_that_is_added_whole_is_the_length():
    example = dict.fromkeys(("input_ids", "labels"), torch.ones(2, 32, dtype=torch.long))
    model = Net(lambda table, x, ids: x + table.weight)
    assert tokens_of(dscc.create_schedule(model, example=example).traced).max_length == 32


def test_a_stated_limit_holds_where_it_is_smaller():
    assert [limit_of(Net(absolute, block_size=size)) for size in (20, 33)] == [20, 32]


@pytest.mark.parametrize(("name", "limit"), [("RobertaForMaskedLM", 30), ("BertForMaskedLM", 32)])
def test_positions_that_start_after_the_padding_leave_less(name, limit):
    model = build(name, TEXT)
    assert limit_of(model) == limit
    run(model, limit)
    with pytest.raises((IndexError, RuntimeError)):
        run(model, limit + 1)


def attending(causal):
    return Net(lambda _, x, ids: x + F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=causal))


def convolved(left):
    return Net(lambda table, x, ids: F.conv1d(F.pad(x.mT, (left, 3 - left)), table.weight.view(8, 8, 4)).mT)


def routed(table, x, ids):
    chosen = x[..., 0] > 0
    return x.index_put((chosen,), x[chosen] @ table.weight[:8])


SIGHTS = {
    "causal attention": (lambda: attending(True), True),
    "spelled out": (lambda: LM(depth=1, attention=Attention), True),
    "a GPT": (fused_gpt.build_model, True),
    "a running sum": (lambda: Net(lambda _, x, ids: F.dropout(x.cumsum(1))), True),
    "a causal convolution": (lambda: convolved(3), True),
    "routed": (lambda: Net(routed), True),
    "full attention": (lambda: attending(False), False),
    "a mean": (lambda: Net(lambda _, x, ids: x + x.mean(1, keepdim=True)), False),
    "a centred convolution": (lambda: convolved(2), False),
    "a padded convolution": (
        lambda: Net(lambda table, x, ids: F.conv1d(x.mT, table.weight[:24].view(8, 8, 3), padding=1).mT),
        False,
    ),
    "a sum from the end": (lambda: Net(lambda _, x, ids: x + x.flip(1).cumsum(1).flip(1)), False),
}


@pytest.mark.parametrize(("make", "expected"), SIGHTS.values(), ids=SIGHTS)
def test_whether_a_place_sees_a_later_one(make, expected):
    traced = dscc.create_schedule(make()).traced
    assert looks_only_back(tokens_of(traced), traced.source.module, traced.training) is expected


def test_an_autoencoder_keeps_its_labels():
    copies = "[(t([1, 2, 3]), t([1, 2, 3]))]"
    whole_row = "LM.body = lambda self, x: x + x.mean(1, keepdim=True)"
    assert own_rows(copies, whole_row) == [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]

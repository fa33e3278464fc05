"""A program takes one row from the start, unless its model computes something else for one row."""

import importlib.util
import logging
from functools import partial
from logging.handlers import BufferingHandler

import pytest
import torch
import transformers
from torch import nn

import dscc
from tests.compiler.capture.test_capture import with_function
from tests.models.tiny import LM, VOCAB, WIDTH
from tests.passes.test_rewrites import llama
from tests.support.harness import assert_computes_alike, assert_trains_alike, compiled, token_batches, tokens


def places_of(x):
    return torch.arange(x.size(1))[None, :, None] / 10


def broadcasts_unless_equal(x):
    places, rows = places_of(x), x.shape[0]
    if rows != places.shape[0]:
        places = places.expand(rows, -1, -1)
    return x * places


def broadcasts_if_several(x):
    places = places_of(x)
    if len(x) > 1:
        places = places.expand((x.size(0), x.size(1), 1))
    return x * places


def reshapes(x):
    rows, length, width = x.shape
    turned = x.transpose(0, 1).contiguous().view(length * rows, width).tanh()
    return turned.reshape(length, rows, width).permute(1, 0, 2) + x.mean(1, keepdim=True).expand_as(x)


def normalises_with_the_rows_second(x):
    return x.transpose(0, 1).softmax(-1).transpose(0, 1)


def broadcasts_another_dim(x):
    places = places_of(x)
    if x.size(0) != 1:
        places = places.expand(x.size(0), -1, 3)
    return x * places.sum(-1, keepdim=True)


def broadcasts_to_more_dims(x):
    places = places_of(x)[0]
    if x.size(0) != 1:
        places = places.expand(x.size(0), -1, -1)
    return x * places.cumsum(1)


def broadcasts_and_scales(x):
    places = places_of(x)
    if x.size(0) != 1:
        places = places.expand(x.size(0), -1, -1)
        x = 2 * x
    return x * places


def broadcasts_or_scales(x):
    places = places_of(x)
    if x.size(0) != 1:
        places = places.expand(x.size(0), -1, -1)
    else:
        x = 2 * x
    return x * places


def broadcasts_another_tensor(x):
    places, ones = places_of(x), torch.ones(1, 1, 1)
    if x.size(0) != 1:
        places = ones.expand(x.size(0), -1, -1)
    return x * places


def broadcasts_and_asks_again(x):
    x = broadcasts_unless_equal(x)
    return x.sin() if x.size(0) != 1 else x


def squeezes(x):
    return x * x.sum(-1, keepdim=True).squeeze().ndim


HARMLESS = [broadcasts_unless_equal, broadcasts_if_several, reshapes, normalises_with_the_rows_second]
BRANCHING = [
    *(broadcasts_another_dim, broadcasts_to_more_dims, broadcasts_and_scales, broadcasts_or_scales),
    *(broadcasts_another_tensor, broadcasts_and_asks_again, squeezes),
]


@pytest.mark.parametrize("function", [*HARMLESS, *BRANCHING])
def test_one_row_is_accepted_only_where_the_graph_is_right_for_it(function):
    program = assert_computes_alike(with_function(function), [tokens(3), tokens(1)])
    assert bool(program.find(tokens(1), training=True)) == (function in HARMLESS)


def test_an_example_of_one_row_serves_more_rows():
    program = assert_computes_alike(with_function(broadcasts_unless_equal), [tokens(1), tokens(3)])
    assert program.find(tokens(3), training=True)


def test_a_branch_is_not_judged_by_a_file_that_has_changed(tmp_path):
    file = tmp_path / "changed.py"
    source = "def scaled(x):\n    if x.size(0) != 1:\n        x = {}\n    return x\n"
    file.write_text(source.format("2 * x.expand(x.size(0), -1, -1)"))
    spec = importlib.util.spec_from_file_location("changed", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    file.write_text(source.format("x.expand(x.size(0), -1, -1)"))
    assert not compiled(with_function(module.scaled), "tp1").find(tokens(1), training=True)


def gpt2():
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=VOCAB, n_embd=16, n_layer=2, n_head=4, n_positions=32, **dropout)
    return transformers.GPT2LMHeadModel(config)


class TorchAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize(
    ("build", "plan", "accepted"),
    [
        (llama, "tp2pp2sp", True),
        (gpt2, "tp2pp2", True),
        (partial(LM, attention=TorchAttention), "tp2pp2sp", True),
        (with_function(reshapes), "tp2sp", True),
        (with_function(broadcasts_or_scales), "tp2pp2sp", False),
        (with_function(squeezes), "tp2", False),
    ],
    ids=["llama", "gpt2", "attention", "reshapes", "branch", "squeeze"],
)
def test_micro_batches_of_one_row_train_like_the_original(build, plan, accepted):
    batches = token_batches(rows=2, lengths=(9, 14))
    if not accepted:  # The reference is then the mean over single rows, which needs equal counts of labels.
        batches = [batch | {"labels": batch["labels"].clamp(min=0)} for batch in batches]
    program = assert_trains_alike(build, plan, batches, micro_rows=1, pooled=not accepted)
    assert bool(program.find(tokens(1), training=True)) == accepted
    assert bool(program.find(tokens(1), training=False)) == accepted


@pytest.fixture
def logged():
    """The records that reach the logger "dscc"."""
    handler = BufferingHandler(capacity=100)
    logging.getLogger("dscc").addHandler(handler)
    yield handler.buffer
    logging.getLogger("dscc").removeHandler(handler)


@pytest.mark.parametrize(
    ("build", "batch", "reason"),
    [
        (with_function(squeezes), tokens(1), "input_ids int64[1, 9], labels int64[1, 9], as model.py needs rows != 1"),
        (LM, tokens(2) | {"input_ids": tokens(2)["input_ids"].int()}, "model.py takes inputs like input_ids int64[2"),
    ],
    ids=["size", "dtype"],
)
def test_compiling_again_is_logged_once_with_its_reason(build, batch, reason, logged):
    program = compiled(build, "tp1")
    program.covering(tokens(2)).covering(batch).covering(batch)
    (message,) = (record.getMessage() for record in logged)
    assert "compiled the model again" in message and reason in message


@pytest.mark.parametrize(("function", "files"), [(broadcasts_unless_equal, 1), (squeezes, 2)])
def test_a_saved_module_has_further_code_for_one_row_only_if_it_needs_that(function, files, tmp_path, logged):
    compiled(with_function(function)(), "tp1").save(tmp_path)
    program = dscc.load(tmp_path)
    assert program.find(tokens(1), training=True)
    assert len(program.sources) == files and not logged

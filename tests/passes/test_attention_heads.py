"""A function given to `replace_attention` gives one result under every plan, whatever it does with its heads."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from dscc.runtime.spec.errors import DsccError
from tests.models.tiny import LM, Attention, distances
from tests.support.harness import (
    assert_same_runs,
    compiled,
    noisy,
    run_program,
    sgd_config,
    token_batches,
    train_compiled,
    train_original,
)

SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
grouped = partial(LM, depth=1, attention=partial(Attention, 4, 2))


def plain(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    return F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, scale=scale)


def capped(q, k, v, **_):
    scores = (q @ k.mT).tanh()
    return torch.zeros(q.shape) + scores.masked_fill(distances(scores) < 0, -torch.inf).softmax(-1) @ v


def biased(q, k, v, slopes):
    apart = distances(k.mT)
    bias = (-slopes.to(q.device)[:, None, None] * apart).masked_fill(apart < 0, -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, bias)


def alibi(q, k, v, **_):
    return biased(q, k, v, 2 ** (-8 * torch.arange(1, q.size(1) + 1) / q.size(1)))


def flash_alibi(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.size(2) // x.size(2), 1) for x in (q, k, v))
    return alibi(q, k, v).transpose(1, 2)


def far_windows(q, k, v, **_):
    apart, reach = distances(k.mT), 1000 * torch.arange(1, q.size(1) + 1)
    return F.scaled_dot_product_attention(q, k, v, (apart >= 0) & (apart < reach[:, None, None]))


def needs_another_machine(q, k, v, **_):
    raise RuntimeError("no such device")


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, alibi_slopes=None):
    raise RuntimeError("no such device")


flash_attn_func.__module__ = "flash_attn.flash_attn_interface"

NEED_ALL_HEADS = {
    "slopes by count": alibi,
    "as flash-attn": flash_alibi,
    "a value for each head": lambda q, k, v, **_: biased(q, k, v, SLOPES),
    "the first values": lambda q, k, v, **_: biased(q, k, v, SLOPES[: q.size(1)]),
    "scaled by count": lambda q, k, v, **options: plain(q, k, v, **options) / q.size(1),
    "mixing": lambda q, k, v, **options: plain(q, k, v - v.mean(1, keepdim=True), **options),
    "a neighbour's keys": lambda q, k, v, **options: plain(q, k.roll(1, 1), v, **options),
    "windows beyond the example": far_windows,
    "untried": needs_another_machine,
    "flash-attn with slopes": partial(flash_attn_func, alibi_slopes=SLOPES),
}


def on(kernel):
    return lambda sch: sch.replace_attention(impl=kernel)


def splits_heads(kernel):
    program = compiled(grouped, "tp2", schedule=on(kernel))
    whole = any("on all heads" in note for note in program.notes)
    return not whole and all(x.assignment for x in program.manifest.parameters if x.name.endswith("attention.q.weight"))


@pytest.mark.parametrize("kernel", NEED_ALL_HEADS.values(), ids=NEED_ALL_HEADS)
def test_a_kernel_that_minds_its_heads_gets_all_of_them(kernel):
    assert not splits_heads(kernel)


@pytest.mark.parametrize("kernel", [plain, capped, flash_attn_func])
def test_any_other_runs_on_a_ranks_heads(kernel):
    assert splits_heads(kernel)


class WithAlibi(Attention):
    def attend(self, q, k, v):
        return alibi(q, k, v)


def test_alibi_trains_alike_on_two_ranks():
    batches, model = token_batches(4, (9, 14)), noisy(partial(LM, depth=1, attention=partial(WithAlibi, 4, 2)))
    start = {name: value.clone() for name, value in model.state_dict().items()}
    job = partial(train_compiled, batches=batches, config=sgd_config(4), weights=start)
    runs = run_program(job, compiled(grouped, "tp2", schedule=on(alibi)), grouped)
    assert_same_runs(runs, train_original(model, batches), start)


class Windowed(Attention):
    def masked(self, scores):
        return super().masked(scores).masked_fill(distances(scores) > 3, -torch.inf)


def test_sdpa_does_not_stand_in_for_a_kernel_that_computes_something_else():
    with pytest.raises(DsccError, match=r"(?s)may need a mask.*flash_alibi computes something else"):
        compiled(partial(LM, depth=1, attention=Windowed), "tp1", schedule=on(flash_alibi))

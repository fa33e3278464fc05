"""What is learnt of a function given to `replace_attention` holds at the lengths at which it is relied on."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from dscc.runtime.spec.errors import DsccError
from tests.models.tiny import LM, Attention, distances
from tests.passes.test_attention_heads import Windowed, grouped, on, plain, splits_heads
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

masked = partial(LM, depth=1, attention=Windowed)


def within(window, q, k, v):
    apart = distances(k.mT)
    return F.scaled_dot_product_attention(q, k, v, (apart >= 0) & (apart < window))


def by_count(each):
    return lambda q, k, v, **_: within(each * q.size(1), q, k, v)


def flash(window):
    def kernel(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return (within(window, q, k, v) if causal else plain(q, k, v)).transpose(1, 2)

    return kernel


def rows(length):
    return dict.fromkeys(("input_ids", "labels"), torch.ones(2, length, dtype=torch.long))


def on_all_heads(program):
    return any("on all heads" in note for note in program.notes)


def only_when_long(q, k, v, **options):
    return plain(q, k, v, **options) / (q.size(1) if q.size(2) > 500 else 1)


@pytest.mark.parametrize("kernel", [by_count(16), by_count(1000), only_when_long])
def test_a_kernel_that_minds_its_heads_only_in_long_rows_gets_all_of_them(kernel):
    assert not splits_heads(kernel)


def test_one_window_for_all_heads_runs_on_a_ranks_heads():
    assert splits_heads(lambda q, k, v, **_: within(32, q, k, v))


@pytest.mark.parametrize("window", [32, 1023])
def test_sdpa_does_not_stand_in_for_a_window_beyond_the_example(window):
    with pytest.raises(DsccError, match="computes something else"):
        compiled(masked, "tp1", schedule=on(flash(window)))


def test_a_batch_beyond_the_trial_has_the_kernel_tried_again():
    program = compiled(masked, "tp1", schedule=on(flash(1050)))
    assert program.find(rows(1024), training=True)
    with pytest.raises(DsccError, match="computes something else"):
        program.covering(rows(1100))
    program = compiled(grouped, "tp2", schedule=on(by_count(1050)))
    assert not on_all_heads(program) and on_all_heads(program.covering(rows(1100)))
    program = compiled(grouped, "tp2", schedule=on(plain)).covering(rows(1100))
    assert program.find(rows(2048), training=True) and not on_all_heads(program)


def far_window(q, k, v, **_):
    return within(1030 * max(q.size(1) // 2, 1), q, k, v)


class WithFarWindow(Attention):
    def attend(self, q, k, v):
        return far_window(q, k, v)


def test_rows_on_both_sides_of_the_trials_length_train_alike_on_two_ranks():
    batches, model = token_batches(2, (9, 1200)), noisy(partial(LM, depth=1, attention=partial(WithFarWindow, 4, 2)))
    start = {name: value.clone() for name, value in model.state_dict().items()}
    program = compiled(grouped, "tp2", schedule=on(far_window))
    assert not on_all_heads(program)
    job = partial(train_compiled, batches=batches, config=sgd_config(2), weights=start)
    assert_same_runs(run_program(job, program.covering(batches[1]), grouped), train_original(model, batches), start)

"""The sweep over a head's logits, against plain PyTorch."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from dscc.runtime.ops.head import linear_cross_entropy
from dscc.runtime.ops.logits import reduce_logits
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.spec.layout import Assignment
from tests.passes.test_loss import LargestTensor
from tests.runtime.test_sharded_ops import assert_holds_on_ranks, normal, partitions, quick

WIDTHS = 4, 3


@dataclass(frozen=True)
class Case:
    scalings: tuple
    spread: float
    """How large the logits are."""
    bans: bool
    """Whether all but the first two tokens have a logit of -inf."""
    learning: tuple[bool, bool]
    read: tuple[bool, ...]
    """The statistics that get a gradient."""


def scalings(head):
    return st.tuples(st.just(head), st.sampled_from([1.0, 0.3]), st.sampled_from([None, None, 2.0]))


cases = st.builds(
    Case,
    st.tuples(scalings(0), scalings(1), scalings(0)),
    st.sampled_from([1.0, 30.0]),
    st.booleans(),
    st.sampled_from([(True, True), (True, False), (False, True)]),
    st.tuples(*[st.booleans()] * 10),
)


def statistics_of(index):
    products = [("expected_log", *pair) for pair in ((0, 0), (0, 1), (1, 0), (2, 0))]
    return [
        ("logsumexp", 0),
        ("gather", 0, index),
        ("gather", 1, index),
        ("mean", 2),
        ("max", 1),
        ("logsumexp", 3),
        *products,
        ("argmax", 0),
    ]


def unfused(hidden, weights, biases, statistics, scalings):
    logits = []
    for head, scale, cap in scalings:
        z = scale * F.linear(hidden[head], weights[head], biases[head])
        logits.append(z if cap is None else cap * z.tanh())

    def expected_log(z, y):
        log_q = z.log_softmax(-1).clamp(min=-1e30)
        return (logits[y].softmax(-1) * log_q).sum(-1, True)

    rules = {
        "logsumexp": lambda z: z.logsumexp(-1, True),
        "gather": lambda z, index: z.gather(-1, index),
        "mean": lambda z: z.mean(-1, True),
        "max": lambda z: z.max(-1, True).values,
        "argmax": lambda z: z.argmax(-1, True),
        "expected_log": expected_log,
    }
    return tuple(rules[kind](logits[of], *rest) for kind, of, *rest in statistics)


def gradients(results, read, inputs):
    numbered = enumerate(zip(results, read, strict=False))
    terms = [(x * normal(*x.shape, seed=n)).sum() for n, (x, is_read) in numbered if is_read and x.requires_grad]
    return torch.autograd.grad(sum(terms), inputs, materialize_grads=True, retain_graph=True) if terms else ()


def sweep_matches(group, assignment, case, length=7):
    vocab, scalings = assignment.size, case.scalings
    if case.bans or case.spread > 1:  # A cap would undo a ban, or make many logits equal.
        scalings = tuple((head, scale, None) for head, scale, _ in scalings)
    head, scale, cap = scalings[0]
    scalings += ((head, 2 * scale, None) if cap is None else (head, scale, 2 * cap),)
    tensors = [
        [
            normal(*sizes, seed=width + len(sizes)).requires_grad_(learns)
            for sizes in ((2, length, width), (vocab, width), (vocab,))
        ]
        for width, learns in zip(WIDTHS, case.learning, strict=True)
    ]
    inputs = [x for head in tensors for x in head if x.requires_grad]
    banned = torch.zeros(vocab).masked_fill((torch.arange(vocab) > 1) & case.bans, -torch.inf)
    hidden, weights, biases = zip(*((case.spread * x, w, b + banned) for x, w, b in tensors), strict=True)
    statistics = statistics_of(torch.arange(4 * length).view(2, -1, 2) * 7 % vocab)
    want = unfused(hidden, weights, biases, statistics, scalings)

    def local(x):
        return group.sum_grad(x) if group.size > 1 and x.requires_grad else x

    weights, biases = ([group.take(local(x), 0, assignment) for x in each] for each in (weights, biases))
    options = {"scalings": scalings, "group": group, "assignment": assignment}
    got = reduce_logits([*map(local, hidden)], weights, biases, statistics, **options)
    assert [x.requires_grad for x in got] == [x.requires_grad for x in want]
    expected = gradients(want, case.read, inputs)
    # The second backward finds nothing kept.
    torch.testing.assert_close(
        (got, *(gradients(got, case.read, inputs) for _ in range(2))), (want, expected, expected)
    )


def test_split_heads():
    assert_holds_on_ranks(sweep_matches, partitions(), cases)


@quick
@given(st.integers(2, 12), cases)
def test_whole_heads(vocab, case):
    sweep_matches(TensorGroup(), Assignment.even(vocab, 1), case)


@settings(quick, max_examples=3)
@given(cases)
def test_several_chunks(case):
    sweep_matches(TensorGroup(), Assignment.even(6_000, 1), case, length=70)


def head(tokens, vocab=20_000, dtype=torch.float32):
    hidden, weight = (normal(*sizes).to(dtype).requires_grad_() for sizes in ((tokens, 8), (vocab, 8)))
    return hidden, weight, torch.arange(tokens)[:, None] * 7 % vocab


def log_probs_beside_others(hidden, weight, index):
    statistics = [("gather", 0, index), ("logsumexp", 0), ("expected_log", 0, 0), ("argmax", 0)]
    logit, logsumexp, *_ = reduce_logits([hidden], [weight], [None], statistics)
    return logit - logsumexp


def negative_cross_entropy(hidden, weight, index):
    return -linear_cross_entropy(hidden, weight, None, index[:, 0], per_token=True)


@pytest.mark.parametrize("log_probs", [log_probs_beside_others, negative_cross_entropy])
@pytest.mark.parametrize(("tokens", "matmuls"), [(100, 3), (600, 4)])
def test_logits_are_kept_if_they_fit_in_a_chunk_and_are_never_larger(log_probs, tokens, matmuls):
    hidden, weight, index = head(tokens)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter, LargestTensor() as largest:
        log_probs(hidden, weight, index).square().sum().backward()
    assert counter.get_total_flops() == matmuls * 2 * tokens * weight.numel()
    assert largest.elements <= 128 * len(weight)


@pytest.mark.parametrize("tokens", [100, 300])
def test_bf16_is_reduced_in_fp32(tokens):
    hidden, weight, index = head(tokens, dtype=torch.bfloat16)
    got = log_probs_beside_others(hidden, weight, index)
    want = F.linear(hidden, weight).float().log_softmax(-1).gather(1, index)
    torch.testing.assert_close(got, want)
    for ours, theirs in zip(*(gradients([x], [True], (hidden, weight)) for x in (got, want)), strict=True):
        assert (ours - theirs).float().norm() < 1e-2 * theirs.float().norm()


def test_no_tokens():
    hidden, weight, index = head(0, vocab=5)
    log_probs_beside_others(hidden, weight, index).sum().backward()
    assert hidden.grad.shape == hidden.shape and not weight.grad.any()


@pytest.mark.parametrize("index", [-100, 10])
@pytest.mark.parametrize("rank", [0, 1])
def test_an_index_outside_the_vocabulary_fails_on_every_rank(index, rank):
    options = {"group": TensorGroup(rank, 2), "assignment": Assignment.even(10, 2)}
    with pytest.raises(RuntimeError, match="out of bounds"):
        reduce_logits([normal(1, 4)], [normal(5, 4)], [None], [("gather", 0, torch.tensor([[index]]))], **options)

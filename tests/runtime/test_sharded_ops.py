"""Sharded ops against the unsplit ones. Hypothesis draws the cases, and one launch of real ranks runs them all."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from dscc.passes.sharding.needs import through_reshape
from dscc.runtime.ops.head import linear_cross_entropy
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.spec.layout import Assignment
from dscc.runtime.tensors.parts import select
from tests.support.harness import run_ranks

RANKS = 3
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-9)


@st.composite
def assignments(draw, size=None):
    """Any indices for each rank, but at least one."""
    size = size or draw(st.integers(1, 9))
    held = draw(st.lists(st.sets(st.integers(0, size - 1), min_size=1), min_size=RANKS, max_size=RANKS))
    return Assignment.of(np.isin(np.arange(size), list(indices)) for indices in held)


@st.composite
def partitions(draw):
    """One run for each rank, in order."""
    ends = np.cumsum(draw(st.lists(st.integers(1, 5), min_size=RANKS, max_size=RANKS))).tolist()
    return Assignment(ends[-1], tuple((run,) for run in pairwise([0, *ends])))


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def along(dim, size):
    return (*(2, 3)[:dim], size, *(2, 3)[dim:])


def gradients(result, *inputs):
    """The gradients of a sum that gives each element of `result` another weight."""
    return torch.autograd.grad((result * normal(*result.shape, seed=99)).sum(), inputs)


def drawn(strategy):
    cases = []

    @quick
    @given(strategy)
    def collect(case):
        cases.append(case)

    collect()
    return cases


def check_each(check, cases):
    dist.init_process_group("gloo")
    group = TensorGroup(dist.get_rank(), RANKS, dist.group.WORLD)
    for case in cases:
        try:
            check(group, *case)
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from error
    return len(cases)


def assert_holds_on_ranks(check, *strategies):
    cases = drawn(st.tuples(*strategies))
    assert run_ranks(partial(check_each, check, cases), RANKS) == [len(cases)] * RANKS


def columns_then_rows(group, assignment):
    x, up, down = (normal(*shape).requires_grad_() for shape in [(5, 4), (assignment.size, 4), (4, assignment.size)])
    hidden = F.linear(group.sum_grad(x), group.take(up, 0, assignment)).tanh()
    got, want = group.sum(F.linear(hidden, group.take(down, 1, assignment))), F.linear(F.linear(x, up).tanh(), down)
    assert_close(got, want)
    (got_x, got_up), (want_x, want_up) = gradients(got, x, up), gradients(want, x, up)
    assert_close((got_x, group.take(got_up, 0, assignment)), (want_x, group.take(want_up, 0, assignment)))


def gather_undoes_take(group, assignment, dim):
    x = normal(*along(dim, assignment.size)).requires_grad_()
    got = group.gather(group.take(group.sum_grad(x), dim, assignment), dim, assignment)
    assert_close((got, gradients(got, x)), (x, gradients(x, x)))


def holders_sum_their_gradients(group, assignment, dim):
    whole = normal(*along(dim, assignment.size)).requires_grad_()
    held = group.take(whole, dim, assignment).detach().requires_grad_()
    (got,) = gradients(group.sum_shared_grad(held, dim, assignment), held)
    want = sum(gradients(select(whole, {dim: runs}), whole)[0] for runs in assignment.runs)
    assert_close(got, group.take(want, dim, assignment))


def lookups_add_up(group, assignment, padding):
    table, ids = normal(assignment.size, 4).requires_grad_(), torch.arange(2 * assignment.size).view(2, -1) // 2
    rows = group.take(table, 0, assignment).detach().requires_grad_()
    got, want = group.sum(group.embed(ids, rows, assignment, padding)), F.embedding(ids, table, padding)
    assert_close((got, *gradients(got, rows)), (want, group.take(*gradients(want, table), 0, assignment)))


@pytest.mark.parametrize(
    ("check", "strategies"),
    [
        (columns_then_rows, [partitions()]),
        (gather_undoes_take, [partitions(), st.integers(0, 2)]),
        (holders_sum_their_gradients, [assignments(), st.integers(0, 2)]),
        (lookups_add_up, [partitions(), st.none() | st.integers(0, RANKS - 1)]),
    ],
)
def test_a_collective_and_its_backward(check, strategies):
    assert_holds_on_ranks(check, *strategies)


@dataclass(frozen=True)
class Head:
    bias: bool
    class_weights: bool
    spread: float
    """How large the logits are."""
    options: dict


heads = st.builds(
    Head,
    st.booleans(),
    st.booleans(),
    st.sampled_from([1.0, 300.0]),
    st.fixed_dictionaries(
        {
            "ignore_index": st.sampled_from([-100, -1, 1]),
            "smoothing": st.sampled_from([0.0, 0.1, 1.0]),
            "scale": st.sampled_from([1.0, 0.3, -2.0]),
            "cap": st.sampled_from([None, 2.0]),
            "per_token": st.booleans(),
        }
    ),
)


def unfused(hidden, weight, bias, target, class_weights, *, ignore_index, smoothing, scale, cap, per_token):
    logits = scale * F.linear(hidden, weight, bias)
    logits = logits if cap is None else cap * logits.tanh()
    options = {"ignore_index": ignore_index, "label_smoothing": smoothing, "reduction": "none" if per_token else "sum"}
    return F.cross_entropy(logits.transpose(1, 2), target, class_weights, **options)


def head_matches(group, assignment, head, length=7):
    hidden, weight, bias = (
        normal(*shape).requires_grad_() for shape in [(2, length, 4), (assignment.size, 4), (assignment.size,)]
    )
    target = torch.arange(2 * length).view(2, -1) * 7 % assignment.size
    target[:, ::3] = head.options["ignore_index"]
    class_weights = normal(assignment.size).abs() if head.class_weights else None
    want = unfused(head.spread * hidden, weight, bias if head.bias else None, target, class_weights, **head.options)
    local = (group.sum_grad(x) if group.size > 1 else x for x in (hidden, weight, bias))
    x, rows, offsets = next(local), *(group.take(whole, 0, assignment) for whole in local)
    arguments = head.spread * x, rows, offsets if head.bias else None, target, class_weights
    got = linear_cross_entropy(*arguments, group=group, assignment=assignment, **head.options)
    inputs = (hidden, weight, bias)[: 2 + head.bias]
    assert_close((got, gradients(got, *inputs)), (want, gradients(want, *inputs)))


def test_the_split_head_with_every_option():
    assert_holds_on_ranks(head_matches, partitions(), heads)


@quick
@given(st.integers(2, 12), heads)
def test_the_whole_head_with_every_option(vocab, head):
    head_matches(TensorGroup(), Assignment.even(vocab, 1), head)


@settings(quick, max_examples=4)
@given(heads)
def test_the_head_in_several_chunks(head):
    head_matches(TensorGroup(), Assignment.even(17_000, 1), head, length=70)


@quick
@given(assignments(), st.integers(0, RANKS - 1), st.integers(1, 3))
def test_take_each_takes_from_every_block(assignment, rank, repeats):
    x = normal(2, repeats * assignment.size)
    assert torch.equal(
        TensorGroup(rank, RANKS).take_each(x, 1, assignment, repeats), x[:, np.tile(assignment.mask[rank], repeats)]
    )


@quick
@given(st.integers(0, 50), st.integers(1, 9))
def test_an_even_deal_gives_out_every_index_once(size, ranks):
    assignment = Assignment.even(size, ranks)
    assert [index for runs in assignment.runs for run in runs for index in range(*run)] == list(range(size))
    assert max(assignment.counts) - min(assignment.counts) <= 1


@quick
@given(assignments())
def test_each_held_index_has_one_owner_who_finds_it(assignment):
    assert Assignment.of(assignment.mask) == assignment
    assert assignment.owned.mask.sum(0).tolist() == assignment.mask.any(0).tolist()
    assert assignment.overlaps == (assignment.mask.sum(0) > 1).any()
    whole = torch.arange(assignment.size)
    for held, owned, local in zip(
        assignment.runs, assignment.owned.runs, assignment.owned.within(assignment).runs, strict=True
    ):
        assert torch.equal(select(select(whole, {0: held}), {0: local}), select(whole, {0: owned}))


@st.composite
def reshapes(draw):
    """Two shapes of as many elements, and what the ranks need of the second."""
    factors = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))

    def shape():
        order, cuts = draw(st.permutations(factors)), draw(st.sets(st.integers(1, len(factors))))
        return tuple(math.prod(order[start:stop]) for start, stop in pairwise(sorted({0, *cuts, len(factors)})))

    before, after = shape(), shape()
    return before, after, tuple(draw(st.none() | assignments(size)) for size in after)


def part(x, need, rank):
    for dim, assignment in enumerate(need):
        x = select(x, {dim: assignment.runs[rank]} if assignment else {})
    return x


@settings(quick, max_examples=200)
@given(reshapes())
def test_a_rank_can_reshape_its_own_part(case):
    before, after, need = case
    gives, takes = through_reshape(before, after, need, RANKS)
    x = torch.arange(math.prod(before))
    for rank in range(RANKS):
        result = part(x.view(after), gives, rank)
        assert torch.equal(part(x.view(before), takes, rank).flatten(), result.flatten())
        assert set(part(x.view(after), need, rank).flatten().tolist()) <= set(result.flatten().tolist())

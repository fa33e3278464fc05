"""`--mix` gives each source its share of the tokens, in an order that can be entered at any place."""

import pickle
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from dscc.runtime.data.reading.choices import parse_mix
from dscc.runtime.data.shares import Turns
from dscc.runtime.spec.errors import DsccError
from tests.runtime.data.test_data import SHIFTED, X, in_a_folder, lines, opened  # noqa: F401
from tests.runtime.data.test_token_files import array, megatron

pytestmark = pytest.mark.quick


def errors(counts):
    """The most turns by which a source is off its share: in a stretch from the start, and in any stretch."""
    turns, places = Turns.of(counts), np.arange(2 * sum(counts) + 1)
    had = np.array([[turns.before(place, source) for place in places] for source in range(len(counts))])
    off = had * sum(counts) - np.outer(counts, places)
    return abs(off).max() / sum(counts), np.ptp(off, axis=1).max() / sum(counts)


def test_each_stretch_is_near_the_shares():
    rng = random.Random(0)
    pairs = [(rng.randrange(1, 99), rng.randrange(1, 99)) for _ in range(20)]
    for counts in [*pairs, (7, 3), (1, 1, 1), (3, 2, 1), (5, 3, 2), (6, 3, 1), (7, 2, 1), (4, 3, 2, 1)]:
        assert errors(counts)[1] <= 1, counts
    for _ in range(20):
        from_start, anywhere = errors([rng.randrange(1, 60) for _ in range(rng.randrange(3, 9))])
        assert from_start <= 1 and anywhere < 2


def is_possible(counts, bound):
    """Whether any order keeps each stretch within `bound` turns of the shares, by trying all."""
    period, zeros = sum(counts), (0,) * len(counts)
    states = {(zeros, zeros, zeros)}
    for _ in range(3 * period):
        steps = ((state, source) for state in states for source in range(len(counts)))
        states = set()
        for (ahead, least, most), source in steps:
            ahead = tuple(x - counts[n] + period * (n == source) for n, x in enumerate(ahead))
            least, most = tuple(map(min, least, ahead)), tuple(map(max, most, ahead))
            if all((high - low) / period <= bound for low, high in zip(least, most, strict=True)):
                states.add((ahead, least, most))
    return bool(states)


def test_no_order_is_nearer_to_the_shares():
    tenths = [(a, b, 10 - a - b) for a in range(1, 9) for b in range(1, 10 - a)]
    for counts in [*tenths, (9, 7, 4), (15, 4, 1), (8, 5, 4, 3)]:
        assert not is_possible(counts, errors(counts)[1] - 0.001), counts
    assert errors((9, 7, 4))[1] == 1.15 and is_possible((9, 7, 4), 1.15)
    assert errors((670, 150, 45, 45, 45, 25, 20))[1] < 1.35


def test_the_turns_are_those_of_stored_runs():
    assert Turns.of([7, 3]).sources.tolist() == [0, 1, 0, 0, 0, 1, 0, 0, 1, 0]
    assert Turns.of([5, 3, 2]).sources.tolist() == [0, 1, 0, 2, 0, 1, 0, 2, 1, 0]


def three_sources():
    """In rows of two tokens they have 50, 4 and 20, and a token's hundreds tell its source."""
    return array("web/0.npy", range(100)), array("code/0.npy", range(100, 108)), lines({"ids": [*range(200, 240)]})


def test_sources_go_through_their_own_epochs_alike_under_every_plan():
    batches = opened(three_sources(), length=2, mix=(0.5, 0.3, 0.2)).batches
    firsts = batches.take(0, 100)["input_ids"][:, 0].tolist()
    web, code, rest = ([token for token in firsts if token // 100 == source] for source in range(3))
    assert sorted(web) == [*range(0, 100, 2)] != web and sorted(rest) == [*range(200, 240, 2)]
    epochs = [tuple(code[start : start + 4]) for start in range(0, 28, 4)]
    assert {tuple(sorted(epoch)) for epoch in epochs} == {(100, 102, 104, 106)} and len(set(epochs)) > 1
    assert batches.order.epochs(100, 0) == {"web/0.npy": 1, "code/0.npy": 7.5, "data.jsonl": 1}
    again = pickle.loads(pickle.dumps(opened(three_sources(), length=2, mix=(5, 3, 2)).batches))
    assert again.rows.identity == batches.rows.identity
    for dp, rows in [(1, 4), (2, 3), (3, 1)]:
        shares = (again.share(37, 12, dp_rank=rank, dp_size=dp, rows=rows) for rank in range(dp))
        assert torch.cat([micro["input_ids"][:, 0] for share in shares for micro in share]).tolist() == firsts[37:49]
    assert opened(three_sources(), length=2, mix=(5, 2, 3)).batches.rows.identity != batches.rows.identity


def test_rows_are_held_out_of_each_source_by_its_share():
    batches = replace(opened(three_sources(), length=2, mix=(5, 3, 2)).batches, held_out=10)
    (held,) = (micro["input_ids"][:, 0].tolist() for micro in batches.held_out_share(dp_rank=0, dp_size=1, rows=10))
    assert Counter(token // 100 for token in held) == {0: 5, 1: 3, 2: 2}
    trained = set(batches.take(0, 200)["input_ids"][:, 0].tolist())
    assert not trained & set(held) and len(trained) + len(held) == 74
    assert (batches.order.used_up_by(10), batches.order.used_up_by(12)) == (None, "code/0.npy")


@pytest.mark.parametrize("pack", [False, True])
def test_examples_and_documents_are_weighed_by_their_tokens(pack):
    examples = lines(*({"input_ids": [200, 201, 202 + n], "labels": [X, X, 202 + n]} for n in range(6)))
    documents = megatron("web", np.arange(1, 91).reshape(10, 9).tolist())
    batch = opened((documents, examples), SHIFTED, 8, pack=pack, mix=(1, 3)).batches.take(0, 156)
    is_example = batch["idx"][:, 0] == 200
    of_examples, of_documents = 2 * int(is_example.sum()), 8 * int((~is_example).sum())
    assert of_examples / (of_examples + of_documents) == pytest.approx(0.75, abs=0.005)
    assert {tuple(row[:3]) for row in batch["targets"][is_example].tolist()} == {(X, 202 + n, X) for n in range(6)}
    assert torch.equal(batch["targets"][~is_example], batch["idx"][~is_example] + 1)


def test_weights_are_read_as_people_write_them_or_refused():
    assert [parse_mix(text) for text in ("7,3", " 7.0, 3 ", "7 3", "7%,3%", "7e0,3")] == [(7, 3)] * 5
    for text in ("", "7:3", "7,,3", "web,3", "7,0", "7,-3", "nan,1", "inf,1"):
        with pytest.raises(DsccError, match="give a number above 0 for each --data"):
            parse_mix(text)
    with pytest.raises(DsccError, match=r"gives code/0\.npy less than one row in 100,000"):
        opened(three_sources(), length=2, mix=(1, 1e-9, 1))
    with pytest.raises(DsccError, match=r"code/0\.npy has 8 tokens, and one row needs 9"):
        opened(three_sources(), length=9, mix=(1, 1, 1))

"""Which examples `--pack` puts together, and what their lengths make of a micro-batch."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from dscc.runtime.data.lengths import Lengths
from dscc.runtime.data.packing import GRID, pack
from dscc.runtime.spec.errors import DsccError
from tests.runtime.data.test_data import CAUSAL, SHIFTED, X, in_a_folder, lines, opened  # noqa: F401

pytestmark = pytest.mark.quick


def test_rows_are_nearly_full_and_hold_each_example_once_with_little_padding():
    sizes = np.random.default_rng(0).lognormal(5, 1, 20_000).clip(1, 2048).astype(np.int64)
    members, starts = pack(sizes, 2048)
    assert sorted(members) == list(range(len(sizes)))
    rows = [sizes[members[start:end]] for start, end in pairwise(starts)]
    assert all(row.sum() <= 2048 and len(row) * row.max() <= GRID * 2048 for row in rows)
    assert sizes.sum() > 0.98 * 2048 * len(rows)


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        (CAUSAL, [[1, 2, 3, 4], [5, 6, 7], [8, 9], [11, 12]]),
        (SHIFTED, [[2, 3, 4, 5], [6, 7], [9], [12]]),
    ],
)
def test_documents_stay_apart_and_a_long_one_is_split(format, expected):
    documents = [1, 2, 3, 4, 5, 6, 7], [8, 9], [10], [11, 12]
    data = opened(lines(*({"input_ids": ids} for ids in documents)), format, 4, pack=True)
    labels = data.batches.take(0, data.batches.rows.count)[format.labels].tolist()
    assert sorted([label for label in row if label != X] for row in labels) == expected
    assert data.batches.amount(0, data.batches.rows.count) == (4, sum(map(len, expected)))
    assert data.notes[0].startswith("1 of the documents") and "are left out" in data.notes[0]


def test_the_same_tokens_in_other_documents_are_other_data():
    splits = ([[1, 2, 3], [4, 5]], [[1, 2], [3, 4, 5]])
    files = [lines(*({"input_ids": ids} for ids in split), name=f"{len(split[0])}.jsonl") for split in splits]
    first, second = (opened(file, pack=True).batches for file in files)
    assert [1, 2, 3] in first.take(0, 2)["labels"].tolist() and [3, 4, 5] in second.take(0, 2)["labels"].tolist()
    assert first.rows.identity != second.rows.identity


def test_what_cannot_be_packed_is_refused():
    with pytest.raises(DsccError, match="synthetic tokens have none"):
        opened("random", pack=True)
    with pytest.raises(DsccError, match="keep the padding out of its loss"):
        opened(lines({"input_ids": [1, 2, 3]}), replace(CAUSAL, labels=None), pack=True)


@pytest.mark.parametrize("packs", [False, True])
def test_the_mean_and_the_largest_micro_batch_are_those_that_training_meets(packs):
    sizes = np.random.default_rng(0).lognormal(2.5, 0.7, 400).clip(4, 90).astype(int).tolist()
    file = lines(*({"input_ids": [1] * size, "loss_mask": [0] * (size - 3) + [1] * 3} for size in sizes))
    batches = opened(file, CAUSAL, 96, pack=packs).batches
    steps = (batches.share(position, 4, dp_rank=0, dp_size=1, rows=2) for position in range(0, 400, 4))
    met = [(x["labels"].numel(), x["attention_mask"].sum(), (x["labels"] != X).sum()) for step in steps for x in step]
    lengths = Lengths(batches.rows, 4)
    mean, largest = ([x.rows * x.length, x.tokens, x.labelled] for x in (lengths.mean(2), lengths.largest(2)))
    assert mean == pytest.approx(np.mean(met, 0), rel=0.1)
    assert (np.max(met, 0) <= largest).all()

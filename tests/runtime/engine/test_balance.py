"""How a step's rows are regrouped. tests/passes/test_tokens.py trains with it."""

from random import Random

import pytest
import torch

from dscc.runtime.engine.balance import Bundle, Entry, Load, Origin, regrouped


def step(*ranks, length=lambda rank, number: 8, filler=None):
    """Each rank has micro-batches, and each of those the costs of its rows. A tuple of rows stays together."""

    def load(rank, number, costs):
        groups, rows = [cost if isinstance(cost, tuple) else (cost,) for cost in costs], iter(range(100))
        entries = (Entry("ids", torch.int64, (length(rank, number),), filler),)
        origins = (tuple(Origin(rank, number, next(rows)) for _ in group) for group in groups)
        return Load(tuple(Bundle(own, sum(group), entries) for own, group in zip(origins, groups, strict=True)))

    return [[load(rank, number, costs) for number, costs in enumerate(own)] for rank, own in enumerate(ranks)]


def costs(plan):
    return [[load.cost for load in loads] for loads in plan]


def test_long_rows_are_paired_with_short_ones():
    assert costs(regrouped(step([[9, 8], [7, 6]], [[1, 2], [3, 4]]))) == [[10, 10], [10, 10]]


def test_an_even_step_is_left_alone():
    assert regrouped(step([[9, 1], [5, 5]], [[8, 2], [6, 4]])) is None


def test_rows_that_share_a_prefix_stay_together():
    assert costs(regrouped(step([[(9, 1), (8, 1)]], [[(2, 1), (1, 1)]]))) == [[12], [12]]


@pytest.mark.parametrize(("filler", "expected"), [(None, [[17, 3], [13, 7]]), (0, [[10, 10], [10, 10]])])
def test_micro_batches_of_other_lengths_move_whole_unless_rows_may_be_padded(filler, expected):
    given = step([[9, 8], [7, 6]], [[1, 2], [3, 4]], length=lambda rank, number: 2 * rank + number, filler=filler)
    assert costs(regrouped(given)) == expected


def test_every_row_runs_once_in_a_micro_batch_of_its_own_shape():
    random, moved = Random(0), 0
    for _ in range(200):

        def bundle():
            return tuple(random.randint(0, 30) for _ in range(random.choice([1, 1, 2, 3])))

        ranks = [
            [[bundle() for _ in range(random.randint(1, 4))] for _ in range(3)] for _ in range(random.randint(1, 4))
        ]
        before = step(*ranks, length=lambda rank, number: random.choice([8, 8, 9]))
        after = regrouped(before) or before
        moved += after is not before
        rows, shapes = (
            [sorted(item for loads in plan for load in loads for item in of(load)) for plan in (before, after)]
            for of in (
                lambda load: [(row, load.bundles[0].entries) for row in load.rows],
                lambda load: [(len(load.rows), load.bundles[-1].entries)],
            )
        )
        assert rows[0] == rows[1] and shapes[0] == shapes[1]
        assert [len(loads) for loads in after] == [3] * len(ranks)
        assert max(map(sum, costs(after))) <= max(map(sum, costs(before)))
    assert moved > 100

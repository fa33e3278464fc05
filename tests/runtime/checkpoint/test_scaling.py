"""Loading and exporting a checkpoint take work in proportion to its tensors."""

import sys
from functools import partial

import torch
from torch import nn

import dscc
from dscc.commands.export import run as export
from tests.models.tiny import LM, WIDTH
from tests.support.harness import compiled, run_ranks, sgd_config, tokens

SIZES = (1, 20, 40, 60)
"""The first only warms up the imports and the caches."""


class Shifted(LM):
    def __init__(self, tensors):
        super().__init__(0)
        self.shifts = nn.ParameterList(torch.zeros(WIDTH) for _ in range(tensors))

    def body(self, x):
        return x + torch.stack([*self.shifts]).sum(0)


def operations(action):
    """The lines of Python that `action` runs in this thread."""
    count, outer = 0, sys.gettrace()

    def note(frame, event, argument):
        nonlocal count
        count += 1
        return note

    sys.settrace(note)
    try:
        action()
    finally:
        sys.settrace(outer)
    return count


def counts_by_size(folder):
    counts = []
    for size in SIZES:
        config = sgd_config(2, optimizer={"type": "AdamW"})
        engine, run = dscc.initialize(compiled(Shifted(size), "tp1"), config=config), folder / f"run-{size}"
        engine.train_batch([tokens(2)])
        engine.save_checkpoint(run)
        load, write = partial(engine.load_checkpoint, run), partial(export.run, run, folder / str(size), None, False)
        counts.append((operations(load), operations(write)))
    return counts[1:]


def test_each_tensor_adds_the_same_work_to_a_load_and_to_an_export(tmp_path):
    (counts,) = run_ranks(partial(counts_by_size, tmp_path), 1)
    for small, middle, large in zip(*counts, strict=True):
        assert 0 < large - middle < 1.01 * (middle - small), counts

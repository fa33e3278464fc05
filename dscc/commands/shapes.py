"""Fits a program and its data to each other before launch, so that no step has to compile."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from dscc.runtime.data.batches import Batches
from dscc.runtime.data.packing import Packed
from dscc.runtime.data.rows import Padded
from dscc.runtime.engine.program import Program
from dscc.runtime.spec.errors import DsccError

_SPARE, _SHORT = 1.5, 128
"""Code is compiled for a length only if it would be padded to more than so many times itself, and past `_SHORT`."""


def fitted_for_training(program: Program, batches: Batches, micro_batch: int) -> tuple[Program, Batches]:
    """The program with code for every micro-batch, and the batches with only the lengths that it has code for."""
    rows = batches.rows
    if isinstance(rows, Packed):
        program, rows = _fitted_packed(program, rows, micro_batch, training=True)
    elif isinstance(rows, Padded):
        program, rows = _Fitter(program, rows, {micro_batch}, training=True).fitted(rows.possible_sizes())
    else:
        program = program.covering(batches.take(0, micro_batch))
    return program, replace(batches, rows=rows)


def fitted_for_evaluation(program: Program, batches: Batches, micro_batch: int) -> tuple[Program, Batches]:
    """The same for the rows that are held out, of which the last micro-batch may be short."""
    return _evaluating(program, batches, batches.held_out, micro_batch, batches.held_out_indices())


def fitted_for_any_rows(program: Program, batches: Batches, count: int, micro_batch: int) -> tuple[Program, Batches]:
    """The same for evaluating on any `count` of the rows."""
    return _evaluating(program, batches, count, micro_batch, None)


def _evaluating(
    program: Program, batches: Batches, total: int, micro_batch: int, indices: list[int] | None
) -> tuple[Program, Batches]:
    rows = batches.rows
    counts = {min(micro_batch, total), total % micro_batch} - {0}
    if isinstance(rows, Packed):
        program, rows = _fitted_packed(program, rows, max(counts), training=False)
    elif isinstance(rows, Padded):
        sizes = [max(map(rows.size, indices))] if indices else rows.possible_sizes()
        program, rows = _Fitter(program, rows, counts, training=False).fitted(sizes)
    else:
        for count in sorted(counts):
            sample = next(batches.share_of([0] * count, dp_rank=0, dp_size=1, rows=count))
            program = program.covering(sample, training=False)
    return program, replace(batches, rows=rows)


def _fitted_packed(program: Program, rows: Packed, micro_batch: int, *, training: bool) -> tuple[Program, Packed]:
    """The number of examples changes from one micro-batch to the next, as their length does."""
    fewest, most = rows.member_counts()
    counts = range(fewest * (micro_batch if training else 1), most * micro_batch + 1)
    fitter = _Fitter(program, rows.padded, counts[:2], training=training)
    program, padded = fitter.fitted(rows.padded.possible_sizes())
    assert padded.lengths
    if refused := next((count for count in counts if not fitter.accepts(count, padded.lengths[-1])), None):
        raise DsccError(
            f"--pack gives the model any number of rows, and its code for {counts[0]} does not take {refused}",
            "leave --pack out, or do not let forward branch or loop on the number of rows",
        )
    return program, replace(rows, padded=padded)


class _Fitter:
    """Finds the lengths at which a program takes micro-batches with each of some `counts` of examples."""

    def __init__(self, program: Program, rows: Padded, counts: Collection[int], *, training: bool) -> None:
        self._program, self._rows, self._counts, self._training = program, rows, sorted(counts), training
        self._may_compile = True
        row, longer = (rows.of_length(rows.length + more).row(0, 0) for more in (0, 1))
        self._dtypes = {key: x.dtype for key, x in row.items()}
        self._shapes = {
            key: [size if size == other else None for size, other in zip(x.shape, longer[key].shape, strict=True)]
            for key, x in row.items()
        }
        """Of one row, with None for its length."""

    def fitted(self, sizes: Iterable[int]) -> tuple[Program, Padded]:
        """The program, and the rows with a length for each of `sizes`."""
        if self._rows.lengths:
            for length in self._rows.lengths:
                self._compile(length)
            return self._program, self._rows
        longest, *others = sorted(sizes, reverse=True)
        lengths = [self._for_longest(longest)]
        for size in others:
            lengths.append(self._for_shorter(size, lengths[-1]))
        return self._program, replace(self._rows, lengths=tuple(sorted(set(lengths))))

    def accepts(self, count: int, length: int) -> bool:
        shapes = {key: [length if size is None else size for size in shape] for key, shape in self._shapes.items()}
        batch = {key: torch.empty(count, *shapes[key], dtype=x, device="meta") for key, x in self._dtypes.items()}
        return self._program.find(batch, training=self._training) is not None

    def _for_longest(self, size: int) -> int:
        near = _most_for(size)
        if length := self._first_accepted(size, near):
            return length
        try:
            self._compile(size)
        except DsccError:  # The model may take no other length than its example's.
            example = self._program.manifest.training[0].inputs[self._rows.format.ids]
            if length := self._first_accepted(near, example.shape[-1]):
                self._may_compile = False
                return length
            raise
        return size

    def _for_shorter(self, size: int, accepted: int) -> int:
        length = self._first_accepted(size, accepted - 1) or accepted
        if length <= _most_for(size) or not self._may_compile:
            return length
        try:
            self._compile(size)
        except DsccError:  # More padding serves as well.
            self._may_compile = False
            return length
        return size

    def _first_accepted(self, shortest: int, longest: int) -> int | None:
        longest = min(longest, self._rows.format.max_length or longest)
        lengths = range(shortest, longest + 1)
        return next((x for x in lengths if all(self.accepts(count, x) for count in self._counts)), None)

    def _compile(self, length: int) -> None:
        row = self._rows.of_length(length).row(0, 0)
        for count in self._counts:
            batch: dict[str, Tensor] = {key: torch.stack([x] * count) for key, x in row.items()}
            self._program = self._program.covering(batch, training=self._training)


def _most_for(size: int) -> int:
    return max(int(size * _SPARE), _SHORT)

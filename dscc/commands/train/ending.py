"""Where a run of `dscc train` starts and ends, in steps, rows and tokens."""

import math
from fractions import Fraction

from dscc.commands.settings import Saved, Settings
from dscc.commands.source_rows import Data
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.train.loop import masked_places
from dscc.runtime.train.progress import Progress

_COUNTED_ROWS, _READ_ROWS = 2**14, 256
"""How many rows an estimate of the steps goes by: where their lengths are known, and where they must be read."""


def start_of(saved: Saved | None, data: Data) -> Progress:
    if saved is None:
        return Progress()
    if saved.rows is not None:
        return Progress(saved.step, saved.position, saved.rows, saved.tokens, saved.bad_steps)
    amount = data.batches.amount(0, saved.position)
    tokens = amount.tokens if amount else data.length and saved.position * data.length
    return Progress(saved.step, saved.position, saved.position, tokens)


def last_step(settings: Settings, data: Data, batch: int, start: Progress, saved: Saved | None) -> int:
    """The step at which `--epochs` or `--tokens` ends the run. The steps before `start` may have had other sizes."""
    if settings.epochs:
        return start.step + _steps_for_epochs(settings.epochs, data, batch, start)
    assert settings.tokens
    if saved and (saved.options.tokens, saved.options.batch) == (settings.tokens, batch):
        return saved.options.last_step  # A new estimate would move the end of the decay.
    return start.step + _steps_for_tokens(settings.tokens - (start.tokens or 0), data, batch, start.position)


def _steps_for_epochs(epochs: float, data: Data, batch: int, start: Progress) -> int:
    """The rows of `--skip-rows` count as passed. Those of bad steps are made up for, as they are not known ahead."""
    rows = data.batches.epoch_rows
    if rows is None:
        raise DsccError("--epochs needs data that ends, and this may not", "give --data, or --steps")
    end = math.ceil(Fraction(str(epochs)) * rows)  # As floats, 1.1 * 100 is above 110.
    return max(0, math.ceil(Fraction(data.batches.skips.number(end) - start.rows, batch)))


def _steps_for_tokens(tokens: int, data: Data, batch: int, position: int) -> int:
    """Exact for rows of one length, and for a short run. Else it goes by the rows that come next."""
    batches, steps, counted = data.batches, 0, 0
    while counted < tokens and steps * batch < _COUNTED_ROWS and (amount := batches.amount(position, batch)):
        steps, counted, position = steps + 1, counted + amount.tokens, batches.skips.covering(position, batch).stop
    if counted >= tokens:
        return steps
    if steps:
        return math.ceil(Fraction(tokens * steps, counted))
    if not data.length:
        raise DsccError("--tokens needs rows of tokens, and this model's data has none", "give --steps or --epochs")
    in_a_row = data.length - Fraction(masked_places(batches.take(position, _READ_ROWS)), _READ_ROWS)
    return math.ceil(tokens / (max(in_a_row, Fraction(1)) * batch))


def profiled_steps(asked: int | range | None, start: int, end: int, notes: list[str]) -> range:
    """A count leaves out the first step after `start`, which also pays for allocations and kernels, if it can."""
    if asked is None:
        return range(0)
    if isinstance(asked, int):
        first = start + (2 if end - start > asked else 1)
        return range(first, first + asked)
    if asked.start > end:
        raise DsccError(f"--profile starts at step {asked.start}, and the run ends at step {end}", "give earlier steps")
    if asked[-1] <= start:
        notes.append(f"--profile writes no trace, as the run is past step {asked[-1]}")
    return range(max(asked.start, start + 1), asked.stop)

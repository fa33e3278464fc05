"""The rows of `dscc train`: those to train on, and those to evaluate on."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from dscc.commands.feed import open_data, own_data, with_tokenizer
from dscc.commands.settings import EVAL_ROWS, LENGTH, Saved, Settings
from dscc.commands.source_rows import Data
from dscc.commands.train.resuming import correction
from dscc.runtime.data.batches import Batches
from dscc.runtime.data.encoding.tokenizer import BYTES
from dscc.runtime.data.mixture import Joined, Mixture
from dscc.runtime.data.packing import Packed
from dscc.runtime.data.reading.records import SYNTHETIC, Spelling, find
from dscc.runtime.data.rows import Concatenated, Padded, Synthetic
from dscc.runtime.engine.program import Program
from dscc.runtime.spec.errors import DsccError


def trained_on_bytes(program: Program, settings: Settings, saved: Saved) -> bool:
    """A run that recorded no choice of tokenizer took bytes wherever none was known then."""
    if "tokenizer" in saved.settings or program.manifest.recipe.tokens is None:
        return False
    own = _identity(program, settings, saved)
    if own == saved.data:
        return False
    as_bytes = _identity(with_tokenizer(program, BYTES), settings, saved)
    return as_bytes == saved.data or (own is None and as_bytes is not None)


def _identity(program: Program, settings: Settings, saved: Saved) -> str | None:
    """Of the rows to train on. None if they are refused."""
    try:
        return _training_data(program, settings, saved).batches.rows.identity
    except DsccError:
        return None


@dataclass(frozen=True)
class RunData:
    training: Data
    evaluation: Batches | None
    is_stream: bool
    """Whether either is."""


def run_data(program: Program, settings: Settings, saved: Saved | None, notes: list[str]) -> RunData:
    data = _training_data(program, settings, saved)
    batches, most, held = data.batches, settings.eval_rows or EVAL_ROWS, None
    is_stream = data.is_stream
    notes += data.notes
    if settings.eval_data:
        unmixed = replace(settings, mix=None)
        other = _opened(program, settings.eval_data, unmixed, saved, seed=0, usual_length=data.limit or LENGTH)
        held = replace(other.batches, held_out=other.batches.order.rows_up_to(most))
        batches = replace(batches, held_out=saved.held_out if saved else 0)
        notes += other.notes
        is_stream |= other.is_stream
    elif isinstance(batches.rows, Synthetic) and (settings.eval_every or settings.eval_rows):
        held = replace(batches, held_out=most)  # There are so many rows that training meets none of these.
    elif settings.eval_every or settings.eval_rows:
        held = batches = _holding_out(batches, settings.eval_rows, notes)
    checksums = batches.checksums(saved.position if saved else 0)
    note = correction(saved, settings.data, data) if saved else None
    if note:
        notes.append(note)
    elif saved:
        saved.require_same_data(batches.rows.identity, batches.held_out, checksums, settings.out)
    if held:
        _require_readable(held)
    return RunData(replace(data, batches=replace(batches, skips=settings.skips)), held, is_stream)


def _require_readable(held: Batches) -> None:
    """Token files are checked as they are read, and the first evaluation may be hours away."""
    if isinstance(held.rows, Concatenated | Joined | Padded | Packed):
        deque(held.held_out_share(dp_rank=0, dp_size=1, rows=1), maxlen=0)


def _holding_out(batches: Batches, asked: int | None, notes: list[str]) -> Batches:
    """By default a tenth of the rows at most, and in a mixture of each source's."""
    order, way_out = batches.order, "give more data, or --eval-data"
    size = asked or max(1, order.rows_up_to(10 * EVAL_ROWS) // 10)
    if isinstance(order, Mixture):
        if name := order.used_up_by(size):
            raise DsccError(f"cannot hold out {size} rows: the share of {name} would be all that it has", way_out)
    elif (count := order.rows_up_to(size + 1)) <= size:
        raise DsccError(f"cannot hold out {size} of the data's {count} rows", way_out)
    total = batches.epoch_rows
    notes.append(f"{size:,}{f' of {total:,}' if total else ''} rows are held out for evaluation")
    return replace(batches, held_out=size)


def _training_data(program: Program, settings: Settings, saved: Saved | None) -> Data:
    seed = settings.seed or 0
    if not settings.data:
        own = own_data(program, settings.length, seed, usual_length=LENGTH, **_options(settings, saved))
        if own:
            return own
    data = _opened(program, settings.data, settings, saved, seed=seed, usual_length=LENGTH)
    if settings.data:
        return data
    stand_in = "random tokens" if program.manifest.recipe.tokens else "the rows of its example batch"
    note = f"without --data or a dataset() in its file, the model trains on {stand_in}"
    return replace(data, notes=(note, *data.notes))


def _opened(
    program: Program,
    spelling: Spelling | None,
    settings: Settings,
    saved: Saved | None,
    *,
    seed: int,
    usual_length: int,
) -> Data:
    source = found(spelling, saved)
    return open_data(program, source, settings.length, seed, usual_length=usual_length, **_options(settings, saved))


def _options(settings: Settings, saved: Saved | None) -> dict[str, Any]:
    return {
        "templating": settings.templating,
        "resumed": saved is not None,
        "pack": bool(settings.pack),
        "reading": settings.reading,
        "needs_count": bool(settings.epochs),
    }


def found(spelling: Spelling | None, saved: Saved | None) -> Spelling | None:
    """The source that a spelling names for this run, new or resumed. Synthetic tokens have none."""
    return spelling if spelling is None or spelling in SYNTHETIC else find(spelling, resumed=saved is not None)

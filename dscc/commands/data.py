"""`dscc data`: shows rows as training gets them."""

import json
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, islice, takewhile
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from dscc.commands.feed import open_data, own_data, with_tokenizer
from dscc.commands.request import Request
from dscc.commands.settings import LENGTH, Settings
from dscc.commands.source_rows import Data
from dscc.runtime.data.batches import Batches
from dscc.runtime.data.encoding.documents import Documents
from dscc.runtime.data.encoding.tokenizer import BYTES, Templating, is_byte_vocabulary, load_tokenizer, template_source
from dscc.runtime.data.encoding.tokens import IGNORED, Ids
from dscc.runtime.data.mixture import Joined, Mixture
from dscc.runtime.data.packing import Packed
from dscc.runtime.data.reading.records import SYNTHETIC, Source, find
from dscc.runtime.data.rows import Classified, Concatenated, Padded, Rows, Synthetic
from dscc.runtime.data.torch_dataset import ids_and_labels
from dscc.runtime.engine.program import Program
from dscc.runtime.program.folder import is_program
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.token_format import TokenFormat
from dscc.runtime.spec.plan import Plan
from dscc.runtime.spec.terminal import printable, say

_ROWS, _TOKENS_SHOWN = 3, 4096
_LONGEST_LINE = 2**24
"""A longer document, as a whole token file may be, is shown in pieces."""
_OPEN, _CLOSE = "«", "»"


@dataclass(frozen=True)
class Shown:
    ids: Ids
    labels: np.ndarray[Any, Any]


def run(request: Request, settings: Settings, *, rows: int | None, as_json: bool) -> None:
    out = sys.stdout
    with redirect_stdout(sys.stderr if as_json else out):  # The model's file and its libraries may print.
        program = (request if is_program(request.model) else replace(request, plan=Plan.parse("tp1"))).program()
        program = with_tokenizer(program, settings.tokenizer) if settings.tokenizer else program
        data, format = _opened(program, settings)
        for note in data.notes:
            say(f"note: {note}")
        source, is_cut = data.batches.rows, settings.length is not None or bool(settings.mix)
        is_endless = data.batches.epoch_rows is None
        is_cut |= data.is_stream
        usual = None if as_json and not is_endless else _ROWS
        shown = islice(_rows(data.batches, format, is_cut=is_cut), usual if rows is None else rows)
        if as_json:
            for row in shown:
                say(json.dumps(_as_json(row, source)), file=out)
            return
    decoder = _Decoder.of(program, format)
    for number, row in enumerate(shown, 1):
        _show(number, row, decoder, format, source)
    if not is_endless:
        say(*_summary(data, format, is_cut=is_cut))


def _opened(program: Program, settings: Settings) -> tuple[Data, TokenFormat]:
    spelling, chat_template, length = settings.data, settings.chat_template, settings.length
    templating = Templating(None if chat_template is None else template_source(chat_template))
    # Without a length, documents are shown one by one, so they need not fill a row.
    options: dict[str, Any] = {"usual_length": LENGTH, "templating": templating, "must_fill": length is not None}
    source = spelling if spelling is None or spelling in SYNTHETIC else find(spelling)
    reading = settings.reading
    if reading.stream is None and isinstance(source, Source) and source.size is not None:
        reading = replace(reading, stream=False)  # Files are known to end, so their rows can be counted.
    options |= {"pack": bool(settings.pack), "reading": reading}
    data = open_data(program, source, length, 0, **options) if source else own_data(program, length, 0, **options)
    if data is None:
        raise DsccError("there is no data to show", "add --data PATH, or define dataset() in the model's file")
    rows = _unpacked(data.batches.rows)
    format = program.manifest.recipe.tokens
    if isinstance(rows, Padded | Concatenated | Joined | Synthetic):
        format = rows.format
    if format is None:
        raise DsccError(f"dscc data shows rows of tokens, and {program.manifest.model} takes other tensors")
    return data, format


def _unpacked(rows: Rows | Packed) -> Rows:
    return rows.padded if isinstance(rows, Packed) else rows


def _rows(batches: Batches, format: TokenFormat, *, is_cut: bool) -> Iterator[list[Shown]]:
    """In the order of the data. A mixture and a stream have none but that of their first epoch."""
    rows, order = batches.rows, batches.order
    if isinstance(rows, Concatenated) and not is_cut:
        return ([Shown(ids, ids)] for ids in _documents(rows.documents))
    indices: Iterable[int] = range(rows.count)
    if batches.own_order:
        places = takewhile(lambda place: place < (batches.epoch_rows or rows.count), indices)
        indices = (order.trained(place, 0, (batches.seed,)) for place in places)
    return (_row(rows, index, format) for index in indices)


def _documents(documents: Documents) -> Iterator[Ids]:
    for starts, ends in documents.bounds():
        for first, end in zip(starts.tolist(), ends.tolist(), strict=True):
            for start in range(first, end, _LONGEST_LINE):
                yield documents.stream(start, min(_LONGEST_LINE, end - start))


def _row(rows: Rows | Packed, index: int, format: TokenFormat) -> list[Shown]:
    """Its examples, unpadded, and with each label at the place of its own token. Only a packed row has several."""
    if isinstance(rows, Packed):
        return [_example(rows.padded, member) for member in rows.members([index])]
    if isinstance(rows, Padded):
        return [_example(rows, index)]
    if isinstance(rows, Concatenated | Joined):
        ids = np.empty(rows.width, np.int64)
        rows.fill(ids, index)
        return [Shown(ids, ids)]
    row = rows.row(index, 0)
    ids, labels = ids_and_labels(row, format, format.labels or format.ids)
    if format.shift and format.labels:
        ids, labels = np.append(ids, max(labels[-1], 0)), np.insert(labels, 0, IGNORED)
    elif "attention_mask" in row and format.causal:
        ids, labels = (values[row["attention_mask"].bool().numpy()] for values in (ids, labels))
    return [Shown(ids, labels)]


def _example(rows: Padded, index: int) -> Shown:
    ids, labels = rows.examples.example(index)
    return Shown(ids, rows.classes.label(labels) if isinstance(rows, Classified) else labels)


def _as_json(row: list[Shown], rows: Rows | Packed) -> dict[str, Any]:
    if not isinstance(rows, Packed):
        return {"input_ids": row[0].ids.tolist(), "labels": row[0].labels.tolist()}
    return {
        "input_ids": np.hstack([example.ids for example in row]).tolist(),
        "labels": np.hstack([example.labels for example in row]).tolist(),
        "seq_lengths": [len(example.ids) for example in row],
    }


@dataclass(frozen=True)
class _Decoder:
    tokenizer: Any
    is_bytes: bool

    @classmethod
    def of(cls, program: Program, format: TokenFormat) -> "_Decoder":
        name = program.manifest.recipe.tokenizer
        if name is None or name == BYTES:
            return cls(None, name == BYTES or is_byte_vocabulary(format.vocab))
        return cls(load_tokenizer(name), False)

    def text(self, ids: list[int]) -> str:
        if self.tokenizer is not None:
            return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        if self.is_bytes and max(ids, default=0) < 256:
            return bytes(ids).decode(errors="backslashreplace")
        return "".join(f" {token}" for token in ids)

    def after(self, before: list[int], ids: list[int]) -> str:
        """A decoder may drop the space that a text starts with, so it is given some of what comes before."""
        start, whole = self.text(before), self.text(before + ids)
        return whole.removeprefix(start) if whole.startswith(start) else self.text(ids)


def _show(number: int, row: list[Shown], decoder: _Decoder, format: TokenFormat, rows: Rows | Packed) -> None:
    console = Console(soft_wrap=True)
    tokens, labels = _size(row)
    examples = f", {len(row):,} examples" if len(row) > 1 else ""
    console.print(Text(f"row {number}: {tokens:,} tokens, {labels:,} labels{examples}", "bold"))
    for example in row:
        console.print(_marked(example, decoder, format, _unpacked(rows)), end="\n\n")


def _marked(row: Shown, decoder: _Decoder, format: TokenFormat, rows: Rows) -> Text:
    ids, text = row.ids[:_TOKENS_SHOWN].tolist(), Text()
    if format.causal:
        place = 0
        for trained, run in groupby(row.labels[:_TOKENS_SHOWN] != IGNORED):
            end = place + len(list(run))
            words = printable(decoder.after(ids[max(0, place - 4) : place], ids[place:end]))
            text.append(f"{_OPEN}{words}{_CLOSE}" if trained else words, "green" if trained else None)
            place = end
    else:
        label = row.labels.tolist()
        wanted = label if isinstance(rows, Classified) else decoder.text([x for x in label if x != IGNORED])
        text.append(printable(decoder.text(ids)) + "\n").append(printable(f"{_OPEN}{wanted}{_CLOSE}"), "green")
    return text + (" ..." if len(row.ids) > _TOKENS_SHOWN else "")


def _size(row: list[Shown]) -> tuple[int, int]:
    """Its tokens and its labels."""
    return sum(len(x.ids) for x in row), sum(int((x.labels != IGNORED).sum()) for x in row)


def _summary(data: Data, format: TokenFormat, *, is_cut: bool) -> Iterator[str]:
    rows = data.batches.rows
    lengths, labels = _counted(rows, format, is_cut=is_cut)
    tokens = sum(length * count for length, count in lengths.items())
    yield f"{lengths.total():,} rows, {tokens:,} tokens, {labels:,} labels; {_OPEN}these{_CLOSE} are trained"
    least, median, high, higher, most = _percentiles(lengths, [0, 50, 90, 99, 100])
    yield f"tokens in a row: min {least:,}, median {median:,}, 90% {high:,}, 99% {higher:,}, max {most:,}"
    if isinstance(rows, Packed):
        filled = rows.padded.sizes().sum() / (rows.count * rows.length)
        yield f"{rows.padded.count:,} examples fill {filled:.1%} of these rows of {rows.length:,} tokens"
    if isinstance(rows, Concatenated) and not is_cut:
        yield f"these are documents: training joins them into {max(0, rows.count):,} rows of {data.length} tokens"
    if isinstance(order := data.batches.order, Mixture):
        yield from order.described(0)


def _counted(rows: Rows | Packed, format: TokenFormat, *, is_cut: bool) -> tuple[Counter[int], int]:
    """How many rows have each length, and the labels in all."""
    lengths, labels = Counter[int](), 0
    if isinstance(rows, Concatenated) and not is_cut:
        for starts, ends in rows.documents.bounds():
            lengths.update((ends - starts)[ends > starts].tolist())
        return lengths, rows.documents.tokens
    if isinstance(rows, Concatenated | Joined):
        return Counter({rows.width: rows.count}), rows.width * rows.count
    for index in range(rows.count):
        tokens, labelled = _size(_row(rows, index, format))
        lengths[tokens] += 1
        labels += labelled
    return lengths, labels


def _percentiles(counts: Counter[int], percents: list[int]) -> list[int]:
    values = sorted(counts)
    through = list(accumulate(100 * counts[value] for value in values))
    return [values[bisect_left(through, percent * counts.total())] for percent in percents]

"""The rows of CSV and its kin, as spreadsheets save them.

The csv module parses them. Through `datasets`, a text such as `NA` or `007` would become a null or a number.
"""

import ast
import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from dscc.runtime.data.reading.row_limit import lines_within, too_large
from dscc.runtime.spec.errors import DsccError

_TEXTS = {
    *"text content instruction input output response system context system_prompt".split(),
    *"prompt completion chosen rejected".split(),
}
_VALUES = {
    *"messages conversations tools label labels targets weight input_ids tokens ids idx position_ids".split(),
    *"conversation functions history chat_template_kwargs".split(),
    *"attention_mask loss_mask assistant_masks completion_mask".split(),
}
"""The columns whose cells spell numbers or lists. In all others, a cell is text."""
_ONE_COLUMN = "\x1f"
"""The delimiter of a table that has none, in whose cells a comma needs no quotes."""
_DELIMITERS = (",", "\t", ";", "|")
_HEAD_ROWS = 30
_NAME = re.compile(r"[^\W\d][\w.-]*( [\w.-]+)?")
_NUMBER = re.compile(r"-?[\d.,\s]+")
_TOTALS = {"total", "totals", "grand total", "sum"}


@dataclass(frozen=True)
class Header:
    delimiter: str
    cells: tuple[str, ...]
    line: int
    """Counted from 1. What is above it is a title."""

    @property
    def names(self) -> list[str]:
        """Up to the last column that has one. An earlier one may have none, as the index that pandas writes."""
        width = max(index for index, cell in enumerate(self.cells, 1) if cell.strip())
        return [cell.strip() or f"column {index}" for index, cell in enumerate(self.cells[:width], 1)]

    @property
    def known(self) -> int:
        return len({name.lower() for name in self.names} & (_TEXTS | _VALUES))

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter."""
        return len(self.names) > 1 and all(cell.startswith(" ") for cell in self.cells[1 : len(self.names)])


def find_header(start: str, delimiter: str | None = None) -> Header | None:
    """The row that names the columns, in a text that starts so: the one with most names that dscc knows."""
    lines = _lines(start)
    found = [
        header for each in ([delimiter] if delimiter else _DELIMITERS) for header in _possible_headers(lines, each)
    ]
    header = max(found, key=lambda x: (x.known, len(x.names), -x.line, len(x.cells)), default=None)
    return replace(header, delimiter=_ONE_COLUMN) if header and len(header.cells) == 1 else header


def _possible_headers(lines: list[str], delimiter: str) -> Iterator[Header]:
    """Rows of names with only titles above them: rows that are narrower, or that an empty row sets apart."""
    reader, above, after_gap = csv.reader(lines, delimiter=delimiter), list[list[str]](), False
    with suppress(csv.Error):
        for cells in islice(reader, _HEAD_ROWS):
            filled = _filled(cells)
            if filled:
                header = Header(delimiter, tuple(cells), reader.line_num)
                is_widest = all(len(row) < len(filled) for row in above)
                if header.known and (is_widest or after_gap or above[-1][0].startswith(("#", "sep="))):
                    yield header
                    return
                if all(map(_NAME.fullmatch, filled)) and (not above or (is_widest and after_gap)):
                    yield header
                above.append(filled)
            after_gap = not filled


def is_table(start: str, *, is_complete: bool) -> bool:
    """Whether a text that starts so has a header of several names, and rows with as many cells."""
    header = find_header(start)
    if header is None or len(set(header.names)) < 2:
        return False
    # A title, or a space after each comma, is likelier in prose. So is a short line of a script that has no spaces.
    if (header.is_spaced or title_lines(start, header)) and header.known < 2:
        return False
    if not header.known and not "".join(header.names).isascii():
        return False
    try:
        rows = list(filter(_filled, csv.reader(_lines(start)[header.line :], delimiter=header.delimiter)))
    except csv.Error:
        return False
    if not is_complete:
        rows = rows[:-1]  # The last may be cut short.
    even = sum(len(row) == len(header.cells) for row in rows)
    return even > 0.9 * len(rows) and (header.known > 0 or list(header.cells) not in rows)


def title_lines(start: str, header: Header) -> list[str]:
    """What is written above the header."""
    lines = (line.strip().strip(f"{''.join(_DELIMITERS)} ") for line in _lines(start)[: header.line - 1])
    return [line for line in lines if line and line != "sep="]


def spreadsheet_rows(path: Path, header: Header, limit: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where each row is, and the row. An empty cell is None."""
    names, last = header.names, None
    for index, name in enumerate(names):
        if name in names[:index]:
            raise DsccError(f"{path} has two columns named {name}", "rename one")
    for where, cells in _cells(path, header, limit):
        is_header_again = len(names) > 1 and tuple(cells) == header.cells
        is_row_of_units = last is None and "" in cells[: len(names)] and set(_filled(cells)) == {"-"}
        if not _filled(cells) or is_header_again or is_row_of_units:
            continue
        if len(cells) < len(names) or _filled(cells[len(names) :]):
            noun = "cells" if len(cells) > 1 else "cell"
            raise DsccError(
                f"{where} has {len(cells)} {noun}, and the header names {len(names)} columns",
                f"the row starts with {cells[0][:40]!r}",
                f"put quotes around a text that holds {header.delimiter!r} or a line break, and remove what is no row",
            )
        last = where, _filled(cells)
        yield where, {name: _value(name.lower(), cell) for name, cell in zip(names, cells, strict=False)}
    if last and _is_total(last[1]):
        raise DsccError(f"{last[0]} is a row of totals, and no example", "remove it")


def _cells(path: Path, header: Header, limit: int) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(limit)
    options: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": header.is_spaced, "strict": True}

    def reader() -> Any:
        return csv.reader(islice(lines_within(path, limit), header.line, None), **options)

    # Excel quotes the cells between tabs. Google Sheets and most scripts do not, and a quote is then part of the text.
    if header.delimiter == "\t" and not _parses(reader()):
        options["quoting"] = csv.QUOTE_NONE
    rows = reader()
    while True:
        where = f"line {header.line + rows.line_num + 1} of {path}"
        try:
            cells = next(rows, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where, limit) from None
            raise DsccError(
                f"{where} has a quote that is not closed at the end of its cell",
                'put quotes around the whole cell, and write each quote inside it as ""',
            ) from None
        if cells is None:
            return
        yield where, cells


def _parses(rows: Iterable[list[str]]) -> bool:
    try:
        for _ in rows:
            pass
    except csv.Error as error:
        return "field limit" in str(error)
    return True


def _lines(text: str) -> list[str]:
    return [f"{line}\n" for line in text.split("\n")]


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _is_total(filled: list[str]) -> bool:
    title, *numbers = filled
    return title.lower().rstrip(":") in _TOTALS and bool(numbers) and all(map(_NUMBER.fullmatch, numbers))


def _value(column: str, cell: str) -> Any:
    if not cell.strip():
        return None
    return _literal(cell.strip()) if column in _VALUES else cell


def _literal(cell: str) -> Any:
    """What a cell spells in JSON or, as pandas writes lists, in Python. Else it is a text, such as a class's name."""
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = parse(cell)
            if isinstance(value, float) and value.is_integer():
                return int(value)
            if isinstance(value, int | float | list | dict):
                return value
    return cell

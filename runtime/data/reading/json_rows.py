"""The rows of JSON Lines or of a JSON list, one at a time.

`datasets` reads a list whole, names no line for a fault, and needs all rows to have the same columns.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dscc.runtime.data.reading.row_limit import lines_within, too_large
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.text_file import read_pieces

_NO_SPACE = re.compile(r"\S")
_LONGEST_WORD = 32
"""A number, a constant or an escape that starts this near the end of what is read may go on beyond it."""


def json_rows(path: Path, field: str | None, limit: int) -> Iterator[tuple[str, Any]]:
    """Where each row is, and the row. With a `field`, the file is an object, and the list is under that key."""
    window = _Window(path, limit)
    if field is not None:
        yield from _of_field(window, field)
    elif window.peek() == "[":
        yield from _of_list(window)
    else:
        yield from _of_lines(path, limit)
        return
    if window.peek():
        raise window.fault("Extra data")


def _of_lines(path: Path, limit: int) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines_within(path, limit), 1):
        if line.isspace():
            continue
        try:
            row = json.loads(line.rstrip())
        except (ValueError, RecursionError) as error:
            fault = f"{getattr(error, 'msg', error)}, in the line that starts with {line.strip()[:30]!r}"
            raise _not_json(path, number, fault) from None
        yield f"line {number} of {path}", row


def _of_list(window: "_Window") -> Iterator[tuple[str, Any]]:
    for number in window.members("[", "]"):
        where = f"row {number} of {window.path}"
        yield where, window.value(where)


def _of_field(window: "_Window", field: str) -> Iterator[tuple[str, Any]]:
    keys = []
    for _ in window.members("{", "}"):
        keys.append(window.value(f"a key of {window.path}"))
        window.expect(":")
        if keys[-1] == field:
            yield from _of_list(window)
        else:
            window.value(f"{keys[-1]} in {window.path}")
    if field not in keys:
        raise DsccError(
            f"the data card puts the rows of {window.path} under {field}, and it has no such key",
            f"its keys are {', '.join(map(str, keys[:20]))}",
        )


class _Window:
    """The part of a JSON file that is being parsed. It grows until it holds the next value."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path, self._limit = path, limit
        self._pieces, self._decoder = read_pieces(path, "data file"), json.JSONDecoder()
        self._text, self._place, self._first_line = "", 0, 1

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end of the file."""
        while not (found := _NO_SPACE.search(self._text, self._place)):
            self._place = len(self._text)
            if not self._grow():
                return ""
        self._place = found.start()
        return found[0]

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise self.fault(f"Expecting {character!r}")
        self._place += 1

    def members(self, opening: str, closing: str) -> Iterator[int]:
        """Stops before each member of a list or an object, with its number, for the caller to take it."""
        self.expect(opening)
        count = 0
        while self.peek() != closing:
            if count:
                self.expect(",")
            count += 1
            yield count
        self.expect(closing)

    def value(self, where: str) -> Any:
        self.peek()
        while True:
            start, fault = self._place, None
            try:
                value, end = self._decoder.raw_decode(self._text, start)
            except json.JSONDecodeError as error:
                fault = self.fault(error.msg, error.pos)
                end = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            except (ValueError, RecursionError) as error:
                raise self.fault(str(error)) from None
            if end - start > self._limit:
                raise too_large(where, self._limit)
            if end + _LONGEST_WORD > len(self._text) and self._grow():
                continue
            if fault:
                raise fault
            self._place = end
            return value

    def fault(self, message: str, place: int | None = None) -> DsccError:
        before = self._text.count("\n", 0, self._place if place is None else place)
        return _not_json(self.path, self._first_line + before, message)

    def _grow(self) -> bool:
        """Drop what is parsed, and double the rest. At the end of the file, change nothing and return False."""
        rest, more, size = self._text[self._place :], list[str](), 0
        for piece in self._pieces:
            more.append(piece)
            size += len(piece)
            if size >= len(rest) or len(rest) + size > self._limit:
                break
        if more:
            self._first_line += self._text.count("\n", 0, self._place)
            self._text, self._place = "".join([rest, *more]), 0
        return bool(more)


def _not_json(path: Path, line: int, message: str) -> DsccError:
    return DsccError(
        f"line {line} of {path} is not JSON: {message}",
        "write one object on each line, or one list of objects, with no comments and no comma after the last",
        'to train on the file as it is, make it the "text" of a row',
    )

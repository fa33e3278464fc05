"""Tells rows from prose by what a file holds, as its name may say nothing."""

import csv
import re

_STRING = r'"(?:[^"\\\n]|\\.)*"'
# Python's way of writing a dict, and the separator of JSON text sequences, are rows too, though not ones that are read.
_OBJECT = rf"""\{{\s*(?:{_STRING}|'[^'\n]*')\s*:"""
_LIST = rf"\[\s*(?:{_OBJECT}|{_STRING}\s*(?:,|\]\s*$)|\[?\s*-?\d+\s*,\s*-?\d+\s*[,\]]\s*(?:[-\d,\[\]]|$)|\[\s*[{{\"])"
_JSON = re.compile(rf"[\s\x1e]*(?:{_OBJECT}|{_LIST})", re.MULTILINE)
_COLUMN = re.compile(r"([A-Za-z_][\w.-]*( [\w.-]+)?)?")
_DELIMITERS = ",\t;|"


def is_json(start: str) -> bool:
    """Whether a text that starts so is JSON rows: its first value is one, or most of its lines are."""
    lines = [line for line in start.split("\n") if line.strip()]
    return bool(_JSON.match(start)) or 2 * sum(1 for line in lines if _JSON.match(line)) > len(lines)


def is_table(start: str, *, whole: bool) -> bool:
    """Whether a text that starts so has a header of names, and rows with as many cells."""
    for delimiter in _DELIMITERS:
        try:
            header, *rows = filter(None, csv.reader(start.splitlines(keepends=True), delimiter=delimiter))
        except (csv.Error, ValueError):
            continue
        rows = rows if whole else rows[:-1]
        named = len(set(header)) == len(header) > 1 and header[-1] and all(map(_COLUMN.fullmatch, header))
        even = sum(len(row) == len(header) for row in rows)
        if named and header not in rows and even > 0.9 * len(rows):
            return True
    return False

"""Tells JSON from prose by what a file holds, as its name may say nothing."""

import re

_STRING = r'"(?:[^"\\\n]|\\.)*"'
# Python's way of writing a dict, and the separator of JSON text sequences, are rows too, though not ones that are read.
_OBJECT = rf"""\{{\s*(?:{_STRING}|'[^'\n]*')\s*:"""
_LIST = rf"\[\s*(?:{_OBJECT}|{_STRING}\s*(?:,|\]\s*$)|\[?\s*-?\d+\s*,\s*-?\d+\s*[,\]]\s*(?:[-\d,\[\]]|$)|\[\s*[{{\"])"
_JSON = re.compile(rf"[\s\x1e]*(?:{_OBJECT}|{_LIST})", re.MULTILINE)


def is_json(start: str) -> bool:
    """Whether a text that starts so is JSON rows: its first value is one, or most of its lines are."""
    lines = [line for line in start.split("\n") if line.strip()]
    return bool(_JSON.match(start)) or 2 * sum(1 for line in lines if _JSON.match(line)) > len(lines)

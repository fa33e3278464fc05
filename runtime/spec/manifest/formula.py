"""How a metric's value for a whole step follows from the *terms* that each micro-batch reports."""

from collections.abc import Iterator
from typing import Any

Formula = tuple[Any, ...]
"""The name of an ATen op or of `NUMBER`, then its arguments: formulas, numbers and None. Or a leaf, `(kind, index)`."""

NUMBER = "number"
SUM, MAX, MIN = KINDS = "sum", "max", "min"
"""How a leaf joins the micro-batches' values of one term."""


def kinds_of_terms(formula: Formula) -> list[str]:
    return [kind for kind, _ in sorted(set(_leaves(formula)), key=lambda leaf: leaf[1])]


def _leaves(formula: Formula) -> Iterator[Formula]:
    if formula[0] in KINDS:
        yield formula
    for argument in formula[1:]:
        if isinstance(argument, tuple):
            yield from _leaves(argument)

"""The scalars that a model returns beside its loss, gathered over a step's micro-batches and ranks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.spec.manifest.formula import KINDS, MAX, MIN, NUMBER, SUM, Formula, kinds_of_terms

Formulas = Mapping[str, Formula]
Term = Tensor | float

_JOINS: dict[str, Any] = {SUM: torch.sum, MAX: torch.amax, MIN: torch.amin}


class Terms:
    """What this rank's micro-batches have reported. Keeping them runs no kernel, and waits for nothing."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._reports = defaultdict[str, list[tuple[Formula, Sequence[Term]]]](list)

    def clear(self) -> None:
        self._reports.clear()

    def add(self, formulas: Formulas, reported: Mapping[str, Sequence[Term]]) -> None:
        for name, terms in reported.items():
            self._reports[name].append((formulas[name], terms))

    def packed(self, formulas: Formulas) -> list[Tensor]:
        """Vectors for the ranks to add up. `Metrics` reads their sums, joined end to end."""
        vectors = []
        for name, formula in formulas.items():
            reports = self._reports[name]
            # Code for another kind of batch may have other terms, which cannot be joined with these.
            is_alike = all(own == formula for own, _ in reports)
            for index, kind in enumerate(kinds_of_terms(formula)):
                vectors.append(self._joined(kind, [terms[index] for _, terms in reports] if is_alike else [math.nan]))
        return vectors

    def _joined(self, kind: str, values: Sequence[Term]) -> Tensor:
        """A sum cannot carry an extremum, so each dp rank has a slot for its own, and one that says that it has one."""
        mesh = self._mesh
        slots = torch.zeros(_width(kind, mesh.data_size), dtype=torch.float64, device=mesh.device)
        if values:
            tensors = [x.reshape(()).double() if isinstance(x, Tensor) else slots.new_full((), x) for x in values]
            first = 0 if kind == SUM else 2 * mesh.data_rank
            slots[first] = _JOINS[kind](torch.stack(tensors))
            slots[first + 1 : first + 2] += 1
        return slots


@dataclass(frozen=True)
class Metrics:
    """Those of one step. The host waits for them only if they are read."""

    formulas: Formulas
    sums: Tensor
    data_size: int

    @cached_property
    def values(self) -> dict[str, float]:
        remaining, values = self.sums.cpu(), {}
        for name, formula in self.formulas.items():
            terms = []
            for kind in kinds_of_terms(formula):
                slots, remaining = remaining.tensor_split([_width(kind, self.data_size)])
                terms.append(_term(kind, slots))
            values[name] = float(_evaluated(formula, terms))
        return values


def _width(kind: str, data_size: int) -> int:
    return 1 if kind == SUM else 2 * data_size


def _term(kind: str, slots: Tensor) -> Tensor:
    if kind == SUM:
        return slots[0]
    values, counts = slots.view(-1, 2).unbind(1)
    extremum: Tensor = _JOINS[kind](values[counts > 0]) if counts.any() else slots.new_full((), math.nan)
    return extremum


def _evaluated(formula: Formula, terms: Sequence[Tensor]) -> Any:
    head, *arguments = formula
    if head in KINDS:
        return terms[arguments[0]]
    if head == NUMBER:
        return torch.tensor(arguments[0], dtype=torch.float64)
    return getattr(torch.ops.aten, head)(*(_evaluated(x, terms) if isinstance(x, tuple) else x for x in arguments))

"""The label of a row that a classifier learns from."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dscc.runtime.data.encoding.tokens import Ids
from dscc.runtime.spec.errors import DsccError


@dataclass(frozen=True)
class Classes:
    """What a classifier predicts for a row."""

    count: int
    names: dict[str, int]
    scores: tuple[int, ...] | None
    """The shape of a row's label where that is real numbers, as for regression. None where it is one class."""
    padding: int
    """The token that fills a row. A causal model finds the row's end by it."""

    def stored(self, label: Any, where: str) -> Ids:
        """The label as integers of 32 bits, which real numbers lend their bits to."""
        if self.scores is None:
            return np.array([self._index(label, where)], np.int64)
        size = math.prod(self.scores)
        try:
            scores = np.array(label, np.float32).reshape(size)
        except (TypeError, ValueError):
            scores = np.array([np.nan])
        if not np.isfinite(scores).all():
            raise DsccError(f"the label in {where} is {label!r:.60}, and the model takes {size} finite number(s)")
        return scores.view(np.int32).astype(np.int64)

    def label(self, stored: Ids) -> np.ndarray[Any, Any]:
        if self.scores is None:
            return stored.reshape(())
        return stored.astype(np.int32).view(np.float32).reshape(self.scores)

    def _index(self, label: Any, where: str) -> int:
        label = label.item() if getattr(label, "ndim", None) == 0 else label
        if isinstance(label, str) and label.strip().isdecimal() and label not in self.names:
            label = int(label)
        if isinstance(label, str):
            folded = {name.casefold(): index for name, index in self.names.items()}
            if (index := self.names.get(label, folded.get(label.strip().casefold()))) is None:
                example = json.dumps({0: label, 1: "other"}, ensure_ascii=False)
                known = ", ".join(self.names) or "numbers"
                raise DsccError(
                    f"the label in {where} is {label!r:.60}, and the model's classes are {known}",
                    f"number the labels from 0, or name the classes, as in --arg 'id2label={example}'",
                )
            label = index
        if not isinstance(label, int | float) or label not in range(self.count):
            raise DsccError(
                f"the label in {where} is {label!r:.60}, and the model has the classes 0 to {self.count - 1}",
                "for more classes, add --arg num_labels=N; for scores, --arg num_labels=1",
            )
        return int(label)

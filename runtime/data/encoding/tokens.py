"""Tokens with their labels, and the rows that give them as numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dscc.runtime.data.encoding.columns import Columns
from dscc.runtime.data.encoding.turns import Unobeyable
from dscc.runtime.spec.errors import DsccError

Ids = NDArray[np.int64]

IGNORED = -100
LOSS_MASKS = ("loss_mask", "assistant_masks", "completion_mask")
PACKING = ("position_ids", "seq_lengths")
"""The columns that say where the sequences within a row start."""


@dataclass(frozen=True)
class Tokens:
    where: str
    ids: Ids
    labels: Ids | None = None
    """The token wanted at each place, or IGNORED. None for a document, of which every token is wanted."""
    goes_on: bool = False
    """Whether the next tokens are of the same document."""

    @classmethod
    def masked(cls, where: str, ids: Any, trained: Any) -> "Tokens":
        return cls(where, np.array(ids, np.int64), np.where(trained, ids, IGNORED).astype(np.int64))


def given_tokens(columns: Columns, key: str, *, causal: bool) -> list[Tokens]:
    """The row whose ids are under `key`. One that packs several sequences gives each apart."""
    ids, where = numbers(columns, key), columns.where
    given = columns.first("labels", "targets")
    masks = [name for name in LOSS_MASKS if columns.first(name)]
    present = np.ones(len(ids), bool)
    if columns.first("attention_mask"):
        present = _mask(columns, "attention_mask", len(ids))
    elif not given and not masks and not columns.first(*PACKING):
        return [Tokens(where, ids)]
    labels = numbers(columns, given, len(ids) if causal else None) if given else np.where(present, ids, IGNORED)
    labels = np.where((labels == IGNORED) | (labels == -1), IGNORED, labels)
    for name in masks:
        labels = np.where(_mask(columns, name, len(labels)), labels, IGNORED)
    cuts = _cuts(columns, present)
    if not causal:
        if not present[: _extent(present)].all():
            raise DsccError(f"attention_mask in {where} has a 0 before a 1", "pad the rows on the right")
        if len(cuts) and len(labels) != len(ids):
            raise DsccError(f"{where} packs several sequences, and its labels do not line up", "give each its own row")
        # The labels of an encoder-decoder model are a sequence of their own, whatever their length.
        parts = zip(np.split(ids[: _extent(present)], cuts), np.split(labels, cuts), strict=True)
        return [Tokens(where, part, wanted[: _extent(wanted != IGNORED)]) for part, wanted in parts]
    ids, labels = ids[present], labels[present]
    shifted = are_next_tokens(ids, labels) if given else False
    parts = zip(np.split(ids, cuts), np.split(labels, cuts), strict=True)
    if len(ids) and (given == "targets" if shifted is None else shifted):
        return [Tokens(where, np.append(part, max(x[-1], 0)), np.insert(x, 0, IGNORED)) for part, x in parts]
    return [Tokens(where, part, wanted) for part, wanted in parts]


def _cuts(columns: Columns, present: NDArray[np.bool_]) -> Ids:
    """Where the sequences after the first start, among the tokens that are no padding."""
    if columns.first("position_ids"):
        positions = numbers(columns, "position_ids", len(present))[present]
        follows = np.diff(positions, prepend=-1) == 1
        if (positions[~follows] != 0).any():
            raise Unobeyable(
                f"position_ids in {columns.where} do not count 0, 1, 2, ... through each sequence",
                "drop the column to get the model's own, or return the model's tensors from dataset()",
            )
        return np.flatnonzero(~follows)
    lengths = numbers(columns, "seq_lengths") if columns.first("seq_lengths") else np.array([present.sum()])
    if lengths.sum() != present.sum() or (lengths < 0).any():
        raise Unobeyable(f"seq_lengths in {columns.where} do not add up to its {present.sum()} tokens")
    return np.cumsum(lengths[lengths > 0])[:-1]


def numbers(columns: Columns, key: str, length: int | None = None) -> Ids:
    where = columns.where
    try:
        array = np.asarray(columns.take(key))
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "biuf" or not (abs(array.astype(float)) < 2**62).all():
        raise DsccError(f"{key} in {where} is no list of whole numbers")
    if (array != array.astype(np.int64)).any():
        raise DsccError(f"{key} in {where} holds a fraction")
    if length not in (None, len(array)):
        raise DsccError(f"{key} in {where} has {len(array)} entries for {length} tokens")
    return array.astype(np.int64)


def _mask(columns: Columns, key: str, length: int) -> NDArray[np.bool_]:
    values = numbers(columns, key, length)
    if not np.isin(values, (0, 1)).all():
        raise DsccError(f"{key} in {columns.where} holds numbers other than 0 and 1")
    return values.astype(bool)


def _extent(mask: NDArray[np.bool_]) -> int:
    return int(np.flatnonzero(mask).max(initial=-1)) + 1


def are_next_tokens(ids: Ids, labels: Ids) -> bool | None:
    """Whether labels have been shifted already, or line up with their ids. None if they do not show which.

    Shifting them again would train the model to skip a token. A few may be neither, as at the end of a document.
    """
    wanted = labels != IGNORED
    matches = (labels == ids)[wanted], (labels[:-1] == ids[1:])[wanted[:-1]]
    own, following = (float(match.mean()) if len(match) else 1.0 for match in matches)
    return None if own == following or max(own, following) <= 0.5 else following > own

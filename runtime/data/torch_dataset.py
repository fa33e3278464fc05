"""The rows of a torch data set, whose tensors the user has made."""

import hashlib
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dscc.runtime.data.encoding.tokens import IGNORED, Ids, are_next_tokens
from dscc.runtime.data.iterated import Iterated
from dscc.runtime.data.rows import LOSS_MASK, Rows
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.manifest import Input
from dscc.runtime.spec.manifest.token_format import TokenFormat
from dscc.runtime.tensors.dtypes import dtype_of
from dscc.runtime.tensors.parts import raw_bytes

_SAMPLED_ROWS = 16


@dataclass(frozen=True, eq=False)
class Items:
    """The items of a torch data set, as they are. Each process opens it for itself."""

    open: Callable[[], Any]
    name: str
    inputs: Mapping[str, Input]
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Those of the first item that was read, which all must have."""

    @classmethod
    def iterated(cls, items: Iterated, name: str, inputs: Mapping[str, Input]) -> "Items":
        return cls(partial(itemgetter(0), [items]), name, inputs)

    @cached_property
    def items(self) -> Any:
        return self.open()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "items"}

    @property
    def count(self) -> int:
        return len(self.items)

    @cached_property
    def identity(self) -> str:
        """A digest of the data set's size and a few of its items, as reading them all might take hours."""
        digest = hashlib.sha256(str(self.count).encode())
        for row in self.sample():
            for value in row.values():
                digest.update(raw_bytes(value.contiguous()))
        return digest.hexdigest()

    def sample(self) -> list[dict[str, Tensor]]:
        """A few rows from all parts of it, or from its start if it has to be read in turn."""
        if isinstance(self.items, Iterated):
            return [self.row(index, 0) for index in range(self.items.count_up_to(_SAMPLED_ROWS))]
        return [self.row(index, 0) for index in range(0, self.count, -(-self.count // _SAMPLED_ROWS))]

    def row(self, index: int, visit: int) -> dict[str, Tensor]:
        where = f"item {index} of {self.name}"
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(visit % 2**32)
            item = self.items[index]
            item = dict(zip(self.inputs, item, strict=True)) if isinstance(item, Sequence) else item
            row = {key: torch.as_tensor(item[key], dtype=dtype_of(x.dtype)) for key, x in self.inputs.items()}
        except Exception as error:  # the user's own code
            raise DsccError(
                f"cannot read {where}: {type(error).__name__}: {error}",
                f"an item is a dict or a tuple of {', '.join(self.inputs)}",
            ) from error
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])
        for key, value in row.items():
            if value.shape != (usual := self.shapes.setdefault(key, tuple(value.shape))):
                raise DsccError(
                    f"{key} in {where} has shape {list(value.shape)}, and in others {list(usual)}",
                    "give all items one shape, or give tokens as lists, which dscc pads",
                )
        return row


def aligned(items: Items, format: TokenFormat, looks_only_back: Callable[[], bool]) -> Rows:
    """The items, with their labels where the model needs them to learn the next token.

    A model that sees later tokens would find the next one in its input, so its labels are a task of their own.
    """
    if format.labels is None or format.shift is None or not format.causal:
        return items
    pairs = [ids_and_labels(row, format, format.labels) for row in items.sample()]
    if any(ids.ndim != 1 or ids.shape != labels.shape for ids, labels in pairs):
        return items
    votes = [are_next_tokens(ids, labels) for ids, labels in pairs]
    if format.shift:
        # Labels that differ from the input anywhere are a task of their own, such as filling in masked tokens.
        copies = False in votes and all(((labels == ids) | (labels == IGNORED)).all() for ids, labels in pairs)
        return _Realigned(items, format) if copies and looks_only_back() else items
    if True in votes and False in votes:
        raise DsccError(
            f"some items of {items.name} have their own tokens as {format.labels}, and some the next tokens",
            "give all of them their own tokens, as the model shifts its labels itself",
        )
    return _Realigned(items, format) if True in votes else items


def ids_and_labels(row: Mapping[str, Tensor], format: TokenFormat, key: str) -> tuple[Ids, Ids]:
    labels = row[key].long()
    hidden = (labels < 0) | (labels == format.ignored)
    if LOSS_MASK in row and row[LOSS_MASK].shape == labels.shape:
        hidden |= row[LOSS_MASK] == 0
    return row[format.ids].long().numpy(), labels.masked_fill(hidden, IGNORED).numpy()


@dataclass(frozen=True)
class _Realigned:
    """Items whose labels are shifted for a model that shifts them itself, or are not for one that does not."""

    items: Items
    format: TokenFormat

    @property
    def count(self) -> int:
        return self.items.count

    @property
    def identity(self) -> str:
        return self.items.identity

    def row(self, index: int, visit: int) -> dict[str, Tensor]:
        row, format = self.items.row(index, visit), self.format
        length = len(row[format.ids])
        if format.shift:
            moved = {key: row[key][1:] for key in (format.labels, LOSS_MASK) if key in row}
            return self._cut(row | moved, length - 1)
        # The last target becomes an input too, which nothing is predicted from.
        longer = {key: self._extended(key, row) for key in row}
        fits = not format.triangles and length != format.max_length
        return self._cut(longer, length + fits)

    def _extended(self, key: str, row: Mapping[str, Tensor]) -> Tensor:
        format, value = self.format, row[key]
        if key in (format.labels, LOSS_MASK):
            hidden = 0 if LOSS_MASK in row else format.ignored
            return torch.cat([value.new_full((1,), hidden), value])
        if key == format.ids and format.labels:
            return torch.cat([value, row[format.labels][-1:].clamp(0, format.vocab - 1).to(value.dtype)])
        last = value[..., -1:]
        return torch.cat([value, last + 1 if key in format.positions else last], -1)

    def _cut(self, row: Mapping[str, Tensor], length: int) -> dict[str, Tensor]:
        squares = self.format.triangles
        return {key: x[..., :length, :length] if key in squares else x[..., :length] for key, x in row.items()}

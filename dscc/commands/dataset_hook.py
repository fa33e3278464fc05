"""Reads what the `dataset()` of a model's file returns: finished tensors, or rows to tokenise."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from dscc.compiler.deferred.skeleton import seeded
from dscc.compiler.ir.frames import blamed
from dscc.compiler.loading.source import open_model
from dscc.runtime.data.encoding.tokens import LOSS_MASKS, PACKING
from dscc.runtime.data.iterated import InTurn, Iterated
from dscc.runtime.data.order import Order
from dscc.runtime.data.reading.records import Row, Shard, Source, rows_of
from dscc.runtime.data.reading.tables import without_filler
from dscc.runtime.data.torch_dataset import Items
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.manifest import Input
from dscc.runtime.spec.manifest.origin import Origin
from dscc.runtime.spec.manifest.token_format import TokenFormat
from dscc.runtime.tensors.dtypes import dtype_name

HOOK = "the file's dataset()"


class Hook:
    """A `dataset()` that can be pickled: another process opens the model's file for it."""

    def __init__(self, function: Callable[[], Any] | None, origin: Origin | None) -> None:
        self._function, self.origin = function, origin
        self._table: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, (None, self.origin)

    def __call__(self) -> Any:
        """A list or a table, which may have taken long to make and reads the same each time, is made once."""
        if self._table is not None:
            return self._table
        if self._function is None and self.origin:
            self._function = open_model(self.origin.model, self.origin.args, self.origin).dataset
        assert self._function
        with blamed(f"run {HOOK}"), seeded(0):  # So that what is drawn at random is the same on every rank.
            items = self._function()
        if isinstance(items, Mapping | str) or not (hasattr(items, "__iter__") or hasattr(items, "__getitem__")):
            kind = type(items).__name__
            raise DsccError(f"{HOOK} returned a {kind}", "return rows: a list, a data set or one split")
        if isinstance(items, DataLoader):
            raise DsccError(f"{HOOK} returned a DataLoader, and dscc makes the batches", "return its dataset")
        if isinstance(items, list) or (isinstance(items, Sized) and hasattr(items, "column_names")):
            self._table = items
        return items


def opened(hook: Hook) -> tuple[Any, bool, Any]:
    """What it returns, whether that can be indexed, and its first item."""
    items = hook()
    indexed = isinstance(items, Sized) and hasattr(items, "__getitem__") and not isinstance(items, IterableDataset)
    with blamed(f"read {HOOK}"), seeded(0):
        first = next((items[0] for _ in range(len(items))) if indexed else iter(items), None)
    if first is None:
        raise DsccError(f"{HOOK} is empty")
    return items, indexed, first


def is_finished(first: Any, inputs: Mapping[str, Any], *, indexed: bool) -> bool:
    """Whether a model of tokens gets the items as they are. Named rows that are only iterated are tokenised."""
    return (indexed or not isinstance(first, Mapping)) and _is_ready(first, inputs)


def finished_rows(hook: Hook, items: Any, inputs: Mapping[str, Input], *, indexed: bool) -> tuple[Items, Order | None]:
    """The items as rows, with their order unless that is a shuffle."""
    if not indexed:
        iterated = Iterated(partial(_own_items, hook))
        return Items.iterated(iterated, HOOK, inputs), InTurn(iterated)
    rows = Items(hook, HOOK, inputs)
    vars(rows)["items"] = items
    return rows, None


def _is_ready(item: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether an item has a tensor for each entry of a batch, and no mask that the batch would lose."""
    if isinstance(item, Mapping):
        lost = any(key in item and key not in inputs for key in ("attention_mask", *LOSS_MASKS, *PACKING))
        return not lost and all(isinstance(item.get(key), Tensor | np.ndarray) for key in inputs)
    return isinstance(item, Sequence) and not isinstance(item, str)


def own_length(function: Callable[[], Any], example: Mapping[str, Tensor], format: TokenFormat) -> int | None:
    """The tokens in a row, if `dataset()` returns tensors and so decides that itself."""
    _, indexed, first = opened(Hook(function, None))
    inputs = {key: Input(dtype_name(x.dtype), tuple(x.shape)) for key, x in example.items()}
    if not is_finished(first, inputs, indexed=indexed):
        return None
    return len(Items(lambda: [first], HOOK, inputs).row(0, 0)[format.ids])


def own_source(hook: Hook) -> Source:
    shards: Callable[[], list[Shard]] = partial(list, [partial(_own_records, hook)])
    place = repr(hook.origin and [hook.origin.model, hook.origin.args])
    is_open = not isinstance(hook(), Sized)
    return Source(HOOK, partial(_content_stamp, hook), shards, place=place, is_code=True, may_be_endless=is_open)


def _own_items(hook: Hook) -> Iterator[Any]:
    items = hook()
    in_order = items if hasattr(items, "__iter__") else (items[index] for index in range(len(items)))
    if hasattr(items, "column_names"):  # A table of `datasets`.
        in_order = (without_filler(row, items.features) for row in in_order)
    with blamed(f"read {HOOK}"):
        yield from in_order


def _own_records(hook: Hook) -> Iterator[Row]:
    with seeded(0):
        yield from rows_of(map(_copied, _own_items(hook)), HOOK)


def _copied(value: Any) -> Any:
    """As plain data. Rows wait to be tokenised, and a generator may fill the same list or tensor again."""
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _copied(x) for key, x in value.items()}
    if isinstance(value, list):
        return value.copy() if value and isinstance(value[0], int) else list(map(_copied, value))
    return value


def _content_stamp(hook: Hook) -> str:
    """Nothing tells what the hook reads, so its rows are read to see whether they have changed."""
    digest = hashlib.sha256()
    for row in _own_records(hook):
        digest.update(ascii(row.values).encode())
    return digest.hexdigest()

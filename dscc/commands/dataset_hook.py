"""Reads what the `dataset()` of a model's file returns: finished tensors, or rows to tokenise."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from dscc.compiler.deferred.skeleton import seeded
from dscc.compiler.ir.frames import blamed
from dscc.compiler.loading.source import open_model
from dscc.runtime.data.encoding.tokens import LOSS_MASKS, PACKING
from dscc.runtime.data.reading.records import Row, Source, rows_of
from dscc.runtime.data.reading.tables import without_filler
from dscc.runtime.data.torch_dataset import Items
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.manifest import Input
from dscc.runtime.spec.manifest.origin import Origin
from dscc.runtime.spec.manifest.token_format import TokenFormat
from dscc.runtime.tensors.dtypes import dtype_name

HOOK = "the file's dataset()"


def opened(hook: Any) -> tuple[Any, bool, Any]:
    """What it returns, whether that can be indexed, and its first item."""
    items = _called(hook)
    indexed = isinstance(items, Sized) and hasattr(items, "__getitem__")
    with blamed(f"read {HOOK}"), seeded(0):
        first = next((items[0] for _ in range(len(items))) if indexed else iter(items), None)
    if first is None:
        raise DsccError(f"{HOOK} is empty")
    return items, indexed, first


def reopened(origin: Origin) -> Any:
    return _called(open_model(origin.model, origin.args, origin).dataset)


def is_ready(item: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether an item has a tensor for each entry of a batch, and no mask that the batch would lose."""
    if isinstance(item, Mapping):
        lost = any(key in item and key not in inputs for key in ("attention_mask", *LOSS_MASKS, *PACKING))
        return not lost and all(isinstance(item.get(key), Tensor | np.ndarray) for key in inputs)
    return isinstance(item, Sequence) and not isinstance(item, str)


def own_length(hook: Any, example: Mapping[str, Tensor], format: TokenFormat) -> int | None:
    """The tokens in a row, if `dataset()` returns tensors and so decides that itself."""
    items, indexed, first = opened(hook)
    inputs = {key: Input(dtype_name(x.dtype), tuple(x.shape)) for key, x in example.items()}
    ready = indexed and is_ready(first, inputs)
    return len(Items(lambda: items, HOOK, inputs).row(0, 0)[format.ids]) if ready else None


def own_source(hook: Any) -> Source:
    return Source(HOOK, _content_stamp(hook), partial(_own_records, hook))


def _called(hook: Any) -> Any:
    # Seeded, so that a data set that is drawn at random is the same on every rank and after a resume.
    with blamed(f"run {HOOK}"), seeded(0):
        items = hook()
    if isinstance(items, Mapping | str) or not (hasattr(items, "__iter__") or hasattr(items, "__getitem__")):
        raise DsccError(f"{HOOK} returned a {type(items).__name__}", "return rows: a list, a data set or one split")
    return items


def _own_records(hook: Any) -> Iterator[Row]:
    items = _called(hook)
    in_order = iter(items) if hasattr(items, "__iter__") else (items[index] for index in range(len(items)))
    if hasattr(items, "column_names"):  # A table of `datasets`.
        in_order = (without_filler(row, items.features) for row in in_order)
    with blamed(f"read {HOOK}"), seeded(0):
        yield from rows_of(in_order, HOOK)


def _content_stamp(hook: Any) -> str:
    """Nothing tells what the hook reads, so its rows are read to see whether they have changed."""
    digest = hashlib.sha256()
    for row in _own_records(hook):
        plain = {key: x.tolist() if isinstance(x, Tensor | np.ndarray) else x for key, x in row.values.items()}
        digest.update(ascii(plain).encode())
    return digest.hexdigest()

"""Chooses the rows that a command runs on: those of `--data`, of the model's file, or made-up ones."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from dscc.compiler.frames import blamed
from dscc.compiler.skeleton import seeded
from dscc.compiler.source import open_model
from dscc.models import example_of, source_of
from dscc.runtime.corpus.encode import LOSS_MASKS, Encoder
from dscc.runtime.corpus.records import SYNTHETIC, Row, Source, find, rows_of
from dscc.runtime.corpus.store import Corpus
from dscc.runtime.corpus.tokenizer import BYTES, load_tokenizer, pinned_tokenizer
from dscc.runtime.data import Batches
from dscc.runtime.data_rows import LOSS_MASK, Items, Packed, Padded, Synthetic, row_width
from dscc.runtime.errors import DsccError
from dscc.runtime.manifest import Input
from dscc.runtime.origin import Origin
from dscc.runtime.program import Program, dtype_name
from dscc.runtime.token_format import TokenFormat

_HOOK = "the file's dataset()"


@dataclass(frozen=True)
class Data:
    batches: Batches
    length: int | None
    """The tokens in a row; None for a model that takes something else."""
    limit: int | None
    """The --seq-len that gives these rows. It is above `length` if all examples are shorter."""
    notes: tuple[str, ...] = ()


def with_tokenizer(program: Program, text: str) -> Program:
    """The program with the tokenizer that `--tokenizer` names: a folder, a hub name or "bytes"."""
    manifest, tokenizer = program.manifest, pinned_tokenizer(text)
    if manifest.recipe.tokens is None:
        raise DsccError(f"--tokenizer is for models that take tokens, and {manifest.model} takes more", "leave it out")
    if tokenizer != BYTES:
        load_tokenizer(tokenizer)
    return replace(program, manifest=replace(manifest, recipe=replace(manifest.recipe, tokenizer=tokenizer)))


def open_data(program: Program, spelling: str | None, length: int | None, seed: int, *, usual_length: int) -> Data:
    """The data that `spelling` names; without one, random tokens, or else the rows of the example batch."""
    format = program.manifest.recipe.tokens
    if format is None:
        if spelling or length:
            raise DsccError(
                f"--data and --seq-len are for models that take tokens, and {program.manifest.model} takes more",
                "leave them out, and define dataset() in the model's file",
            )
        return Data(_example_rows(program, seed), None, None)
    length = _length(format, length, usual_length)
    if spelling is None or spelling in SYNTHETIC:
        return Data(Batches(Synthetic(spelling or "random", format, row_width(format, length)), seed), length, length)
    return _tokenised(program, format, find(spelling), length, seed)


def own_data(program: Program, length: int | None, seed: int, *, usual_length: int) -> Data | None:
    """What the `dataset()` of the model's file returns, if it has one."""
    origin, format = program.manifest.recipe.origin, program.manifest.recipe.tokens
    if origin is None or (hook := source_of(program).dataset) is None:
        return None
    items, indexed, first = _opened(hook)
    inputs = program.manifest.training[0].inputs
    if format and not (indexed and _is_ready(first, inputs)):
        source = Source(_HOOK, _content_stamp(hook), partial(_own_records, hook))
        return _tokenised(program, format, source, _length(format, length, usual_length), seed)
    if not indexed:
        raise DsccError(f"{_HOOK} cannot be shuffled, or resumed at a place", "give it __len__ and __getitem__")
    rows = Items(partial(_reopened, origin), _HOOK, inputs)
    vars(rows)["items"] = items
    found = len(rows.row(0, 0)[format.ids]) if format else None
    if length not in (None, found):
        raise DsccError(f"--seq-len is {length}, but {_HOOK} decides the size of its tensors", "leave it out")
    if format and found:
        row_width(format, found)
    return Data(Batches(rows, seed), found, found)


def own_length(hook: Any, example: Mapping[str, Tensor], format: TokenFormat) -> int | None:
    """The tokens in a row, if `dataset()` returns tensors and so decides that itself."""
    items, indexed, first = _opened(hook)
    inputs = {key: Input(dtype_name(x.dtype), tuple(x.shape)) for key, x in example.items()}
    ready = indexed and _is_ready(first, inputs)
    return len(Items(lambda: items, _HOOK, inputs).row(0, 0)[format.ids]) if ready else None


def _opened(hook: Any) -> tuple[Any, bool, Any]:
    """What it returns, whether that can be indexed, and its first item."""
    items = _called(hook)
    indexed = isinstance(items, Sized) and hasattr(items, "__getitem__")
    with blamed(f"read {_HOOK}"), seeded(0):
        first = next((items[0] for _ in range(len(items))) if indexed else iter(items), None)
    if first is None:
        raise DsccError(f"{_HOOK} is empty")
    return items, indexed, first


def _length(format: TokenFormat, asked: int | None, usual: int) -> int:
    return asked or min(usual, format.max_length or usual)


def _example_rows(program: Program, seed: int) -> Batches:
    example = example_of(source_of(program))
    count = next((len(value) for value in example.values() if value.ndim), 0)
    if not count:
        raise DsccError("cannot make batches from an example that has no rows")
    keys = [key for key, value in example.items() if value.shape[:1] == (count,)]
    items = [{key: example[key][index].clone() for key in keys} for index in range(count)]
    inputs = {key: program.manifest.training[0].inputs[key] for key in keys}
    constants = {key: value for key, value in example.items() if key not in keys}
    return Batches(Items(partial(list, items), "the example batch", inputs), seed, constants=constants)


def _tokenised(program: Program, format: TokenFormat, source: Source, length: int, seed: int) -> Data:
    width, causal = row_width(format, length), _is_causal(program)
    corpus = Corpus.of(source, Encoder(program.manifest.recipe.tokenizer, format.vocab, causal))
    if not corpus.examples:
        if corpus.tokens < width:
            raise DsccError(
                f"{source.name} has {corpus.tokens} tokens, and one row needs {width}",
                "give a longer text, or a smaller --seq-len",
            )
        copying = () if causal else ("the model gets its input as its labels; to teach it, give rows with labels",)
        return Data(Batches(Packed(corpus, format, width), seed), length, length, copying)
    if format.labels is None and LOSS_MASK not in format.ones:
        raise DsccError(
            f"{source.name} says which tokens to predict, and {program.manifest.model} has no way to take that",
            f"give its batch labels or a {LOSS_MASK}, or train on plain text",
        )
    examples = corpus.fitting(width)
    if not examples.count:
        raise DsccError(
            f"no row of {source.name} has a token to predict among its first {length}",
            "use a larger --seq-len; a conversation needs a turn of the assistant's",
        )
    if not causal:  # Padding is out of sight only for a model that looks backwards.
        format = replace(format, ones=tuple(dict.fromkeys((*format.ones, "attention_mask"))))
    rows = Padded(examples, corpus.digest, format)
    counts = {
        f"are cut to {length} tokens": examples.cut,
        f"are left out, as they have no token to predict among their first {length}": corpus.examples - examples.count,
    }
    notes = (
        f"{count:,} of {corpus.examples:,} rows of {source.name} {fate}" for fate, count in counts.items() if count
    )
    return Data(Batches(rows, seed), examples.width - format.shift, length, tuple(notes))


def _is_causal(program: Program) -> bool:
    """A hand-written model that takes tokens is taken for one that predicts the next."""
    module: Any = source_of(program).module if program.manifest.recipe.origin else None
    if not inspect.ismethod(getattr(module, "can_generate", None)):
        return True
    return bool(module.can_generate() and not module.config.is_encoder_decoder)


def _called(hook: Any) -> Any:
    # Seeded, so that a data set that is drawn at random is the same on every rank and after a resume.
    with blamed(f"run {_HOOK}"), seeded(0):
        items = hook()
    if isinstance(items, Mapping | str) or not (hasattr(items, "__iter__") or hasattr(items, "__getitem__")):
        raise DsccError(f"{_HOOK} returned a {type(items).__name__}", "return rows: a list, a data set or one split")
    return items


def _reopened(origin: Origin) -> Any:
    return _called(open_model(origin.model, origin.args).dataset)


def _is_ready(item: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether an item has a tensor for each entry of a batch, and no mask that the batch would lose."""
    if isinstance(item, Mapping):
        lost = any(key in item and key not in inputs for key in ("attention_mask", *LOSS_MASKS))
        return not lost and all(isinstance(item.get(key), Tensor | np.ndarray) for key in inputs)
    return isinstance(item, Sequence) and not isinstance(item, str)


def _own_records(hook: Any) -> Iterator[Row]:
    items = _called(hook)
    in_order = iter(items) if hasattr(items, "__iter__") else (items[index] for index in range(len(items)))
    with blamed(f"read {_HOOK}"), seeded(0):
        yield from rows_of(in_order, _HOOK)


def _content_stamp(hook: Any) -> str:
    """Nothing tells what the hook reads, so its rows are read to see whether they have changed."""
    digest = hashlib.sha256()
    for row in _own_records(hook):
        plain = {key: x.tolist() if isinstance(x, Tensor | np.ndarray) else x for key, x in row.values.items()}
        digest.update(ascii(plain).encode())
    return digest.hexdigest()

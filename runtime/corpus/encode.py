"""Turns records into tokens: documents to be packed, or examples that keep a row each."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dscc.runtime.corpus.chat import chat_tokens
from dscc.runtime.corpus.records import Passage, Record, Row, require_prose
from dscc.runtime.corpus.tokenizer import BYTE_VALUES, BYTES, WAY_OUT, is_byte_vocabulary, load_tokenizer
from dscc.runtime.errors import DsccError

Ids = NDArray[np.int64]

IGNORED = -100
_TEXTS, _IDS = ("text", "content"), ("input_ids", "tokens", "ids", "idx")
LOSS_MASKS = ("loss_mask", "assistant_masks", "completion_mask")
_CHARACTERS_AT_ONCE = 2**19


@dataclass(frozen=True)
class Tokens:
    where: str
    ids: Ids
    labels: Ids | None = None
    """The token wanted at each place, or IGNORED. None for a document, of which every token is wanted."""


@dataclass(frozen=True)
class Encoder:
    tokenizer_name: str | None
    """None if the model has none that is known."""
    vocab: int
    causal: bool = True
    """Whether labels are the row's own tokens, each predicted from those before it."""

    @cached_property
    def tokenizer(self) -> Any:
        """None for UTF-8 bytes."""
        name = self.tokenizer_name
        if name is None and not is_byte_vocabulary(self.vocab):
            raise DsccError(
                f"the model has no known tokenizer, and its vocabulary of {self.vocab:,} is not one of bytes", WAY_OUT
            )
        return None if name is None or name == BYTES else load_tokenizer(name)

    def stamp(self) -> object:
        """JSON data that changes when the tokens would."""
        try:
            tokenizer = self.tokenizer
        except DsccError:  # Rows of ids need none, and any others will raise this again.
            return [self.vocab, self.causal, self.tokenizer_name]
        if tokenizer is None:
            return [self.vocab, self.causal]
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else json.dumps(tokenizer.get_vocab(), sort_keys=True)
        return [
            self.vocab,
            self.causal,
            hashlib.sha256(rules.encode()).hexdigest(),
            tokenizer.chat_template,
            self._ends,
        ]

    def encode(self, records: Iterable[Record]) -> Iterator[Tokens]:
        passages, size = list[Passage](), 0
        for record in _with_lone_column_as_text(records):
            item = self._read(record) if isinstance(record, Row) else record
            if isinstance(item, Passage):
                passages.append(item)
                size += len(item.text) + 16
            if isinstance(item, Tokens) or size > _CHARACTERS_AT_ONCE:
                yield from map(self._checked, self._documents(passages))
                passages, size = [], 0
            if isinstance(item, Tokens):
                yield self._checked(item)
        yield from map(self._checked, self._documents(passages))

    def _read(self, row: Row) -> Tokens | Passage | None:
        values = {key: value for key, value in row.values.items() if value is not None}
        # Beside a text, a column such as `tokens` is likelier to be a count or a list of words.
        names = _IDS if values.keys().isdisjoint({"messages", *_TEXTS}) else _IDS[:1]
        if key := next((key for key in names if key in values), None):
            return self._example(values, key, row.where)
        if "messages" in values:
            if not self.causal:
                raise DsccError(f"{row.where} is a conversation, and the model does not predict the next token")
            ids, spoken = chat_tokens(self.tokenizer, values["messages"], values.get("tools"), row.where)
            return Tokens(row.where, np.array(ids, np.int64), np.where(spoken, ids, IGNORED).astype(np.int64))
        key = next((key for key in _TEXTS if key in row.values), None)
        if key is None or not isinstance(text := values.get(key, ""), str):
            raise DsccError(
                f"{row.where} has nothing to train on: its columns are {', '.join(map(str, row.values)) or 'none'}",
                "give each row a string as text, a list of turns as messages, or a list of numbers as input_ids",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DsccError(f"the text in {row.where} holds {text[error.start]!a}, which is half a character") from None
        return Passage(row.where, text, first=True, last=True) if text.strip() else None

    def _example(self, values: Mapping[str, Any], key: str, where: str) -> Tokens:
        ids = _numbers(values, key, where)
        given = next((name for name in ("labels", "targets") if name in values), None)
        masks = [name for name in LOSS_MASKS if name in values]
        present = np.ones(len(ids), bool)
        if "attention_mask" in values:
            present = _mask(values, "attention_mask", where, len(ids))
        elif not given and not masks:
            return Tokens(where, ids)
        labels = _numbers(values, given, where, len(ids) if self.causal else None) if given else ids
        labels = labels if given else np.where(present, labels, IGNORED)
        labels = np.where((labels == IGNORED) | (labels == -1), IGNORED, labels)
        for name in masks:
            labels = np.where(_mask(values, name, where, len(labels)), labels, IGNORED)
        if not self.causal:
            if not present[: _extent(present)].all():
                raise DsccError(f"attention_mask in {where} has a 0 before a 1", "pad the rows on the right")
            # The labels of an encoder-decoder model are a sequence of their own, whatever their length.
            return Tokens(where, ids[: _extent(present)], labels[: _extent(labels != IGNORED)])
        ids, labels = ids[present], labels[present]
        shifted = are_next_tokens(ids, labels) if given else False
        if len(ids) and (given == "targets" if shifted is None else shifted):
            ids, labels = np.append(ids, max(labels[-1], 0)), np.insert(labels, 0, IGNORED)
        return Tokens(where, ids, labels)

    @cached_property
    def _ends(self) -> tuple[list[int], list[int]]:
        """The tokens before and after a document."""
        tokenizer = self.tokenizer
        start = [token for token in tokenizer.encode("a")[:1] if token in tokenizer.all_special_ids]
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        return [token for token in start if token != tokenizer.unk_token_id], [] if end is None else [end]

    def _documents(self, passages: list[Passage]) -> Iterator[Tokens]:
        if not passages:
            return
        if self.tokenizer is None:
            if self.vocab < BYTE_VALUES:
                raise DsccError(
                    f"the model's vocabulary of {self.vocab} is too small for bytes of text",
                    f"give it a vocabulary of {BYTE_VALUES} or more, or give another --tokenizer, or rows of input_ids",
                )
            for passage in passages:
                text = passage.text + "\n" * (passage.last and not passage.text.endswith("\n"))
                yield Tokens(passage.where, np.frombuffer(text.encode(), np.uint8).astype(np.int64))
            return
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded, (start, end) = self.tokenizer([passage.text for passage in passages], **options), self._ends
        for passage, ids in zip(passages, encoded["input_ids"], strict=True):
            yield Tokens(passage.where, np.array(start * passage.first + ids + end * passage.last, np.int64))

    def _checked(self, tokens: Tokens) -> Tokens:
        wanted = tokens.ids[:0] if tokens.labels is None else tokens.labels[tokens.labels != IGNORED]
        for kind, values in (("token", tokens.ids), ("label", wanted)):
            if len(outside := values[(values < 0) | (values >= self.vocab)]):
                raise DsccError(
                    f"{tokens.where} has {kind} {outside[0]}, outside the model's vocabulary of {self.vocab}",
                    "the tokenizer that made it does not fit this model",
                )
        return tokens


def _with_lone_column_as_text(records: Iterable[Record]) -> Iterator[Record]:
    """The first row decides. Otherwise a row that lacks its text would give its id in the text's place."""
    rest = iter(records)
    start = list(islice(rest, 1))
    columns = start[0].values if start and isinstance(start[0], Row) else {}
    known = {"messages", *_TEXTS, *_IDS}
    lone = next(
        (key for key, x in columns.items() if len(columns) == 1 and key not in known and isinstance(x, str)), None
    )
    if lone:
        require_prose(columns[lone], f"{lone} in {start[0].where}")
    for record in chain(start, rest):
        if lone is None or isinstance(record, Passage):
            yield record
        elif record.values.keys() == {lone} and isinstance(record.values[lone], str | None):
            yield Row(record.where, {"text": record.values[lone]})
        else:
            raise DsccError(
                f"{start[0].where} has nothing but a text named {lone}, and {record.where} is not like it",
                "give each row its string as text",
            )


def _numbers(values: Mapping[str, Any], key: str, where: str, length: int | None = None) -> Ids:
    try:
        array = np.asarray(values[key])
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "biuf" or not (abs(array.astype(float)) < 2**62).all():
        raise DsccError(f"{key} in {where} is no list of whole numbers")
    if (array != array.astype(np.int64)).any():
        raise DsccError(f"{key} in {where} holds a fraction")
    if length not in (None, len(array)):
        raise DsccError(f"{key} in {where} has {len(array)} entries for {length} tokens")
    return array.astype(np.int64)


def _mask(values: Mapping[str, Any], key: str, where: str, length: int) -> NDArray[np.bool_]:
    numbers = _numbers(values, key, where, length)
    if not np.isin(numbers, (0, 1)).all():
        raise DsccError(f"{key} in {where} holds numbers other than 0 and 1")
    return numbers.astype(bool)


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

"""Turns records into tokens: documents, of which every token is trained, or examples, which say what to predict."""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from dscc.runtime.data.encoding.chat import Chat
from dscc.runtime.data.encoding.classes import Classes
from dscc.runtime.data.encoding.columns import (
    NO_TEXT,
    Columns,
    Completion,
    LeftOut,
    ids_column,
    is_rejected,
    require_answer_trained,
    require_obeyable,
    shape_of,
    text_of,
)
from dscc.runtime.data.encoding.tokenizer import (
    BYTE_VALUES,
    BYTES,
    WAY_OUT,
    Templating,
    is_byte_vocabulary,
    load_tokenizer,
)
from dscc.runtime.data.encoding.tokens import IGNORED, PACKING, Tokens, given_tokens, numbers
from dscc.runtime.data.encoding.turns import Conversation, Unobeyable
from dscc.runtime.data.reading.records import Passage, Record, Row, passages
from dscc.runtime.spec.errors import DsccError

_CHARACTERS_AT_ONCE, _PIECE = 2**19, 2**16
_NAMES_SHOWN = 12
_JOINED = "are joined without the chat template, as {}; --chat-template makes turns of them"


@dataclass
class Tally:
    """What became of a data set's rows."""

    rows: int = 0
    fates: Counter[str] = field(default_factory=Counter)
    """How many rows each phrase is true of."""
    unused: dict[str, None] = field(default_factory=dict)
    """The columns, in the order in which they came."""
    templated: bool = False
    plain: bool = True
    """Whether each row was a text or ids as they stand, which every release has read alike."""

    def __add__(self, later: "Tally") -> "Tally":
        unused = self.unused if len(self.unused) > _NAMES_SHOWN else self.unused | later.unused
        templated, plain = self.templated or later.templated, self.plain and later.plain
        return Tally(self.rows + later.rows, self.fates + later.fates, unused, templated, plain)

    def notes(self) -> list[str]:
        """The notes for the user, with {} in the place of the data's name."""
        notes = [f"{count:,} of {self.rows:,} rows of {{}} {fate}" for fate, count in self.fates.items()]
        if names := list(self.unused):
            more = ", ..." if len(names) > _NAMES_SHOWN else ""
            notes.append(f"these columns of {{}} are not used: {', '.join(names[:_NAMES_SHOWN])}{more}")
        return notes


@dataclass(frozen=True)
class Encoder:
    tokenizer_name: str | None
    """None if the model has none that is known."""
    vocab: int
    causal: bool = True
    """Whether labels are the row's own tokens, each predicted from those before it."""
    templating: Templating = field(default_factory=Templating)
    classes: Classes | None = None
    """For a classifier."""
    limit: int | None = None
    """The tokens that a classifier's text is cut to. Its end token stays."""
    leaves_out: bool = False
    """Whether a row that cannot be obeyed is left out and not refused, for a run that has trained on it before."""

    def __getstate__(self) -> dict[str, Any]:
        """Without the tokenizer, which another process loads for itself."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def tokenizer(self) -> Any:
        """The loaded tokenizer, or None for UTF-8 bytes."""
        name = self.tokenizer_name
        if name is None and not is_byte_vocabulary(self.vocab):
            raise DsccError(
                f"the model has no known tokenizer, and its vocabulary of {self.vocab:,} is not one of bytes", WAY_OUT
            )
        return None if name is None or name == BYTES else load_tokenizer(name)

    def stamp(self) -> object:
        """JSON data that changes when the tokens would."""
        model: list[object] = [self.vocab, self.causal, self.classes and asdict(self.classes), self.limit]
        model += [self.templating.template, self.leaves_out]
        try:
            tokenizer = self.tokenizer
        except DsccError:  # Rows of ids need none, and any others will raise this again.
            return [model, self.tokenizer_name]
        if tokenizer is None:
            return [model]
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else json.dumps(tokenizer.get_vocab(), sort_keys=True)
        # A template prints special tokens by their roles, which the rules know nothing of.
        specials = [
            tokenizer.special_tokens_map,
            tokenizer.split_special_tokens,
            tokenizer.model_max_length,
            self._ends,
        ]
        return [model, hashlib.sha256(rules.encode()).hexdigest(), specials, self._chat.stamp()]

    def encode(self, records: Iterable[Record], tally: Tally, most_carry_on: Callable[[], bool]) -> Iterator[Tokens]:
        """`most_carry_on()` is of the whole source, and is called only where it matters."""
        waiting, size = list[Passage](), 0
        for record in records:
            for item in self._read(record, tally, most_carry_on):
                if isinstance(item, Passage):
                    waiting.append(item)
                    size += len(item.text) + 16
                if isinstance(item, Tokens) or size > _CHARACTERS_AT_ONCE:
                    yield from map(self._checked, self._documents(waiting, tally))
                    waiting, size = [], 0
                if isinstance(item, Tokens):
                    yield self._checked(item)
        yield from map(self._checked, self._documents(waiting, tally))

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self.tokenizer, self.templating)

    def _read(self, record: Record, tally: Tally, most_carry_on: Callable[[], bool]) -> Iterable[Tokens | Passage]:
        if not isinstance(record, Row):
            if self.classes:
                raise DsccError(f"{record.where} is a plain text, and a classifier needs rows with a text and a label")
            return [record]
        columns = Columns(record)
        items: Iterable[Tokens | Passage] | LeftOut
        try:
            if self.classes:
                items = self._classified(columns, self.classes, tally)
            else:
                items = self._row(columns, tally, most_carry_on)
        except Unobeyable:
            if not self.leaves_out:
                raise
            items = LeftOut("cannot be trained as they are written, and a new run would refuse them")
        tally.rows += 1
        if isinstance(items, LeftOut):
            tally.fates[f"are left out, as they {items.reason}"] += 1
            tally.plain &= items is NO_TEXT
            return []
        if len(tally.unused) <= _NAMES_SHOWN:
            tally.unused |= dict.fromkeys(columns.unused())
        return items

    def _row(
        self, columns: Columns, tally: Tally, most_carry_on: Callable[[], bool]
    ) -> Iterable[Tokens | Passage] | LeftOut:
        if not self.leaves_out:  # Such a run has trained on the row's other columns.
            require_obeyable(columns)
        if is_rejected(columns):
            return LeftOut("have a label of false")
        if key := ids_column(columns):
            tally.plain &= not columns.first(*PACKING)
            sequences = given_tokens(columns, key, causal=self.causal)
            if len(sequences) > 1:
                tally.fates.update(["pack several sequences, which get a row each"])
            return sequences
        shape = shape_of(columns, has_template=lambda: bool(self._chat.sources))
        if isinstance(shape, LeftOut):
            return shape
        if not self.leaves_out:
            require_answer_trained(columns, shape)
        if isinstance(shape, Passage):
            tally.plain &= not columns.names_any("text") or columns.peek("text") is shape.text
            pieces = (shape.text[start : start + _PIECE] for start in range(0, len(shape.text), _PIECE))
            return passages(shape.where, pieces) if len(shape.text) > _CHARACTERS_AT_ONCE else [shape]
        tally.plain = False
        if not self.causal:
            raise DsccError(
                f"{columns.where} is a conversation, and the model does not predict the next token",
                "give rows with input_ids and labels",
            )
        if isinstance(shape, Completion) and self._joins(shape, tally, most_carry_on):
            return [self._joined(shape)]
        return [self._conversation(shape.turns if isinstance(shape, Completion) else shape, tally)]

    def _conversation(self, conversation: Conversation, tally: Tally) -> Tokens:
        encoded = self._chat.encode(conversation)
        tally.templated = True
        tally.fates.update(f"have {part} that the chat template leaves out" for part in sorted(encoded.omitted))
        return Tokens.masked(conversation.where, encoded.ids, encoded.trained)

    def _joins(self, completion: Completion, tally: Tally, most_carry_on: Callable[[], bool]) -> bool:
        """A template would break a sentence that the answer carries on, and a prompt may have been through it."""
        if completion.is_instruction or self.templating.template or not self._chat.sources:
            return not self._chat.sources
        if self._chat.has_tags(completion.prompt):
            tally.fates[_JOINED.format("their prompts have its tags already")] += 1
            return True
        joins = most_carry_on()
        if joins and completion.carries_on:
            tally.fates[_JOINED.format("their completions carry on their prompts")] += 1
        elif joins:
            tally.fates[_JOINED.format("most others are, though no white space parts prompt and completion")] += 1
        elif completion.carries_on:
            tally.fates["get the chat template like the others, though white space parts prompt and completion"] += 1
        return joins

    def most_carry_on(self, records: Iterable[Record]) -> bool:
        """Whether over half of the completions carry on their prompts. One row's white space may be an accident."""
        votes = Counter[bool]()
        for columns in (Columns(record) for record in records if isinstance(record, Row)):
            with suppress(DsccError):  # The row is refused, or left out, when its turn comes.
                is_other = is_rejected(columns) or ids_column(columns) or not columns.first("prompt")
                shape = None if is_other else shape_of(columns, has_template=lambda: True)
                if isinstance(shape, Completion) and not shape.is_instruction and not self._chat.has_tags(shape.prompt):
                    votes[shape.carries_on] += 1
        return votes[True] > votes[False]

    def _joined(self, completion: Completion) -> Tokens:
        """A token that spans the joint is the answer's."""
        where = completion.turns.where
        joined = Passage(where, completion.prompt + completion.answer, first=True, last=True)
        start = Passage(where, completion.prompt, first=True, last=False)
        ids, prompt = (tokens.ids for tokens in self._documents([joined, start], Tally()))
        agrees = ids[: len(prompt)] == prompt[: len(ids)]
        answer_start = np.append(agrees, False).argmin()
        return Tokens.masked(where, ids, np.arange(len(ids)) >= answer_start)

    def _classified(self, columns: Columns, classes: Classes, tally: Tally) -> list[Tokens] | LeftOut:
        if not columns.names_any("label", "labels"):
            raise DsccError(f"{columns.where} has no label: its columns are {columns}", "a classifier needs one")
        if (label := columns.take("label", "labels")) is None:
            return LeftOut("have no label")
        if columns.first("input_ids"):
            ids, kept = numbers(columns, "input_ids"), 0
            ids = ids[numbers(columns, "attention_mask", len(ids)) != 0] if columns.first("attention_mask") else ids
        elif (text := text_of(columns, "sentence")).strip():
            ids, kept = self._classifier_ids(text, columns.where)
        else:
            return NO_TEXT
        if len(ids) > self._longest:
            tally.fates[f"are cut to {self._longest} tokens"] += 1
            ids = np.concatenate([ids[: self._longest - kept], ids[len(ids) - kept :]])
        return [Tokens(columns.where, ids, classes.stored(label, columns.where))]

    @cached_property
    def _longest(self) -> int:
        """A config may count positions that no token can have, as RoBERTa's does, and its tokenizer does not."""
        has_tokenizer = self.tokenizer_name not in (None, BYTES)
        return int(min(self.limit or sys.maxsize, self.tokenizer.model_max_length if has_tokenizer else sys.maxsize))

    def _classifier_ids(self, text: str, where: str) -> tuple[Any, int]:
        """The tokens as the tokenizer gives them to the model later, and how many of them it has put at the end."""
        if self.tokenizer is None:
            return next(self._documents([Passage(where, text, first=True, last=False)], Tally())).ids, 0
        encoded = self.tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        head, tail = ([*mask, 0].index(0) for mask in (added, added[::-1]))
        # The text may have them already.
        ids = ids[head:] if ids[:head] == ids[head : 2 * head] else ids
        ids = ids[:-tail] if tail and ids[-tail:] == ids[-2 * tail : -tail] else ids
        return np.array(ids, np.int64), tail

    @cached_property
    def _ends(self) -> tuple[list[int], list[int]]:
        """The tokens before and after a document."""
        tokenizer = self.tokenizer
        start = [token for token in tokenizer.encode("a")[:1] if token in tokenizer.all_special_ids]
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        return [token for token in start if token != tokenizer.unk_token_id], [] if end is None else [end]

    def _documents(self, waiting: list[Passage], tally: Tally) -> Iterator[Tokens]:
        if not waiting:
            return
        if self.tokenizer is None:
            if self.vocab < BYTE_VALUES:
                raise DsccError(
                    f"the model's vocabulary of {self.vocab} is too small for bytes of text",
                    f"give it a vocabulary of {BYTE_VALUES} or more, or give another --tokenizer, or rows of input_ids",
                )
            for passage in waiting:
                text = passage.text
                if passage.last and not text.endswith("\n"):
                    text += "\n"
                yield Tokens(
                    passage.where, np.frombuffer(text.encode(), np.uint8).astype(np.int64), goes_on=not passage.last
                )
            return
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded, (start, end) = self.tokenizer([passage.text for passage in waiting], **options), self._ends
        opening, closing = (tuple(self.tokenizer.convert_ids_to_tokens(tokens)) for tokens in (start, end))
        for passage, ids in zip(waiting, encoded["input_ids"], strict=True):
            has_start = passage.first and passage.text.lstrip().startswith(opening)
            has_end = passage.last and passage.text.rstrip().endswith(closing)
            tally.plain &= not (has_start or has_end)
            before = start if passage.first and not has_start else []
            after = end if passage.last and not has_end else []
            yield Tokens(passage.where, np.array(before + ids + after, np.int64), goes_on=not passage.last)

    def _checked(self, tokens: Tokens) -> Tokens:
        labels = None if self.classes else tokens.labels
        wanted = tokens.ids[:0] if labels is None else labels[labels != IGNORED]
        for kind, values in (("token", tokens.ids), ("label", wanted)):
            if len(outside := values[(values < 0) | (values >= self.vocab)]):
                raise DsccError(
                    f"{tokens.where} has {kind} {outside[0]}, outside the model's vocabulary of {self.vocab}",
                    "the tokenizer that made it does not fit this model",
                )
        return tokens

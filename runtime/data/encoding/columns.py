"""Tells what a row is by its columns, in any letter case."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from dscc.runtime.data.encoding.turns import (
    ASSISTANT,
    Conversation,
    Unobeyable,
    conversation,
    listed_turns,
    spelled_turns,
)
from dscc.runtime.data.reading.records import Passage, Record, Row, require_prose
from dscc.runtime.spec.errors import DsccError

TEXTS, IDS = ("text", "content"), ("input_ids", "tokens", "ids", "idx")
_TURNS = ("messages", "conversations", "conversation")
_QUESTIONS, _ANSWERS = ("prompt", "instruction"), ("completion", "output", "response")
_VERDICTS = {
    **dict.fromkeys(("true", "yes", "good", "correct", "chosen", "accepted", "desirable"), True),
    **dict.fromkeys(("false", "no", "bad", "incorrect", "wrong", "rejected", "undesirable"), False),
}
_END_TAGS = re.compile(r"(\s*<[^<>\s]+>){0,3}\s*")


class Columns:
    """A row's values by their names in lower case. It remembers which have been read."""

    def __init__(self, row: Row) -> None:
        self.where, self._values, self._read = row.where, row.values, set[Any]()
        self._keys = {str(key).lower(): key for key in row.values}
        for key in sorted(row.values, key=lambda key: str(key).islower()):  # Of `Text` and `text`, the second counts.
            if row.values[key] is not None:
                self._keys[str(key).lower()] = key

    def first(self, *names: str) -> str | None:
        """The first of these that has a value."""
        return next((name for name in names if name in self._keys and self._values[self._keys[name]] is not None), None)

    def names_any(self, *names: str) -> bool:
        """Whether it has one of these, if only as a null."""
        return not self._keys.keys().isdisjoint(names)

    def take(self, *names: str) -> Any:
        """The first value among these, or None."""
        if (name := self.first(*names)) is None:
            return None
        self._read.add(self._keys[name])
        return self._values[self._keys[name]]

    def peek(self, name: str) -> Any:
        return self._values.get(self._keys.get(name, name))

    def unused(self) -> list[str]:
        return [str(key) for key, value in self._values.items() if value is not None and key not in self._read]

    def __str__(self) -> str:
        return ", ".join(map(str, self._values)) or "none"


@dataclass(frozen=True)
class Completion:
    """A prompt and its answer as text, which are joined unless a chat template makes turns of them."""

    prompt: str
    answer: str
    turns: Conversation
    is_instruction: bool
    """Whether it is one of Alpaca's, whose text is never meant to be carried on."""

    @property
    def carries_on(self) -> bool:
        """Whether the answer looks like the rest of the prompt's text: there is white space where they meet."""
        return self.prompt[-1:].isspace() or self.answer[:1].isspace()


@dataclass(frozen=True)
class LeftOut:
    reason: str


Shape = Conversation | Completion | Passage | LeftOut
NO_TEXT = LeftOut("have no text")


def ids_column(columns: Columns) -> str | None:
    # Beside a text, a column such as `tokens` is likelier to be a count or a list of words.
    return columns.first(*IDS[:1] if columns.first(*_TURNS, *TEXTS, *_QUESTIONS) else IDS)


def is_rejected(columns: Columns) -> bool:
    """Whether its `label` calls it a bad example."""
    rating = _rating(columns)
    if rating is None or not (rating <= 0 or rating == 1):
        return False
    columns.take("label")
    return rating <= 0


def _rating(columns: Columns) -> float | None:
    """Its `label` as a number, with 1 for a good example. None if it has none, or that names a class.

    The label of a plain text is a class, unless it is a truth value. So is one that repeats the row's answer.
    """
    label = columns.peek("label")
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    if isinstance(label, bool):
        return label
    if not columns.first(*_TURNS, *_QUESTIONS, *IDS[:1]):
        return None
    if not isinstance(label, str):
        return label if isinstance(label, int | float) else None
    if label == columns.peek(columns.first(*_ANSWERS) or ""):
        return None
    try:
        return float(label)
    except ValueError:
        return _VERDICTS.get(label.strip().lower())


def require_obeyable(columns: Columns) -> None:
    """Refuses a row whose columns ask for another loss than that on examples."""
    _require_no_preferences(columns)
    rating = _rating(columns)
    if rating is not None and 0 < rating < 1:
        raise Unobeyable(
            f"{columns.where} has a label of {rating:g}, and a row is either trained or left out",
            "give 1 to train it, or 0 not to; to train on all rows, drop the column",
        )


def require_answer_trained(columns: Columns, shape: Shape) -> None:
    """Refuses a text, or turns that end in a question, whose answer is in a column that is not read."""
    name = columns.first(*_ANSWERS, "answer")
    if name is None or name not in map(str.lower, columns.unused()):
        return
    answer = str(columns.peek(name)).strip()
    if isinstance(shape, Passage):
        question = columns.first(*TEXTS)
        _, found, rest = shape.text.rpartition(answer) if answer else ("", "", "")
        # Beside an instruction, a text that has the answer anywhere is the two in some model's format.
        is_trained = bool(found and (columns.first(*_QUESTIONS) or _END_TAGS.fullmatch(rest)))
    elif isinstance(shape, Conversation):
        question = columns.first(*_TURNS)
        is_trained = question is None or shape.turns[-1]["role"] == ASSISTANT
    else:
        return
    if answer and not is_trained:
        raise Unobeyable(
            f"{columns.where} has an answer in {name}, and only its {question} would be trained",
            f"to learn the answer, name the two prompt and completion; to train on the {question} alone, drop {name}",
        )


def _require_no_preferences(columns: Columns) -> None:
    """A pair is taken only where the row also says what to train on, and that is the chosen one."""
    if not columns.first("chosen", "rejected"):
        return
    wanted, chosen = columns.peek(columns.first(*_TURNS, *_ANSWERS, *TEXTS) or ""), columns.peek("chosen")
    wanted, chosen = spelled_turns(wanted, columns.where), spelled_turns(chosen, columns.where)
    if wanted is None or not _ends_with(wanted, chosen):
        raise Unobeyable(
            f"{columns.where} is a pair of preferences, chosen and rejected, and dscc trains on examples",
            "to learn the chosen answers, rename chosen to completion (or to messages, or text), and drop rejected",
        )


def _ends_with(value: Any, end: Any) -> bool:
    """Of two texts, two lists of turns, or a list of turns and the text of its last."""
    if isinstance(value, list) and isinstance(end, str):
        return bool(value) and isinstance(value[-1], Mapping) and value[-1].get("content") == end
    if type(value) is not type(end) or not isinstance(end, str | list):
        return False
    return bool(value[len(value) - len(end) :] == end)


def shape_of(columns: Columns, *, has_template: Callable[[], bool]) -> Shape:
    """The shape of a row that is not tokens.

    A row of no known shape is refused without a tokenizer.
    """
    where = columns.where
    if columns.first(*_TURNS):
        return _conversation(columns, [], listed_turns(columns.take(*_TURNS), where))
    # Without a template, an instruction's own `text` is the better joining of its parts.
    is_joined = columns.first(*TEXTS) and not columns.first("completion") and not has_template()
    if columns.first(*_QUESTIONS) and columns.first(*_ANSWERS) and not is_joined:
        return _completion(columns)
    if columns.first(*TEXTS) is None and columns.names_any(*_QUESTIONS) and columns.names_any(*_ANSWERS):
        return _completion(columns)
    text = text_of(columns)
    return Passage(where, text, first=True, last=True) if text.strip() else NO_TEXT


def text_of(columns: Columns, *other_names: str) -> str:
    names = (*TEXTS, *other_names)
    filled = [name for name in names if isinstance(text := columns.peek(name), str) and text.strip()]
    text = columns.take(*filled or names)
    if not columns.names_any(*names) or not isinstance(text, str | None):
        raise DsccError(
            f"{columns.where} has nothing to train on: its columns are {columns}",
            "give each row a text, a list of turns as messages, a prompt and a completion, or input_ids",
        )
    return _whole_characters(text or "", columns.where)


def _completion(columns: Columns) -> Shape:
    where, is_instruction = columns.where, columns.first(*_QUESTIONS) != "prompt"
    if columns.first("instruction") and columns.first("input") and not columns.first("completion"):
        is_instruction = True  # A `prompt` beside them is the two in some model's format.
    question = columns.take("instruction") if is_instruction else columns.take("prompt")
    prompt = _text_or_turns(spelled_turns(question, where), where)
    answer = _text_or_turns(spelled_turns(columns.take(*_ANSWERS), where), where)
    if is_instruction and isinstance(prompt, str):
        detail = _text_or_turns(columns.take("input", "context"), where)
        prompt = "\n\n".join(part for part in (prompt, str(detail)) if part.strip())
    if not (answer.strip() if isinstance(answer, str) else answer):
        return LeftOut("have no answer")
    context = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = [{"role": ASSISTANT, "content": answer}] if isinstance(answer, str) else answer
    history = _history(columns) if is_instruction else []
    turns = _conversation(columns, [], [*history, *context, *messages]) if history else None
    turns = turns or _conversation(columns, context, messages)
    if not isinstance(prompt, str) or not isinstance(answer, str):
        return turns
    if is_instruction:
        prompt = "".join(f"{turn['content']}\n\n" for turn in turns.turns[:-1])
    elif len(turns.turns) > 2:  # It has a system prompt.
        prompt = f"{turns.turns[0]['content']}\n\n{prompt}"
    return Completion(prompt, answer, turns, is_instruction)


def _history(columns: Columns) -> list[Any]:
    """The earlier pairs of an instruction and its answer."""
    pairs = listed_turns(columns.take("history") or [], columns.where)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise DsccError(f"history in {columns.where} is no list of pairs", "write each as [instruction, output]")
    return [{"role": role, "content": x} for pair in pairs for role, x in zip(("user", ASSISTANT), pair, strict=True)]


def _conversation(columns: Columns, context: list[Any], messages: list[Any]) -> Conversation:
    parts = columns.take("tools", "functions"), columns.take("chat_template_kwargs"), columns.where
    found = conversation(context, messages, *parts)
    if found.turns[0]["role"] == "system" or not columns.first("system", "system_prompt"):
        return found
    if system := _text_or_turns(columns.take("system", "system_prompt"), columns.where):
        return conversation([{"role": "system", "content": system}, *context], messages, *parts)
    return found


def _text_or_turns(value: Any, where: str) -> str | list[Any]:
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, str | None):
        return _whole_characters(value or "", where)
    return [value] if isinstance(value, Mapping) else listed_turns(value, where)


def _whole_characters(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DsccError(f"the text in {where} holds {text[error.start]!a}, which is half a character") from None
    return text


def with_lone_column_as_text(records: Iterable[Record]) -> Iterator[Record]:
    """The first row decides. Otherwise a row that lacks its text would give its id in the text's place."""
    rest = iter(records)
    start = list(islice(rest, 1))
    columns = start[0].values if start and isinstance(start[0], Row) else {}
    known = {*_TURNS, *TEXTS, *IDS, "chosen", "rejected"}
    texts = (key for key, x in columns.items() if str(key).lower() not in known and isinstance(x, str))
    lone = next(texts, None) if len(columns) == 1 else None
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

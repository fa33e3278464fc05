"""Renders conversations with a chat template, and tells where the fields of their turns end up."""

import datetime
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dscc.runtime.data.encoding.turns import ASSISTANT, REASONING, Turn, is_parts

Field = tuple[int, str]
"""A turn's index, and CONTENT, a key of its reasoning, or CALL with a number."""
CONTENT, CALL = "content", "call"

# Digits come through any change of case and any escaping.
_ANCHOR = "90817263{:07}5463"
_ANCHORS = re.compile(r"90817263(\d{7})5463")
_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,40}\]"
_LONGEST_TAG = 64
_CALL_ID = "123456789"
_DIRECTIVE = re.compile(r"%[-_0^#]?[a-zA-Z]")
# A template is given no functions, so a macro stands in for the one that reads the clock.
_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set state = namespace(text=part) %}"
    "{% for code, value in dscc_date.items() %}{% set state.text = state.text.replace(code, value) %}{% endfor %}"
    "{{ state.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


def printed_date(source: str, date: str) -> dict[str, str]:
    """What each directive of `strftime` in a template stands for at the start of that day."""
    codes = sorted(set(_DIRECTIVE.findall(source))) if "strftime_now" in source else []
    return {code: datetime.datetime.fromisoformat(date).strftime(code) for code in codes}


@dataclass(frozen=True)
class Rendered:
    text: str
    places: dict[Field, int]
    """A place within each field that the text shows."""


@dataclass(frozen=True)
class Anchored:
    """Turns with a number written into each field, which shows where the template puts that field."""

    turns: list[Turn]
    fields: list[Field]


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    source: str
    date: str
    options: Mapping[str, Any]

    def apply(self, turns: list[Turn], tools: Any = None, **options: Any) -> Any:
        return self.tokenizer.apply_chat_template(turns, tools=tools, **self._arguments | options)

    def text(self, turns: list[Turn], tools: Any = None, *, prompt: bool = False) -> str:
        return str(self.apply(turns, tools, tokenize=False, add_generation_prompt=prompt))

    def render(self, anchored: Anchored, tools: Any, count: int | None = None, *, prompt: bool = False) -> Rendered:
        """The first `count` turns, without their anchors."""
        text, *rest = _ANCHORS.split(self.text(anchored.turns[:count], tools, prompt=prompt))
        places = dict[Field, int]()
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            places.setdefault(anchored.fields[int(number)], len(text))
            text += following
        return Rendered(text, places)

    def anchored(self, turns: list[Turn], *, at_end: bool = True) -> Anchored:
        """Anchors go inside any tags and white space, as templates test for those and strip them."""
        fields = list[Field]()

        def marked(text: Any, field: Field) -> Any:
            if is_parts(text) and text:
                return [*text[:-1], {**text[-1], "text": marked(text[-1]["text"], field)}]
            bare = self.tags.sub(lambda tag: " " * len(tag[0]), text) if isinstance(text, str) else ""
            if not bare.strip():
                return text
            place = len(bare.rstrip()) if at_end else len(bare) - len(bare.lstrip())
            fields.append(field)
            return text[:place] + _ANCHOR.format(len(fields) - 1) + text[place:]

        def marked_turn(index: int, turn: Turn) -> Turn:
            turn = turn | {key: marked(turn[key], (index, key)) for key in (CONTENT, *REASONING) if key in turn}
            calls = enumerate(turn.get("tool_calls", ()))
            named = [_changed(call, "name", marked, (index, f"{CALL} {number}")) for number, call in calls]
            return turn | ({"tool_calls": named} if named else {})

        return Anchored([marked_turn(index, turn) for index, turn in enumerate(turns)], fields)

    def spelled(self, turns: list[Turn]) -> list[Turn]:
        """`turns` with contents and arguments of the types that this template prints rightly."""
        return [self._spelled(turn) for turn in turns]

    def shared(self, first: str, second: str) -> int:
        """The length of what two texts start with alike, short of a tag that only starts alike."""
        differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
        size = next(differences, min(len(first), len(second)))
        window = max(0, size - _LONGEST_TAG), size + _LONGEST_TAG
        tags = (tag for text in (first, second) for tag in self.tags.finditer(text, *window))
        return min((tag.start() for tag in tags if tag.start() < size < tag.end()), default=size)

    @cached_property
    def tags(self) -> re.Pattern[str]:
        """The tokenizer's added tokens, and whatever else looks like one."""
        odd = (token for token in self.tokenizer.get_added_vocab() if token.strip() and not re.fullmatch(_TAG, token))
        return re.compile("|".join([*map(re.escape, sorted(odd, key=len, reverse=True)), _TAG]))

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        date = printed_date(self.source, self.date)
        clock = {"chat_template": _CLOCK + self.source, "dscc_date": date} if date else {}
        return {**self.options, "chat_template": self.source, **clock}

    def _spelled(self, turn: Turn) -> Turn:
        content = turn.get(CONTENT)
        if "tool_calls" in turn and content is None and self._needs_content:
            content = ""
        if is_parts(content) and content is not None and not self._takes_parts:
            content = "".join(part["text"] for part in content)
        if isinstance(content, str) and not self._takes_text and self._takes_parts:
            content = [{"type": "text", "text": content}]
        if isinstance(content, list | Mapping) and not is_parts(content) and not self._takes_objects:
            content = _json(content)
        turn = turn if content is None else turn | {CONTENT: content}
        if "tool_calls" in turn and self._needs_json_text:
            return turn | {"tool_calls": [_changed(call, "arguments", _json) for call in turn["tool_calls"]]}
        return turn

    @cached_property
    def _takes_text(self) -> bool:
        return self._shows([{"role": role, CONTENT: f"{role}-probe"} for role in ("user", ASSISTANT)])

    @cached_property
    def _takes_parts(self) -> bool:
        roles = ("user", ASSISTANT)
        return self._shows([{"role": x, CONTENT: [{"type": "text", "text": f"{x}-probe"}]} for x in roles])

    @cached_property
    def _takes_objects(self) -> bool:
        """As the result of a tool."""
        result = {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, CONTENT: {"text": "tool-probe"}}
        return self._shows([*_calling(_json({}) if self._needs_json_text else {}, content=""), result], "tool-probe")

    @cached_property
    def _needs_json_text(self) -> bool:
        arguments = {"text": "call-probe"}
        as_object, as_text = (self._shows(_calling(x, content=""), "call-probe") for x in (arguments, _json(arguments)))
        return as_text and not as_object

    @cached_property
    def _needs_content(self) -> bool:
        """Beside tool calls."""
        arguments = {"text": "call-probe"}
        return not self._shows(_calling(_json(arguments) if self._needs_json_text else arguments), "call-probe")

    def _shows(self, turns: list[Turn], *words: str) -> bool:
        """Whether the words come out, and not as part of a Python object."""
        with suppress(Exception):  # A template may raise whatever it likes.
            text = self.text(turns)
            return "{'" not in text and all(word in text for word in words or ("user-probe", "assistant-probe"))
        return False


def _calling(arguments: Any, **fields: str) -> list[Turn]:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": "f", "arguments": arguments}}
    return [{"role": "user", CONTENT: "a"}, {"role": ASSISTANT, **fields, "tool_calls": [call]}]


def _changed(call: Mapping[str, Any], key: str, change: Callable[..., Any], *args: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], key: change(call["function"][key], *args)}}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

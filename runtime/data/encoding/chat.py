"""Turns a conversation into tokens, and says which of them the assistant would generate."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dscc.runtime.data.encoding.spans import Delimiters, Span, Transcript, UnclearTurns
from dscc.runtime.data.encoding.template import CALL, CONTENT, Template, printed_date
from dscc.runtime.data.encoding.tokenizer import Templating
from dscc.runtime.data.encoding.turns import ASSISTANT, REASONING, Conversation, Unobeyable
from dscc.runtime.spec.errors import DsccError

Mask = NDArray[np.bool_]

_MARKED = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_ANOTHER = "give another template with --chat-template"


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    trained: Mask
    omitted: set[str]
    """What the template leaves out of the text."""


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    """None for bytes."""
    templating: Templating
    _templates: dict[str, Template] = field(default_factory=dict)
    _delimiters: dict[int, Delimiters] = field(default_factory=dict)

    @cached_property
    def sources(self) -> list[str]:
        """The source of each template that a conversation may get."""
        if self.tokenizer is None:
            return []
        own = self.templating.template or self.tokenizer.chat_template
        if isinstance(own, dict):
            return list(own.values())
        return [own] if own else []

    def stamp(self) -> object:
        return [[source, printed_date(source, self.templating.date)] for source in self.sources]

    def has_tags(self, text: str) -> bool:
        """Whether a text holds a special token of the template's, and so has been through it."""
        return any(tag in text for tag in self._tags)

    @cached_property
    def _tags(self) -> list[str]:
        tokens = (token for token in self.tokenizer.get_added_vocab() if token.strip())
        return [token for token in tokens if any(token in source for source in self.sources)]

    def encode(self, conversation: Conversation) -> Encoded:
        where = conversation.where
        if not self.sources:
            raise DsccError(
                f"{where} is a conversation, and the model has no chat template",
                "add --chat-template FILE, or train a model whose tokenizer has one, such as an Instruct version",
                "a template needs a tokenizer other than bytes" if self.tokenizer is None else None,
            )
        try:
            return self._encoded(conversation)
        except DsccError:
            raise
        except UnclearTurns as error:
            raise Unobeyable(
                f"the chat template does not show where the assistant's turns in {where} are: {error}",
                f"{_ANOTHER}, such as a copy with {{% generation %}} marks round those turns",
            ) from None
        except Exception as error:  # A template may raise whatever it likes.
            raise DsccError(f"the chat template fails on {where}: {error}", f"change the row, or {_ANOTHER}") from error

    def _encoded(self, conversation: Conversation) -> Encoded:
        template, tools = self._template(conversation), conversation.tools
        turns = template.spelled(conversation.turns)
        text = template.text(turns, tools)
        marks = self._marks(template, turns, tools) if _MARKED.search(template.source) else None
        omitted = {"tools"} if tools and "tools" not in template.source else set()
        try:
            transcript = Transcript(template, self._delimiters_of(template), turns, tools, text)
            omitted |= _omitted(transcript, conversation)
            spans, stop = _spans(transcript, conversation.trained, marks)
        except UnclearTurns:
            if marks is None or conversation.trained != [turn["role"] == ASSISTANT for turn in turns]:
                raise
            spans, stop = marks, ""
        ids, offsets = self._tokenised(text + stop)
        return Encoded(ids, _covered(text + stop, offsets, spans), omitted)

    def _template(self, conversation: Conversation) -> Template:
        source = self.templating.template or self.tokenizer.get_chat_template(tools=conversation.tools)
        key = source + json.dumps(conversation.options, sort_keys=True, default=str)
        if key not in self._templates:
            if len(self._templates) > 100:  # The options may differ in every row.
                self._templates.clear()
                self._delimiters.clear()
            self._templates[key] = Template(self.tokenizer, source, self.templating.date, conversation.options)
        return self._templates[key]

    def _delimiters_of(self, template: Template) -> Delimiters:
        if id(template) not in self._delimiters:
            self._delimiters[id(template)] = Delimiters.of(template)
        return self._delimiters[id(template)]

    def _marks(self, template: Template, turns: list[Any], tools: Any) -> list[Span]:
        """The stretches of the text that the template marks as generated."""
        options = {"return_offsets_mapping": True, "verbose": False}
        encoded = template.apply(
            turns, tools, return_dict=True, return_assistant_tokens_mask=True, tokenizer_kwargs=options
        )
        edges, offsets = np.flatnonzero(np.diff([0, *encoded["assistant_masks"], 0])), encoded["offset_mapping"]
        return [(offsets[first][0], offsets[after - 1][1]) for first, after in edges.reshape(-1, 2)]

    def _tokenised(self, text: str) -> tuple[list[int], list[Span]]:
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], encoded["offset_mapping"]


def _omitted(transcript: Transcript, conversation: Conversation) -> set[str]:
    """What the template leaves out. It must keep the answers and the calls, which are there to be learnt."""
    missing, omitted = transcript.missing(), set()
    for index, name in missing:
        turn = conversation.turns[index]
        if name.startswith(CALL):
            raise Unobeyable(
                f"the chat template leaves out a tool call in {conversation.where}, so it could not be learnt",
                f"{_ANOTHER}, or write the call into the turn's content as the model should say it",
            )
        if name in REASONING:
            if all((index, key) in missing for key in REASONING if turn.get(key)):
                omitted.add("reasoning")
        elif turn["role"] != ASSISTANT:
            omitted.add(f"turns of the {turn['role']}")
        elif "tool_calls" in turn:
            omitted.add("words beside tool calls")
        elif transcript.template.tags.search(str(turn[CONTENT])):  # It may be reasoning and no more.
            omitted.add("reasoning")
        elif conversation.trained[index]:
            raise UnclearTurns("it leaves one out")
    return omitted


def _spans(transcript: Transcript, trained: list[bool], marks: list[Span] | None) -> tuple[list[Span], str]:
    """What is trained, and the stop token that has to follow the text for that."""
    answers = (index for index, turn in enumerate(transcript.turns) if turn["role"] == ASSISTANT)
    found = {index: transcript.spans(index) for index in answers if trained[index] or marks is not None}
    wanted = {index: spans for index, spans in found.items() if trained[index]}
    others = list[Span]()
    if marks is not None:
        # Marks choose among the turns and within them. They add no prompt to a turn, and take no stop token from it.
        every = [span for spans in found.values() for span in spans]
        others = [mark for mark in marks if not _overlaps([mark], every)]
        chosen = {index: inside for index, spans in wanted.items() if (inside := _overlaps(marks, spans))}
        wanted = {
            index: [*inside, _closing(transcript, index, found[index], inside)] for index, inside in chosen.items()
        }
    spans = [span for spans in wanted.values() for span in spans] + others
    stop = transcript.missing_stop() if len(trained) - 1 in wanted else ""
    if stop:
        end = len(transcript.text)
        spans.append((end, end + len(stop)))
    return spans, stop


def _closing(transcript: Transcript, index: int, spans: list[Span], marked: list[Span]) -> Span:
    """What follows both the turn's words and its marks."""
    start = max(transcript.last_place(index) or 0, max(end for _, end in marked))
    return start, max(start, spans[-1][1])


def _overlaps(first: list[Span], second: list[Span]) -> list[Span]:
    return [(max(a, c), min(b, d)) for a, b in first for c, d in second if max(a, c) < min(b, d)]


def _covered(text: str, offsets: list[Span], spans: list[Span]) -> Mask:
    """The tokens that reach into a span, but for a header's that has only swallowed white space there."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    covered = np.zeros(len(offsets), bool)
    for start, end in spans:
        inside = np.flatnonzero((starts < end) & (np.maximum(ends, starts + 1) > start) & (start < end))
        for token in {*inside[:1], *inside[-1:]}:
            a, b = offsets[token]
            if text[a:b].strip() and not text[max(a, start) : min(b, end)].strip():
                inside = inside[inside != token]
        covered[inside] = True
    return covered

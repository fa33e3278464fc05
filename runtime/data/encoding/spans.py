"""Finds what the assistant would generate in a rendered conversation.

A template may print a turn differently once others follow, so a shorter conversation's text need not be the start of
a longer one's. Two texts are therefore compared from an anchor that both have: a turn starts where the text leaves the
prompt for it, and ends with the stop token in what the text shares with the conversation up to that turn.
"""

import json
from dataclasses import dataclass
from functools import cached_property

from dscc.runtime.data.encoding.template import CALL, CONTENT, Anchored, Rendered, Template
from dscc.runtime.data.encoding.turns import ASSISTANT, Turn

Span = tuple[int, int]


class UnclearTurns(Exception):
    """The template does not show where a turn is."""


@dataclass(frozen=True)
class Delimiters:
    """What a template puts round a plain answer."""

    prompt: str
    """The generation prompt."""
    header: str
    """What comes before an answer, where that is not the generation prompt."""
    stop: str
    """What ends an answer whether or not a turn follows. Empty if nothing does."""
    is_closed: bool
    """Whether anything ends the last answer."""

    @classmethod
    def of(cls, template: Template) -> "Delimiters":
        turns = [{"role": role, CONTENT: "a"} for role in ("user", ASSISTANT) * 2]
        probe = template.anchored(template.spelled(turns))
        question, answer = (0, CONTENT), (1, CONTENT)
        asked, prompted = (template.render(probe, None, 1, prompt=prompt) for prompt in (False, True))
        answered, continued = (template.render(probe, None, count) for count in (2, 4))
        if not all(field in x.places for x in (answered, continued) for field in (question, answer)):
            raise UnclearTurns("it does not print each turn of a plain conversation")
        footer, opening = (x.text[x.places[question] :] for x in (asked, prompted))
        between = answered.text[answered.places[question] : answered.places[answer] - 1]
        prompt, matched = opening[template.shared(footer, opening) :], template.shared(opening, between)
        has_prompt = matched > len(opening) - len(prompt)
        header = "" if has_prompt else between[matched:]
        last, inner = (x.text[x.places[answer] :] for x in (answered, continued))
        closing = last[: template.shared(last, inner)].strip()
        tags = template.tags.findall(closing)
        if template.tokenizer.eos_token in tags:
            stop = template.tokenizer.eos_token
        elif tags and not has_prompt and not header.strip():  # The last answer may be followed by a prompt.
            stop = tags[0]
        else:
            stop = tags[-1] if tags else closing
        return cls(prompt, header if header.strip() else "", stop, bool(last.strip()))


@dataclass(frozen=True)
class Transcript:
    """A conversation as a template prints it."""

    template: Template
    delimiters: Delimiters
    turns: list[Turn]
    tools: list[object] | None
    text: str

    @cached_property
    def _anchoring(self) -> tuple[Anchored, Rendered]:
        for at_end in (True, False):
            anchored = self.template.anchored(self.turns, at_end=at_end)
            rendered = self.template.render(anchored, self.tools)
            if rendered.text == self.text:
                return anchored, rendered
        raise UnclearTurns("what it prints round a turn depends on the turn's words")

    @property
    def _rendered(self) -> Rendered:
        return self._anchoring[1]

    def missing(self) -> list[tuple[int, str]]:
        """The fields that the text does not show."""
        return [field for field in self._anchoring[0].fields if field not in self._rendered.places]

    def spans(self, index: int) -> list[Span]:
        """The spans of the assistant's turn `index`, up to and with its stop token."""
        start = self._start(index)
        end = self._end(index, start)
        place = self._rendered.places.get((index, CONTENT), end)
        if place <= end:
            return [(start, end)]
        # The words of a turn that calls tools may be printed after their results.
        words, stop = str(self.turns[index][CONTENT]).strip(), self.delimiters.stop
        if (late := self.text.find(words, max(end, place - len(words)), place + len(words))) < 0:
            raise UnclearTurns("it prints a turn in pieces")
        after = late + len(words)
        return [(start, end), (late, after + len(stop) * self.text.startswith(stop, after))]

    def missing_stop(self) -> str:
        """Where the next turn's header is what stops a turn, the last turn has none: the one that would come."""
        if self.delimiters.is_closed or self.turns[-1]["role"] != ASSISTANT:
            return ""
        calls = self.turns[-1].get("tool_calls", ())
        results = [{"role": "tool", "name": x["function"]["name"], "tool_call_id": x.get("id")} for x in calls]
        following = [turn | {CONTENT: "a"} for turn in results or [{"role": "user"}]]
        longer = self.template.anchored([*self.turns, *self.template.spelled(following)])
        last, continued = (self.template.render(longer, self.tools, count) for count in (len(self.turns), None))
        ours, theirs = _tails(last, continued)
        rest = theirs[self.template.shared(ours, theirs) :]
        return rest[: self._through_tag(rest)]

    def last_place(self, index: int) -> int | None:
        return max(self._places(index), default=None)

    def _places(self, index: int) -> list[int]:
        return [place for (turn, _), place in self._rendered.places.items() if turn == index]

    def _start(self, index: int) -> int:
        template, anchored = self.template, self._anchoring[0]
        first = min(self._places(index), default=len(self.text))
        if index == 0:
            return self._after_header(0, first)
        prompt, rest = _tails(template.render(anchored, self.tools, index, prompt=True), self._rendered)
        origin, matched = len(self.text) - len(rest), template.shared(prompt, rest)
        start, usual = origin + matched, self.delimiters.prompt
        if matched < len(prompt) or (usual and self.text.startswith(usual, start)):
            closed, _ = _tails(template.render(anchored, self.tools, index), self._rendered)
            # After a tool's result, a template may ask for no header, and may then print one or not.
            if usual and prompt == closed:
                return start + len(usual) * self.text.startswith(usual, start)
            if matched < template.shared(prompt, closed):  # The turn before ends differently once this one follows.
                if self.turns[index - 1]["role"] == ASSISTANT:  # It may be joined to this one.
                    return self._header_in(origin, first) or start
                return self._after_header(origin, first)
        start += template.shared(self.delimiters.header, self.text[start:])
        if start > first:
            raise UnclearTurns("it prints the turns out of order")
        return start

    def _header_in(self, start: int, end: int) -> int | None:
        """The end of the longest piece of the assistant's header between two places."""
        header = self.delimiters.header or self.delimiters.prompt
        window = self.text[start:end]
        places = (place for place in range(len(window)) if header and window.startswith(header[:1], place))
        sizes = {place: self.template.shared(header, window[place : place + 2 * len(header)]) for place in places}
        best = max(sizes, key=sizes.__getitem__, default=None)
        return None if best is None or 2 * sizes[best] < len(header) else start + best + sizes[best]

    def _after_header(self, start: int, end: int) -> int:
        if (place := self._header_in(start, end)) is None:
            raise UnclearTurns("a turn of the assistant's does not follow the prompt for it")
        return place

    def _end(self, index: int, start: int) -> int:
        turn, stop = self.turns[index], self.delimiters.stop
        is_last = index + 1 == len(self.turns)
        through = self._rendered if is_last else self.template.render(self._anchoring[0], self.tools, index + 1)
        own = [field for field in through.places if field[0] == index and field in self._rendered.places]
        own = [field for field in own if field[1].startswith(CALL)] or own
        if own:
            anchor = max(own, key=through.places.__getitem__)
            origin, alone = self._rendered.places[anchor], through.text[through.places[anchor] :]
        else:  # It has no words.
            before = Transcript(self.template, self.delimiters, self.turns[: index + 1], self.tools, self._text(index))
            origin, alone = start, before.text[before._start(index) :]
        rest = self.text[origin:]
        shared = rest[: self.template.shared(alone, rest)]
        if stop and stop in shared:
            is_quoted = stop in json.dumps(turn, ensure_ascii=False, default=str)
            return origin + (shared.rindex(stop) if is_quoted else shared.index(stop)) + len(stop)
        if is_last or (self.delimiters.is_closed and not alone[len(shared) :].strip()):
            return origin + len(shared.rstrip())
        return origin + len(shared) + self._through_tag(rest[len(shared) :])

    def _text(self, index: int) -> str:
        return self.template.text(self.turns[: index + 1], self.tools)

    def _through_tag(self, text: str) -> int:
        """The end of the tag that a text starts with, after any white space; or 0."""
        tag = self.template.tags.match(text, len(text) - len(text.lstrip()))
        return tag.end() if tag else 0


def _tails(first: Rendered, second: Rendered) -> tuple[str, str]:
    """The two texts, from the last anchor of the first that both have."""
    anchor = max(first.places.keys() & second.places.keys(), key=first.places.__getitem__, default=None)
    if anchor is None:
        return first.text, second.text
    return first.text[first.places[anchor] :], second.text[second.places[anchor] :]

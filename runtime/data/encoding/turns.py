"""A conversation in the one spelling that chat templates take, from the many that data sets have."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dscc.runtime.spec.errors import DsccError

Turn = dict[str, Any]

ASSISTANT = "assistant"
REASONING = ("reasoning_content", "thinking", "reasoning")
_KEYS = {"from": "role", "value": "content"}
_KNOWN_KEYS = {*_KEYS, *_KEYS.values(), *REASONING, "tool_calls", "function_call", "weight", "train"}
_ROLES = {
    **{role: role for role in ("system", "user", ASSISTANT, "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
_CALLING_ROLES = ("function_call", "tool_call")
_OPENS_OBJECT = re.compile(r"\s*(\[\s*)?\{")
_OPENS_TURNS = re.compile(
    rf"""\s*\[\s*\{{\s*["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']\s*,\s*["'](content|value)["']""",
    re.IGNORECASE,
)


class Unobeyable(DsccError):
    """A row asks for what cannot be trained as it is written."""


@dataclass(frozen=True)
class Conversation:
    where: str
    turns: list[Turn]
    trained: list[bool]
    """For each turn, whether the loss is on it."""
    tools: list[Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further variables of the template, such as `enable_thinking`."""


def conversation(context: Iterable[Any], messages: Iterable[Any], tools: Any, options: Any, where: str) -> Conversation:
    """A conversation that trains the assistant's turns of `messages`, and none of the `context` before them."""
    before, after = ([_turn(item, where) for item in items] for items in (context, messages))
    turns = [turn for turn, _ in before + after]
    if not turns:
        raise DsccError(f"the conversation in {where} has no turns")
    trained = [False] * len(before) + [counts and turn["role"] == ASSISTANT for turn, counts in after]
    options = _parsed(options, "chat_template_kwargs", where) or {}
    if not isinstance(options, Mapping):
        raise DsccError(f"chat_template_kwargs in {where} is no object", 'write it as {"enable_thinking": false}')
    return Conversation(where, turns, trained, _objects(tools, "tools", where) or None, options)


def listed_turns(messages: Any, where: str) -> list[Any]:
    """A list of turns, which may be given as JSON text."""
    messages = _parsed(messages, "the list of turns", where)
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise _no_turns(where)
    return list(messages)


def spelled_turns(value: Any, where: str) -> Any:
    """The turns that a text spells in JSON or, as pandas writes lists, in Python. Any other value stays as it is.

    An answer may itself be JSON, so each object must have a role and say something, and one role must be a known one.
    """
    if not isinstance(value, str) or not _OPENS_OBJECT.match(value):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError) as error:
        parsed = _python_literal(value)
        reason = getattr(error, "msg", error)
        is_quoted = reason == "Extra data"  # More text follows the turns.
        if parsed is None and _OPENS_TURNS.match(value) and not is_quoted:
            raise Unobeyable(f"cannot read the list of turns in {where} as JSON: {reason}") from None
    items = parsed if isinstance(parsed, list) else [parsed]
    roles = [_role_of(item) for item in items]
    return items if all(roles) and any(role in _ROLES or role in _CALLING_ROLES for role in roles) else value


def _python_literal(text: str) -> Any:
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip())
    return None


def _role_of(item: Any) -> str | None:
    """In lower case. None for what is no turn."""
    turn = {_key(key): value for key, value in item.items()} if isinstance(item, Mapping) else {}
    says_something = not turn.keys().isdisjoint(("content", "tool_calls", "function_call"))
    role = turn.get("role")
    return role.lower() if isinstance(role, str) and says_something else None


def _no_turns(where: str) -> DsccError:
    return DsccError(f"the messages in {where} are no list of turns", 'write each as {"role": ..., "content": ...}')


def _turn(item: Any, where: str) -> tuple[Turn, bool]:
    """The turn, and whether it is meant to be learnt."""
    if not isinstance(item, Mapping):
        raise _no_turns(where)
    # A table gives each turn the keys of all, and a template takes a key that is present for one that is set.
    turn = {_key(key): value for key, value in item.items() if value is not None}
    if not (isinstance(role := turn.get("role"), str) and role):
        raise _no_turns(where)
    turn["role"] = _ROLES.get(role.lower(), role)
    if role.lower() in _CALLING_ROLES:
        turn |= {"role": ASSISTANT, "content": "", "tool_calls": turn.get("content")}
    if calls := _objects(turn.pop("tool_calls", None) or turn.pop("function_call", None), "tool_calls", where):
        turn["tool_calls"] = [_call(call, where) for call in calls]
    elif "content" not in turn:
        raise DsccError(f"the messages in {where} are no list of turns: one of the {role} has no content")
    if turn.get("tool_responses"):
        raise Unobeyable(
            f"a turn in {where} holds tool_responses", 'give each as a turn of its own, with the role "tool"'
        )
    if "content" in turn:
        turn["content"] = _content(turn["content"], turn["role"], where)
    weights = turn.pop("weight", 1), turn.pop("train", 1)
    for weight in weights:
        if weight not in (0, 1):
            raise Unobeyable(f"a turn in {where} has a weight of {weight!r:.40}", "give 1 to train it, or 0 not to")
    return turn, all(weights)


def _key(key: Any) -> str:
    name = str(key).lower()
    return _KEYS.get(name, name) if name in _KNOWN_KEYS else str(key)


def _content(content: Any, role: str, where: str) -> Any:
    """Text, or a list of parts that are text. A tool's may be any JSON."""
    if isinstance(content, str) or is_parts(content):
        return content
    if isinstance(content, int | float):
        return json.dumps(content)
    if role == "tool":
        return content
    raise Unobeyable(
        f"a turn of the {role} in {where} holds something other than text",
        "give its content as a string; for images or sound, return the model's tensors from dataset()",
    )


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    )


def _call(call: Mapping[str, Any], where: str) -> dict[str, Any]:
    if call.get("function") is None:
        function = {key: call.get(key) for key in ("name", "arguments")}
        call = {"type": "function", **{key: x for key, x in call.items() if key not in function}, "function": function}
    call = {key: value for key, value in call.items() if value is not None}
    function = call["function"]
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise DsccError(
            f"a tool call in {where} has no name", 'write it as {"function": {"name": .., "arguments": ..}}'
        )
    arguments = _parsed(function.get("arguments"), f"the arguments of {function['name']}", where)
    return {**call, "function": {**function, "arguments": {} if arguments is None else arguments}}


def _objects(value: Any, name: str, where: str) -> list[Any]:
    """One object or a list of them. The list or its items may be JSON text."""
    value = _parsed(value, name, where) or []
    items = [_parsed(item, name, where) for item in (value if isinstance(value, list | tuple) else [value])]
    if not all(isinstance(item, Mapping) or callable(item) for item in items):
        raise DsccError(f"{name} in {where} is no list of objects")
    return items


def _parsed(value: Any, name: str, where: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise Unobeyable(f"cannot read {name} in {where} as JSON: {getattr(error, 'msg', error)}") from None

"""What every command does with its arguments: it adds those of `--config`, and says which one a later one replaces."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from dscc.cli.errors import reporting
from dscc.cli.run_file import read_run_file
from dscc.runtime.spec.errors import DsccError, nearest
from dscc.runtime.spec.terminal import say
from dscc.runtime.system.launchers import is_first

_KEYS = {"arg": re.compile(r"^\s*([^=]*?)\s*=")} | dict.fromkeys(("lora", "moe"), re.compile(r"(?:^|,)\s*(\w+)\s*="))
"""The flags that take `K=V`, and what finds their keys. These are merged key by key."""
_ENDS = {"steps", "epochs", "tokens"}
_REPLACES = dict.fromkeys(_ENDS, _ENDS) | {"no_save": {"save_every", "keep", "resume"}}
"""A flag wins over these entries of the file too, as they cannot stand beside it."""
_SWITCH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


@dataclass(frozen=True)
class _Entry:
    """Of the file."""

    where: str
    words: list[str]
    """The arguments that say the same."""


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, extra, order = self.make_parser(ctx).parse_args(list(args))
        given = {param.name for param in order if param.param_type_name == "option"}
        if "help" in given:
            return super().parse_args(ctx, args)
        with reporting("traceback" in given):
            if extra and given & {"data", "eval_data"} and all(map(os.path.exists, extra)):
                raise DsccError(
                    f"--data takes one name, and {extra[0]} has no flag before it",
                    'quote a glob, so that the shell passes it on: --data "shards/*.npy"',
                )
            notes = list(_repeats(values, order))
            if notes and is_first():
                say(*notes, file=sys.stderr)
            # The file is a run of `train`. Another command takes from it the flags that it has.
            entries = (
                _entries(Path(values["config"]), ctx.parent.command.commands["train"]) if "config" in given else {}
            )
        replaced = (given - _KEYS.keys()).union(*(_REPLACES.get(str(name), ()) for name in given))
        own = {param.name for param in self.params}
        entries = {name: entry for name, entry in entries.items() if name in own - replaced}
        if model := entries.pop("model", None):
            ctx.default_map = {"model": model.words[0]}
        try:
            return super().parse_args(ctx, [*(word for entry in entries.values() for word in entry.words), *args])
        except typer.BadParameter as error:
            if error.param and error.param.name in entries:
                error.param_hint = entries[error.param.name].where
            raise


def _repeats(values: Mapping[str, Any], order: list[Any]) -> Iterator[str]:
    """A script may put its user's flags after its own, so the last counts, as in other programs."""
    for param, count in Counter(order).items():
        flag, value = param.opts[-1], values.get(param.name)
        if param.name in _KEYS:
            keys = Counter(key for text in values[param.name] for key in _KEYS[param.name].findall(text))
            yield from (
                f"note: {flag} sets {key} {n} times, and only the last counts" for key, n in keys.items() if n > 1
            )
        elif count > 1 and not param.multiple and (not param.is_flag or param.secondary_opts):
            if not param.is_flag:
                last = f"{flag} {value}"
            elif value:
                last = flag
            else:
                last = param.secondary_opts[0]
            yield f"note: {flag} is given {count} times, and only the last counts: {last}"


def _entries(path: Path, command: Any) -> dict[str, _Entry]:
    """By the name of their parameter. A key is a flag, with `-` or `_` between its words."""
    params = {flag: param for param in command.params for flag in (*param.opts, *param.secondary_opts)}
    flags = {flag.lstrip("-"): flag for flag in params if flag != "--config"}
    entries: dict[str, _Entry] = {}
    for key, value in read_run_file(path).items():
        name, where = key.lstrip("-").replace("_", "-"), f"{key} in {path}"
        if name not in flags:
            hint = "write its entries at the top level" if isinstance(value, dict) else nearest(name, flags)
            raise DsccError(f"{where} is no flag of dscc train", hint)
        param = params[flags[name]]
        if param.name in entries:
            raise DsccError(f"{where} says what {entries[param.name].where} does", "remove one")
        entries[param.name] = _Entry(where, _words(param, flags[name], value, where))
    return entries


def _words(param: Any, flag: str, value: Any, where: str) -> list[str]:
    if param.param_type_name == "argument":
        return [_text(value, where)]
    if param.is_flag:
        on = _SWITCH.get(str(value).lower())
        if on is None:
            raise DsccError(f"{where} is {value!r:.60}", "write true or false")
        return [flag] if on else [other for other in (*param.opts, *param.secondary_opts) if other != flag]
    if param.name in _KEYS and isinstance(value, dict):
        value = [f"{key}={json.dumps(item, default=str)}" for key, item in value.items()]
    values = value if param.multiple and isinstance(value, list) else [value]
    return [f"{flag}={_text(item, where)}" for item in values]


def _text(value: Any, where: str) -> str:
    if isinstance(value, bool | list | dict) or value == "":
        raise DsccError(
            f"{where} is {json.dumps(value, default=str):.60}", "give it one text or number, or leave it out"
        )
    return str(value)

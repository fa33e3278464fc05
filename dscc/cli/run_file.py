"""Reads the file of `--config`: TOML or YAML, with a value for each flag."""

import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.text_file import read_text

MAX_BYTES = 2**20
_NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Reads `1e-4` as the number that it is in YAML 1.2."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_run_file(path: Path) -> dict[str, Any]:
    """The entries of a TOML or YAML file, without those that have no value."""
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml"):
        raise DsccError(
            f"--config takes a .toml or a .yaml file, and {path} is neither", "a DeepSpeed config goes to --ds-config"
        )
    text = read_text(path, "config file", max_bytes=MAX_BYTES)
    if text.lstrip().startswith("```"):
        raise DsccError(f"{path} starts with the code fence of a Markdown page", "remove its lines of ```")
    try:
        return tomllib.loads(text) if suffix == ".toml" else _parse_yaml(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        hint = "it has a no-break space; type a plain one" if "\xa0" in text else None
        raise DsccError(f"cannot read the config file {path}", *str(error).splitlines(), hint) from None


def _parse_yaml(text: str) -> dict[str, Any]:
    """A flag's value is the text that is written, so `out: 1.10` and `out: no` name those folders."""
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            raise ValueError(f"line {event.start_mark.line + 1} has an alias; write the value out")
    loader = _Loader(text)
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it needs a line for each flag, such as plan: tp2")

    def written(node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [written(item) for item in node.value]
        return {key: loader.construct_object(value, deep=True) for key, value in _entries(node).items()}

    return {key: written(node) for key, node in _entries(root).items() if node.tag != _NULL}


def _entries(mapping: Any) -> dict[str, Any]:
    entries = {}
    for key, value in mapping.value:
        name = str(key.value).strip()
        if name in entries:
            raise ValueError(f"line {key.start_mark.line + 1} gives {name} a second time")
        entries[name] = value
    return entries

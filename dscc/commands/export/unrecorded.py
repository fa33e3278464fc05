"""Finds out how a model differs from the stock one, for checkpoints of the first release, which do not record it."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dscc.runtime.checkpoint.format.index import Index, read_index
from dscc.runtime.checkpoint.model.description import Rebuild
from dscc.runtime.checkpoint.model.provenance import is_python_file
from dscc.runtime.checkpoint.model.stock import differences, skeleton
from dscc.runtime.checkpoint.model.user_code import patches_in
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.origin import Origin
from dscc.runtime.spec.terminal import say


def completed_index(checkpoint: Path) -> Index:
    """The checkpoint's index, with the model's `changes`, or with the `doubt` that keeps it from counting as stock."""
    index = read_index(checkpoint)
    facts = index.model
    if "changes" in facts:
        return index
    found = _findings(facts)
    changes = ["modules were replaced"] if facts["changed"] else []
    changes += found.get("changes", [])
    known = {"rebuild": Rebuild.of(facts), **found, "changes": changes, "changed": bool(changes or "doubt" in found)}
    return replace(index, model=facts | known)


def _findings(facts: Mapping[str, Any]) -> dict[str, Any]:
    if facts["steps"] is None:
        return {"doubt": "its loss or a step of its schedule was a Python object"}
    origin = facts["origin"]
    if origin and is_python_file(origin["model"]):
        with suppress(DsccError, OSError, SyntaxError, ValueError):
            return _from_file(facts)
        file = _file_of(origin["model"])
        if not file.exists():
            say(f"note: {file} is gone, so the export takes it to have had no schedule() that changed the model")
        elif _may_define_schedule(file):
            return {"doubt": "the model's file, which has a `schedule`, has changed or cannot be run here"}
    if "class" in facts and "adapter" not in facts and facts["name"] != facts["class"]:
        return {"doubt": "the model's class is a subclass whose code is not at hand"}
    return {}


def _from_file(facts: Mapping[str, Any]) -> dict[str, Any]:
    """The file runs only if it is the very one that trained."""
    from dscc.compiler.loading.source import open_model
    from dscc.compiler.loading.user_file import UserFile
    from dscc.models.opening import builder_origin, open_source
    from dscc.models.scheduling import schedule_of

    origin = Origin(**facts["origin"])
    base, file = replace(origin, lora=None), _file_of(origin.model)
    has_hooks = base == Origin.of(origin.model, origin.args, map(Path.read_bytes, UserFile(file).sources))
    if not has_hooks and (origin.model.endswith(".py") or base != builder_origin(origin.model, origin.args)):
        raise DsccError(f"{file} has changed")
    source = open_model(origin.model, origin.args, origin)
    model: Any = source.module
    changes = list(patches_in(model))
    if "class" in facts and not facts["changed"]:
        model = model.get_base_model() if hasattr(model, "peft_config") else model
        if "adapter" not in facts or origin.lora is not None:  # Otherwise peft's layers are in it.
            changes += differences(model, skeleton(facts["class"], model.config.to_json_string().encode()))
    if has_hooks and source.schedule:
        source = source if origin.lora is None else open_source(origin.model, origin.args, origin.lora, origin)
        if any(step.rewrites_graph for step in schedule_of(source, None, None, None).steps):
            changes.append("the schedule put a function or a pass into the graph")
            return {"changes": changes, "rebuild": Rebuild.GRAPH}
    return {"changes": changes}


def _file_of(model: str) -> Path:
    return Path(model if model.endswith(".py") else model.rpartition(":")[0])


def _may_define_schedule(file: Path) -> bool:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return True
    return any(_bound_name(node) in ("schedule", "*") for node in nodes)


def _bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.alias):
        return node.asname or node.name
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    return node.name if isinstance(node, ast.FunctionDef) else None

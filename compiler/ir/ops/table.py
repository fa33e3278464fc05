"""The one lookup of an op's record."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument
from dscc.compiler.ir.graph import Opaque
from dscc.compiler.ir.ops.labels import Labeller, einsum, mixing
from dscc.compiler.ir.ops.record import OpInfo
from dscc.compiler.ir.ops.records import (
    attention,
    collectives,
    context,
    experts,
    indexing,
    layers,
    losses,
    pointwise,
    program,
    reductions,
    rng,
    shapes,
    tokens,
)
from dscc.runtime.ops.autocast import UnderAutocast
from dscc.runtime.spec.errors import DsccError

_FAMILIES = (
    *(attention, collectives, context, experts, indexing, layers, losses),
    *(pointwise, program, reductions, rng, shapes, tokens),
)
_NO_OP = OpInfo(())
"""The record of an input, a stored tensor and the output."""
_TERM = r"[a-zA-Z_ ]*(\.\.\.)?[a-zA-Z_ ]*"


def _by_target() -> dict[Any, OpInfo]:
    table: dict[Any, OpInfo] = {}
    for family in _FAMILIES:
        for record in family.RECORDS:
            targets = record.targets if isinstance(record.targets, tuple) else (record.targets,)
            for target in targets:
                assert target not in table, f"{target} has two records"
                table[target] = record
    return table


DECLARED = _by_target()
_registered: dict[Any, Labeller] = {}
"""The labels that `register_rule` was given."""
_resolved: dict[int, OpInfo] = {}
"""By the target's id, as an overload's own hash is slow. Each record keeps its target alive."""


def op_info(node: Node) -> OpInfo:
    """The record of the op that `node` calls."""
    if node.op != "call_function":
        return _NO_OP
    target = node.target
    if found := _resolved.get(id(target)):
        return found
    if isinstance(target, Opaque):
        called = argument(node, "function") if target.function is UnderAutocast else target
        return target_info(called.function)
    return target_info(target)


def target_info(target: Any) -> OpInfo:
    """The record of an overload, a function, or a class with an `apply`."""
    if id(target) not in _resolved:
        _resolved[id(target)] = _resolve(target)
    return _resolved[id(target)]


def _resolve(target: Any) -> OpInfo:
    """What is declared of it, with what follows from torch's tags."""
    packet, tags = getattr(target, "overloadpacket", None), getattr(target, "tags", ())
    declared = DECLARED.get(target) or DECLARED.get(packet) or _NO_OP
    is_pointwise = declared.pointwise or torch.Tag.pointwise in tags
    labels = _registered.get(target) or _registered.get(packet) or declared.labels
    return replace(
        declared,
        targets=target,
        pointwise=is_pointwise,
        labels=labels or (mixing if is_pointwise else None),
        random=declared.random or torch.Tag.nondeterministic_seeded in tags,
        opaque=declared.opaque or isinstance(target, type),
        recomputable=declared.recomputable or getattr(target, "namespace", None) == "aten",
    )


def register_rule(op: Any, equation: str) -> None:
    """Say how a custom op or an `autograd.Function` may be split, as an equation such as "...h, h -> ...h".

    There is a term for each tensor argument, and one for the result. Each rank may run the op on its own part of
    any dim that the result shares with an argument. A dim marked `_`, or absent from the result, is not split.
    """
    if not isinstance(equation, str) or not re.fullmatch(rf"{_TERM}(,{_TERM})*->{_TERM}", equation):
        raise DsccError(f"cannot read the rule {equation!r}", 'write it as for einsum, such as "...h, h -> ...h"')
    op = getattr(op, "_opoverload", op)  # What `torch.library.custom_op` returns wraps the op.
    is_function = isinstance(op, type) and issubclass(op, torch.autograd.Function)
    if not is_function and not hasattr(op, "op"):
        raise DsccError(
            f"{op!r:.80} is no torch op or autograd.Function", "a plain function is traced, and needs no rule"
        )
    _registered[op] = einsum(equation)
    _resolved.clear()

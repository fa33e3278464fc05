"""A model with its graphs, as a schedule's steps leave it before any plan is known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dscc.compiler.capture.calling import LossFunction
from dscc.compiler.capture.model import capture
from dscc.compiler.capture.state.watch import Watch
from dscc.compiler.ir.graph import Trace, common_scope
from dscc.compiler.loading.source import ModelSource
from dscc.passes.cleanup.simplify import simplify
from dscc.passes.user.patterns import Subgraph, find_subgraphs
from dscc.runtime.tensors.fp32 import kept_in_fp32
from dscc.schedules.new_experts import with_deepspeed_layers
from dscc.schedules.paths import is_within

Edit = Callable[["Traced"], None]
"""Changes both graphs in place."""


@dataclass(frozen=True)
class Traced:
    source: ModelSource
    """The model with its modules replaced."""
    example: Mapping[str, Tensor]
    loss: LossFunction | None
    dtype: torch.dtype
    training: Trace
    evaluation: Trace
    watch: Watch
    """Of the model as the user has it, before any of its modules was replaced."""
    modules: list[str]
    edits: tuple[Edit, ...] = ()
    """What has changed the graphs since they were traced."""

    @classmethod
    def of(
        cls,
        source: ModelSource,
        example: Mapping[str, Tensor],
        loss: LossFunction | None,
        dtype: torch.dtype,
        device: str | None = None,
    ) -> Self:
        source = with_deepspeed_layers(source)
        fp32 = kept_in_fp32(source.module, dtype) if source.keeps_fp32 else frozenset()
        captured = capture(source.module, example, loss=loss, dtype=dtype, device=device, fp32=fp32)
        modules = [path for path, _ in source.module.named_modules(remove_duplicate=False) if path]
        return cls(source, example, loss, dtype, *captured, modules)

    @property
    def device(self) -> str:
        """The type of device that the graphs are for."""
        return self.training.device.type

    def edited(self, edit: Edit) -> "Traced":
        """The result of an edit, which works on simplified copies of the graphs."""
        training, evaluation = simplified(self.training), simplified(self.evaluation)
        result = replace(self, training=training, evaluation=evaluation, edits=(*self.edits, edit))
        edit(result)
        return result

    def with_source(self, source: ModelSource) -> "Traced":
        """A changed model traced alike, with the same edits to its graphs."""
        traced = Traced.of(source, self.example, self.loss, self.dtype, self.device)
        traced = replace(traced, watch=self.watch)
        for edit in self.edits:
            traced = traced.edited(edit)
        return traced


def simplified(trace: Trace) -> Trace:
    result = trace.copy()
    simplify(result)
    return result


def subgraphs(trace: Trace, pattern: Callable[..., Any], under: str) -> list[Subgraph]:
    def inside(subgraph: Subgraph) -> bool:
        return not under or any(is_within(call.path, under) for call in common_scope(subgraph.nodes))

    return [*filter(inside, find_subgraphs(trace, pattern))]

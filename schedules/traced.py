"""A model with its graphs, and the steps that change them before any plan is known."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from dscc.compiler.capture.calling import LossFunction
from dscc.compiler.capture.model import capture
from dscc.compiler.capture.state.watch import Watch
from dscc.compiler.ir.graph import Mode, Trace, common_scope
from dscc.compiler.loading.source import ModelSource
from dscc.passes.cleanup.simplify import simplify
from dscc.passes.recompute.marks import mark_modules, mark_subgraphs
from dscc.passes.user.custom import run_pass
from dscc.passes.user.patterns import Subgraph, find_subgraphs, replace_subgraphs
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.moe_options import MoeOptions
from dscc.runtime.tensors.fp32 import kept_in_fp32
from dscc.schedules.new_experts import with_deepspeed_layers, with_experts
from dscc.schedules.paths import is_within, matching
from dscc.schedules.replacing import with_replacements
from dscc.schedules.steps import Step

MODES = {"checkpoint": Mode.RECOMPUTED, "fuse": Mode.COMPILED}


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
    edits: tuple[Step, ...] = ()
    """The steps that have changed the graphs."""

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

    def modules_of(self, step: Step) -> list[str]:
        """The modules that a step names, or else the one that it is narrowed to."""
        found = [module for path in step.paths for module in matching(path, self.modules, step.under)]
        return list(dict.fromkeys(found)) if step.paths else [step.under]

    def after(self, step: Step) -> "Traced":
        """The result of a step. Those that depend on the plan change nothing yet."""
        if step.replaces_modules:
            traced = Traced.of(self._replaced(step), self.example, self.loss, self.dtype, self.device)
            traced = replace(traced, watch=self.watch)
            for edit in self.edits:
                traced = traced.after(edit)
            return traced
        if step.method not in (*MODES, "replace", "add_pass"):
            return self
        training, evaluation = simplified(self.training), simplified(self.evaluation)
        found, also = self._edit(training, step), self._edit(evaluation, step)
        if not found:
            raise DsccError(f"{step} finds nothing that the loss depends on", step.line)
        if step.method == "replace" and found != also:
            raise DsccError(f"the pattern matches {found} times in training, and {also} times in evaluation", step.line)
        return replace(self, training=training, evaluation=evaluation, edits=(*self.edits, step))

    def _replaced(self, step: Step) -> ModelSource:
        new, paths = step.argument, self.modules_of(step)
        if isinstance(new, MoeOptions):
            return with_experts(self.source, self.training, paths, new, step.line)
        make = (lambda _: copy.deepcopy(new)) if isinstance(new, nn.Module) else new
        return with_replacements(self.source, paths, make, step.line)

    def _edit(self, trace: Trace, step: Step) -> int:
        """Apply a step to one graph, and return to how many places."""
        if step.method == "add_pass":
            run_pass(trace, step.argument)
            return 1
        if step.pattern is None:
            paths = self.modules_of(step)
            return mark_modules(trace, lambda path: any(is_within(path, x) for x in paths), MODES[step.method])
        found = subgraphs(trace, step.pattern, step.under)
        chosen = found if step.pick is None else found[step.pick : step.pick + 1]
        if step.method == "replace":
            replace_subgraphs(trace, chosen, step.argument)
        else:
            mark_subgraphs(trace, (subgraph.nodes for subgraph in chosen), MODES[step.method])
        return len(found)


def simplified(trace: Trace) -> Trace:
    result = trace.copy()
    simplify(result)
    return result


def subgraphs(trace: Trace, pattern: Callable[..., Any], under: str) -> list[Subgraph]:
    def inside(subgraph: Subgraph) -> bool:
        return not under or any(is_within(call.path, under) for call in common_scope(subgraph.nodes))

    return [*filter(inside, find_subgraphs(trace, pattern))]

"""Calls a program as its model is called: with `forward`'s arguments, for `forward`'s results."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from dscc.runtime.comm.group import Group
from dscc.runtime.engine.batch_checks import checksum, deviation, order_of, unequal_batches, unequal_orders
from dscc.runtime.ops.outputs import BALANCING, LOSS, receiving
from dscc.runtime.program.compiled import CompiledProgram, tensors_of
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.module import Batch, RankModule, Variant
from dscc.runtime.rank.usage import Passage, result_gate
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.manifest import Code

_IMPLIED = {"use_cache": False, "return_dict": True}
"""Options that scripts pass, and that say what a trace does anyway."""


class Calls:
    """The code for such calls is compiled when it is first needed, for the layouts of `program`."""

    def __init__(self, program: CompiledProgram, module: RankModule, mesh: Mesh, in_step: Group) -> None:
        """The ranks of `in_step` exchange tensors during a call, so their code must use the modules in one order."""
        self._program, self._module, self._mesh, self._in_step = program, module, mesh, in_step
        self.last_code = program.manifest.training[0]
        self._compiled = defaultdict[Hashable, list[CompiledProgram]](list)
        self.keep_logits = False
        self.balancing_loss: Tensor | None = None
        """Of new experts in the last call, if the model returned no loss to carry it."""
        self.on_backward: Callable[[], None] = lambda: None
        """Called when backward reaches a result, before it goes on into the model."""

    def run(self, forward: Callable[[], Tensor], args: Sequence[Any], kwargs: Mapping[str, Any], training: bool) -> Any:
        """`forward()` calls the rank's module. As in the model itself, a mean is over this one batch."""
        batch = {key: x.to(self._mesh.device, non_blocking=True) for key, x in self._batch(args, kwargs).items()}
        if (tp := self._mesh.tp).size > 1 and not self._all_have(checksum([batch], 0, self._mesh.device), tp):
            raise unequal_batches()
        self._module.require_current()
        variant = self._variant(batch, training)
        self.last_code = variant.code
        if torch.is_grad_enabled():
            self._module.require_divisible(variant.code)
        self.require_one_order([variant.code], self._in_step)
        with torch.no_grad():
            counts = variant.prelude(batch)
        totals = torch.zeros(
            len(counts), dtype=torch.promote_types(self._module.dtype, torch.float32), device=self._mesh.device
        )
        for index, count in enumerate(counts):
            totals[index] = count
        self._module.load([(variant, batch)], totals, 1)
        # The code was traced under the caller's autocast, and has its casts.
        with receiving() as outputs, torch.autocast(self._mesh.device.type, enabled=False):
            loss = forward()
        self.balancing_loss = outputs.tensors.get(BALANCING)
        results = outputs.tensors | {LOSS: loss}
        self._watch(results, self._module.tally.passage)
        return outputs.rebuild(results)

    def _watch(self, results: Mapping[int | str, Tensor], passage: Passage) -> None:
        """Note the results that backward starts from."""

        def reached(gate: str, _: Tensor) -> None:
            self.on_backward()
            passage.report(gate, True)
            self._module.usage.add(passage)

        for key, x in results.items():
            if x.grad_fn is not None:
                x.register_hook(partial(reached, result_gate(key)))
            else:
                passage.report(result_gate(key), x.requires_grad)

    def require_one_order(self, codes: Sequence[Code], group: Group) -> None:
        if group.size > 1 and not self._all_have(order_of(codes, codes[0]), group):
            raise unequal_orders()

    def _all_have(self, value: Tensor | int, group: Group) -> bool:
        term = torch.zeros((), dtype=torch.int64, device=self._mesh.device)
        term += deviation(value, is_first=group.rank == 0, ranks=group.size)
        return not group.summed(term)().item()

    @cached_property
    def _positions(self) -> list[str]:
        parameters = inspect.signature(self._program.model.module("").forward).parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    def _batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        named = dict(zip(self._positions, args, strict=False)) if args else {}
        if len(named) < len(args) or not named.keys().isdisjoint(kwargs):
            raise DsccError(
                f"these arguments do not fit {self._program.manifest.model}.forward({', '.join(self._positions)})"
            )
        return tensors_of(named | {key: value for key, value in kwargs.items() if value is not _IMPLIED.get(key)})

    def _variant(self, batch: Batch, training: bool) -> Variant:
        kind = self._mesh.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        programs = self._compiled[self.keep_logits, autocast, torch.is_grad_enabled()]
        for program in programs:
            if code := program.find(batch, training=training):
                return self._module.bind(program, code)
        programs.append(program := self._program.for_calls(batch, keep_logits=self.keep_logits))
        return self._module.bind(program, (program.manifest.training if training else program.manifest.evaluation)[0])

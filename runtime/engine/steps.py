"""The two ways to take an optimizer step: whole, or by the calls of the usual DeepSpeed loop."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dscc.runtime.engine.plain_calls import Calls
from dscc.runtime.engine.step_input import draw
from dscc.runtime.ops.accumulation import accumulating
from dscc.runtime.program.compiled import CompiledProgram
from dscc.runtime.rank.gradients import Gradients
from dscc.runtime.rank.module import RankModule
from dscc.runtime.rank.own_code.true_gradients import Scaling
from dscc.runtime.rank.parameter_hooks import has_users_hook
from dscc.runtime.rank.routing import Routing
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.spec.manifest.manifest import Code
from dscc.runtime.spec.tuning import Rewrite
from dscc.runtime.tensors.rng import seeded

if TYPE_CHECKING:
    from dscc.runtime.adapter.engine import Adapter

Batches = Iterable[Mapping[str, Any]]


class Steps:
    def __init__(
        self, program: CompiledProgram, module: RankModule, adapter: "Adapter", gradients: Gradients, seed: int
    ) -> None:
        self._program, self._module, self._adapter, self._gradients = program, module, adapter, gradients
        self._mesh, self._micro_batches = adapter.mesh, int(adapter.engine.gradient_accumulation_steps())
        in_place = program.manifest.recipe.tuning.enabled(Rewrite.ACCUMULATION)
        self._accumulated = list(module.held.values()) if in_place else []
        module.parts = self._micro_batches * self._mesh.loss_factor
        module.require_divisible(program.manifest.training[0])
        gradients.watch(module.usage, program.manifest.parameters)
        self.seed = seed
        """With the step's number, it names the stream that dropout draws from."""
        self.routing: Routing | None = None
        self.training = True
        """The mode of `call`."""
        engine, mesh = adapter.engine, self._mesh
        self._in_forward = mesh.replicas if module.store.partitions else mesh.ep
        """The ranks with which this one exchanges weights or tokens as it meets each module."""
        reduces_early = engine.zero_optimization_partition_gradients() or engine.zero_overlap_comm()
        self._in_backward = mesh.replicas if reduces_early else self._in_forward
        self._calls, self._broken = Calls(program, module, mesh, self._in_forward), False
        self._called: list[Code] = []
        """The code of each call since the last `backward`."""
        # What the DeepSpeed loop has done since the last optimizer step.
        self._calls_made = self._backwards = self._stepped = 0
        self._loss, self._tallied = torch.zeros_like(module.loss), torch.zeros_like(module.tally.values)
        self._balancing: list[Tensor] = []
        """The terms of new experts that no loss of the model's has carried, since the last `backward`."""

    @property
    def taken(self) -> int:
        return int(self._adapter.engine.global_steps)

    def require_settled(self, action: str) -> None:
        """Refuse `action` unless the weights and the optimizer are as a whole step left them."""
        self._require_sound()
        if self._backwards:
            raise DsccError(
                f"cannot {action} inside a step: {self._stepped} of its {self._micro_batches} micro-batches are done",
                "finish the step with backward() and step() first",
            )

    def train_batch(self, batches: Batches) -> Tensor:
        self.require_settled("call train_batch")
        count = self._load(batches, self._micro_batches)
        self._gradients.expect(self.taken + 1, self._module.loss)
        unhooked = [parameter for parameter in self._accumulated if not has_users_hook(parameter)]
        with self._rng(self.taken), torch.enable_grad(), self.changing(), accumulating(unhooked):
            self._adapter.train(count)
        return self._finish(self._module.loss, self._module.tally.values)

    def eval_batch(self, batches: Batches) -> Tensor:
        count = self._load(batches, None)
        with self._rng(-1):
            self._adapter.evaluate(count)
        return self._mesh.total(self._module.loss).float()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._require_no_pipeline()
        engine, learning = self._adapter.engine, self.training and torch.is_grad_enabled()
        if learning:
            self._require_sound()
        engine.train(self.training)
        self._scale_for(1 / self._module.parts)

        def forward() -> Any:
            with self._rng(self.taken, self._calls_made):
                return engine()

        output = self._calls.run(forward, args, kwargs, self.training)
        self._calls_made += self.training
        if learning:
            self._called.append(self._calls.last_code)
            if (term := self._calls.balancing_loss) is not None:
                self._balancing.append(term)
                self._module.tally.values[0] = term.detach()
            self._tallied += self._module.tally.values
        return output

    def keep_logits(self) -> None:
        self._require_no_pipeline()
        self._calls.keep_logits = True

    def backward(self, loss: Tensor) -> None:
        self._require_no_pipeline()
        self._require_sound()
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise DsccError("backward takes a loss: one number, computed with gradients from what engine(...) returned")
        if self._backwards > self._stepped:
            raise DsccError("backward was called twice in a row", "add the losses up, or call step() after each")
        called, self._called = self._called or [self._calls.last_code], []
        if self._in_backward is not self._in_forward:
            self._calls.require_one_order(called, self._in_backward)
        with self.changing():
            self._adapter.backward(sum(self._balancing, loss))
        self._balancing.clear()
        self._backwards += 1
        self._loss += loss.detach().reshape(())

    def step(self) -> None:
        self._require_no_pipeline()
        self._require_sound()
        if self._backwards == self._stepped:
            raise DsccError("step() has no gradients to take", "call engine.backward(loss) before each step()")
        self._gradients.expect(self.taken + 1, self._loss)
        with self.changing():
            self._adapter.engine.step()
        self._stepped += 1
        if self._stepped == self._micro_batches:
            self._tallied[0] /= self._stepped * self._mesh.data_size  # Each call had its own mean of this term.
            self._finish(self._loss, self._tallied)

    def _load(self, batches: Batches, count: int | None) -> int:
        """Queue `count` micro-batches for training, or all for evaluation, and return how many there are."""
        manifest = self._program.manifest
        code = (manifest.evaluation if count is None else manifest.training)[0]
        step = draw(batches, count, self._module, code, self._mesh, self._in_backward if count else self._in_forward)
        self._scale_for(1.0)
        # DeepSpeed averages over micro-batches and dp ranks, where the program's losses are terms of a sum.
        self._module.load(step.work, step.totals, self._module.parts, step.fillers)
        return len(step.work)

    def _scale_for(self, weight: float) -> None:
        self._module.scaling = Scaling(self._mesh.loss_factor, self._adapter.loss_scale, weight)

    def _finish(self, loss: Tensor, tallied: Tensor) -> Tensor:
        """Close a step, and return the sum of the ranks' `loss`."""
        self._module.average_buffers()
        sums = self._mesh.total(torch.cat([loss[None], tallied]))
        self.routing = self._module.tally.read(sums[1:])
        self._calls_made = self._backwards = self._stepped = 0
        self._loss.zero_()
        self._tallied.zero_()
        self._balancing.clear()
        return sums[0].float()

    def _rng(self, step: int, *call: int) -> AbstractContextManager[None]:
        """Ranks that hold the same values draw the same dropout masks for them."""
        return seeded(self._mesh.device, self.seed, step, *self._mesh.rng_key, *call)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A failure inside leaves gradients and DeepSpeed's counters half-way."""
        self._broken = True
        yield
        self._broken = False

    def _require_sound(self) -> None:
        if self._broken:
            raise RunError(
                "an earlier step failed half-way, so this engine cannot train on; its weights can still be read"
            )

    def _require_no_pipeline(self) -> None:
        if self._mesh.plan.pp > 1:
            raise DsccError(
                f"a pipeline (pp{self._mesh.plan.pp}) interleaves forward and backward, so they cannot be called apart",
                "use train_batch and eval_batch, or a plan without pp",
            )

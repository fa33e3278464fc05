"""Runs a trainer's objective under a pipeline, where only the last stage has the model's results.

Every stage needs the arguments of the objective's calls beforehand. So each first *rehearses* it, with blank results,
until it needs one of their values. Then the calls run through the stages, and the last runs the objective in earnest.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dscc.compiler.deferred import skeleton
from dscc.runtime.engine.objective import ModelCall, ObjectiveDriver
from dscc.runtime.rank.micro_batch import on_host
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.tensors import rng
from dscc.trainer import attributes
from dscc.trainer.model.placeholders import Blank
from dscc.trainer.model.requests import Request

_WAY_OUT = "use a plan without pp, or make all calls of the models before anything depends on their results"


@dataclass(frozen=True)
class MicroStep:
    """A call of the trainer's `training_step`, put off until the step's last."""

    run: Callable[[Any, Any], Tensor]
    """It takes a trainer and the inputs."""
    inputs: Any
    seed: int

    @contextmanager
    def seeded(self, device: torch.device) -> Iterator[None]:
        """A rehearsal and the real run draw the same numbers, and the stages' own generators stay alike."""
        with skeleton.seeded(self.seed), rng.seeded(device, self.seed):
            yield


@dataclass
class Planned:
    """A call that a rehearsal has met."""

    driver: ObjectiveDriver
    request: Request
    call: ModelCall
    output: Any = None
    """On the last stage, once it has run."""


class Rehearsal:
    """Answers the objective's calls with blanks, and lists them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.calls: list[Planned] = []

    def run(self, step: MicroStep, trainer: Any) -> None:
        """On a copy of the trainer, so that its counters and its lists of metrics count once."""
        understudy = copy.copy(trainer)
        vars(understudy).update(attributes.copied(attributes.of(trainer)))
        try:
            with step.seeded(self._device):
                step.run(understudy, tree_map_only(Tensor, torch.clone, dict(step.inputs)))
        except DsccError:
            raise
        except Exception:  # Once there are blanks it is due to them, or the real run will raise it again.
            if not self.calls:
                raise

    def answer(self, driver: ObjectiveDriver, request: Request, admit: Callable[[], ModelCall]) -> Any:
        if any(isinstance(x, Blank) or x.requires_grad for x in request.batch.values()):
            raise DsccError("the objective calls a model with what a model has computed", _WAY_OUT)
        self.calls.append(Planned(driver, request, call := admit()))
        return call.shaped(lambda x: Blank.like(x, self._device))

    def backward(self, loss: Tensor) -> None:
        raise _Finished


class Performance:
    """Answers the objective's calls on the last stage, with their results."""

    def __init__(self, calls: Sequence[Planned]) -> None:
        self._calls = deque(calls)
        self.losses: list[Tensor] = []

    def answer(self, driver: ObjectiveDriver, request: Request, admit: Callable[[], ModelCall]) -> Any:
        planned = self._calls.popleft() if self._calls else None
        if planned is None or planned.driver is not driver or not _is_same(request, planned):
            raise DsccError("the objective makes a call that the pipeline's earlier stages could not foresee", _WAY_OUT)
        output, planned.output = planned.output, None
        return output

    def backward(self, loss: Tensor) -> None:
        self.losses.append(loss)


class _Finished(Exception):
    """Ends a rehearsal."""


def run_step(own: ObjectiveDriver, rehearsed: list[list[Planned]], perform: Callable[[int], Tensor]) -> None:
    """One optimizer step. On the last stage, `perform(number)` gives a micro-batch's loss, once its calls have run."""
    frozen = [
        planned for calls in rehearsed for planned in calls if planned.driver is not own or not planned.call.learns
    ]
    for driver in dict.fromkeys(planned.driver for planned in frozen):
        mine = [planned for planned in frozen if planned.driver is driver]
        for planned, output in zip(mine, driver.infer([x.call for x in mine]), strict=True):
            planned.output = output
    learning = [[x for x in calls if x.driver is own and x.call.learns] for calls in rehearsed]
    if not all(learning):
        raise DsccError("the objective does not call the model with gradients", _WAY_OUT)

    def objective(number: int, outputs: Sequence[Any]) -> Tensor:
        for planned, output in zip(learning[number], outputs, strict=True):
            planned.output = output
        return perform(number)

    own.train([[planned.call for planned in calls] for calls in learning], objective)


def _is_same(request: Request, planned: Planned) -> bool:
    (given,), rehearsed = on_host([request.batch]), planned.call.admitted.micro_batch.batch
    if request.kind != planned.request.kind or given.keys() != rehearsed.keys():
        return False
    return all(torch.equal(given[key].nan_to_num(), rehearsed[key].nan_to_num()) for key in given)

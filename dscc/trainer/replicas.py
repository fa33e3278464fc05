"""Shows a trainer only the data-parallel replicas as its processes. The ranks of one replica act as one of them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import accelerate.accelerator
import accelerate.utils.operations
import datasets
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from dscc.runtime.comm.group import Group
from dscc.runtime.spec.plan import Plan
from dscc.runtime.spec.topology import DATA
from dscc.runtime.system.patches import patched
from dscc.trainer.model.placeholders import Absent, Blank

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}


def data_group(plan: Plan, rank: int) -> Group:
    """One rank of each replica: those that have this one's place in theirs. All ranks call it."""
    topology = plan.topology
    processes = dist.new_subgroups_by_enumeration(topology.groups(DATA))[0] if plan.data_size > 1 else None
    return Group(topology.index(rank, DATA), plan.data_size, processes, number=topology.index(rank, ~DATA))


class ReplicaState:
    """accelerate's state as the training arguments see it. Only the first of all ranks is still the main process."""

    def __init__(self, state: Any, group: Group) -> None:
        self._state, self._group = state, group
        self.num_processes, self.process_index = group.size, state.process_index

    @contextmanager
    def as_replica(self) -> Iterator[None]:
        """Inside, a process's index is its replica's, so that those of one replica draw the same rows."""
        before, self.process_index = self.process_index, self._group.rank
        try:
            yield
        finally:
            self.process_index = before

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The arguments are pickled into each saved model, which must load without dscc."""
        return copy.copy, (self._state,)


class ReplicaAccelerator(Accelerator):  # type: ignore[misc]
    """It wraps no model and no optimizer, and leaves backward to dscc."""

    _group: Group
    backward: Callable[[Tensor], None]
    optimizer_step_was_skipped = False

    @classmethod
    def adopt(cls, accelerator: Any, group: Group, backward: Callable[[Tensor], None]) -> None:
        """Changes it in place, as callbacks may hold it."""
        accelerator.__class__ = cls
        vars(accelerator).update(_group=group, backward=lambda loss, **_: backward(loss), scaler=None, native_amp=False)

    @property
    def num_processes(self) -> int:
        return self._group.size

    @property
    def process_index(self) -> int:
        return self._group.rank

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        is_standing_in = any(isinstance(parameter, Absent) for parameter in model.parameters())
        return model if is_standing_in else model.to(self.device)

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return optimizer

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        """accelerate would have the first of all ranks read a stream for the others. Here each reads it itself."""
        config = self.dataloader_config
        dispatches = config.dispatch_batches
        if (
            dispatches is not False
            and self._group.size > 1
            and isinstance(data_loader.dataset, datasets.IterableDataset)
        ):
            data_loader = copy.copy(data_loader)
            vars(data_loader)["dataset"] = _InOrder(data_loader.dataset)
        config.dispatch_batches = False
        try:
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        finally:
            config.dispatch_batches = dispatches

    def gather(self, tensor: Any) -> Any:
        if self._group.size == 1:
            return tensor
        return recursively_apply(
            lambda x: self._stacked(torch.atleast_1d(x)).flatten(0, 1), tensor, error_on_other_type=True
        )

    def gather_for_metrics(self, *args: Any, **kwargs: Any) -> Any:
        with patched(accelerate.accelerator, "gather_object", self._gather_object):
            return super().gather_for_metrics(*args, **kwargs)

    def pad_across_processes(self, *args: Any, **kwargs: Any) -> Any:
        with patched(accelerate.utils.operations, "gather", self.gather):
            return super().pad_across_processes(*args, **kwargs)

    @contextmanager
    def on_one_stage(self) -> Iterator[None]:
        """Inside, the pipeline's other stages are elsewhere in their work, so there is no waiting for them."""
        self.wait_for_everyone = lambda: None
        try:
            yield
        finally:
            del self.wait_for_everyone

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(x: Tensor) -> Any:
            return _REDUCTIONS[reduction](self._stacked(x), 0) if reduction in _REDUCTIONS else x.clone()

        return recursively_apply(reduced, tensor, error_on_other_type=True)

    def _stacked(self, x: Tensor) -> Tensor:
        if self._group.size == 1 or isinstance(x, Blank):
            return torch.stack([x] * self._group.size)
        return self._group.gathered(x.detach().contiguous())()

    def _gather_object(self, items: Any) -> Any:
        if self._group.size == 1:
            return items
        parts: list[Any] = [None] * self._group.size
        dist.all_gather_object(parts, items, group=self._group.processes)
        return [item for part in parts for item in part]


@dataclass(eq=False)
class _InOrder(IterableDataset[Any]):
    """A stream whose rows the replicas take in turns. accelerate would give each some of its shards."""

    stream: Any

    def __iter__(self) -> Iterator[Any]:
        yield from self.stream

    def set_epoch(self, epoch: int) -> None:
        self.stream.set_epoch(epoch)

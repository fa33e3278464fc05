"""Some ranks that work together, as one of them sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from dscc.runtime.comm.shared_memory import SharedMemory
from dscc.runtime.tensors.compat import all_gather_single, reduce_scatter_single

Pending = Callable[[], Tensor]
"""Waits for a collective, and returns its result."""


@dataclass(frozen=True)
class Group:
    """A group of ranks, and its collectives.

    They take contiguous tensors. With `overlap`, one runs beside what follows until it is waited for.
    """

    rank: int = 0
    size: int = 1
    processes: dist.ProcessGroup | None = None
    number: int = field(default=0, kw_only=True)
    """Which of the groups along its axes it is."""
    transport: SharedMemory | None = field(default=None, kw_only=True)

    def summed(self, term: Tensor, *, overlap: bool = False) -> Pending:
        """An all-reduce, in place."""
        if self.transport and torch.compiler.is_compiling():
            term.copy_(_sum_in_shared_memory(term, self.transport.name))
            return lambda: term
        if transport := self._transport_for(term):
            return transport.send(term, lambda terms: _add_up(terms, term))
        return _pending(dist.all_reduce(term, group=self.processes, async_op=overlap), term)

    def scattered(self, terms: Tensor, *, overlap: bool = False) -> Pending:
        """A reduce-scatter: the sum over the ranks of their `terms[rank]`."""
        part = terms.new_empty(terms.shape[1:])
        if transport := self._transport_for(terms):
            return transport.send(terms, lambda sent: _add_up([x[self.rank] for x in sent], part))
        work = reduce_scatter_single(part.view(-1), terms.view(-1), group=self.processes, async_op=overlap)
        return _pending(work, part)

    def gathered(self, part: Tensor, *, overlap: bool = False) -> Pending:
        """An all-gather, along a new first dim."""
        if transport := self._transport_for(part):
            return transport.send(part, torch.stack)
        parts = part.new_empty(self.size, *part.shape)
        work = all_gather_single(parts.view(-1), part.view(-1), group=self.processes, async_op=overlap)
        return _pending(work, parts)

    def _transport_for(self, x: Tensor) -> SharedMemory | None:
        if self.transport is None or torch.compiler.is_compiling():
            return None
        return self.transport if self.transport.takes(x) else None


@torch.library.custom_op("dscc::sum_in_shared_memory", mutates_args=())
def _sum_in_shared_memory(term: Tensor, name: str) -> Tensor:
    """For `torch.compile`, which cannot look into the transport."""
    transport, total = SharedMemory.named[name], term.new_empty(term.shape)
    if transport.takes(term):
        return transport.send(term, lambda terms: _add_up(terms, total))()
    dist.all_reduce(total.copy_(term), group=transport.processes)
    return total


_sum_in_shared_memory.register_fake(lambda term, name: term.new_empty(term.shape))
_sum_in_shared_memory.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]


def _pending(work: dist.Work | None, result: Tensor) -> Pending:
    def wait() -> Tensor:
        if work is not None:
            work.wait()
        return result

    return wait


def _add_up(terms: list[Tensor], total: Tensor) -> Tensor:
    """In the order of the ranks, so that all get the same bits."""
    torch.add(terms[0], terms[1], out=total)
    for term in terms[2:]:
        total.add_(term)
    return total

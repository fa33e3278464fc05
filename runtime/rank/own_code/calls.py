"""Calls a module's own code inside a program: one autograd node leads into it, and one out for each result."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from dscc.runtime.rank.own_code.checkpoints import without_checkpoints
from dscc.runtime.rank.own_code.original import Original, State, copied
from dscc.runtime.rank.own_code.true_gradients import scaled


class Door(torch.autograd.Function):
    """Passes tensors on. On its node, `factor` scales their gradients, and `report` is told which have one."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.factor, ctx.report = 1, None
        ctx.forms = [(x.shape, x.dtype, x.device) for x in tensors]
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        results = [None if grad is None else scaled(grad, ctx.factor) for grad in grads]
        if ctx.report is None:
            return tuple(results)
        ctx.report([grad is not None for grad in grads])
        return tuple(
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(results, ctx.forms, strict=True)
        )


@_disable_dynamo
def through_door(values: list[Any], places: list[int]) -> list[Any]:
    passed = dict(zip(places, Door.apply(*(values[place] for place in places)), strict=True)) if places else {}
    return [passed.get(place, value) for place, value in enumerate(values)]


@_disable_dynamo
def scale_between(entered: Tensor, left: Tensor, factor: Tensor | float) -> None:
    """Between the doors that made these two, gradients are those outside over `factor`."""
    way_in: Any = entered.grad_fn
    way_out: Any = left.grad_fn
    way_in.factor, way_out.factor = factor, 1 / factor


class _Current(threading.local):
    around_call: "Callable[[Original, dict[str, Tensor]], AbstractContextManager[dict[str, Tensor]]] | None" = None


_current = _Current()


@_disable_dynamo
def checkpoint_once(function: Callable[..., Any], *args: Any) -> Any:
    """`checkpoint`, for a function that calls own code. That code updates its state in the first run only."""
    return checkpoint(function, *args, use_reentrant=False, context_fn=_Recomputation.contexts)


class _Recomputation:
    """The two runs of a recomputed call. In the second, own code finds its state as in the first, and leaves none."""

    def __init__(self) -> None:
        self._before: list[tuple[State, dict[str, Tensor]]] = []
        self._outer, self._next = _current.around_call, 0

    @classmethod
    def contexts(cls) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """As `checkpoint` takes them."""
        runs = cls()
        return _around_calls(runs._recording), runs

    def __enter__(self) -> None:
        """A further run. There is one for each backward pass."""
        self._next, self._further = 0, _around_calls(self._replaying)
        self._further.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._further.__exit__(*error)

    @contextmanager
    def _recording(self, original: Original, buffers: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        with self._outer(original, buffers) if self._outer else nullcontext(buffers) as given:
            self._before.append(copied((original.state(), given)))
            yield given

    @contextmanager
    def _replaying(self, original: Original, buffers: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        state, before = self._before[self._next]
        self._next += 1
        with original.rewound(state):
            yield copied(before)


@contextmanager
def _around_calls(around_call: Any) -> Iterator[None]:
    outer, _current.around_call = _current.around_call, around_call
    try:
        yield
    finally:
        _current.around_call = outer


def call_own_code(original: Original, lent: dict[str, Tensor], args: Any, kwargs: Any) -> Any:
    with _around_call(original, lent) as buffers, _plain_checkpoints():
        tensors = lent | buffers
        result = functional_call(original.module, tensors, args, kwargs)
        for name, buffer in buffers.items():
            if tensors[name] is not buffer:  # The code has put a new tensor in its place.
                buffer.data.copy_(tensors[name].detach())
        return result


@_disable_dynamo
def _plain_checkpoints() -> AbstractContextManager[object]:
    return without_checkpoints()


@_disable_dynamo
def _around_call(original: Original, lent: dict[str, Tensor]) -> AbstractContextManager[dict[str, Tensor]]:
    buffers = {name: lent[name] for name, _ in original.module.named_buffers() if name in lent}
    return _current.around_call(original, buffers) if _current.around_call else nullcontext(buffers)

"""What crosses a pipeline cut, each value in its own bytes.

The values that have a gradient travel as one floating tensor, so a micro-batch takes one backward pass. The others
travel as one tensor of bytes, for which nothing comes back. Where dtypes differ, the floating tensor and its gradient
only carry bits, so nothing may compute with them on the way.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

Form = tuple[Sequence[int], torch.dtype]
Message = Tensor | tuple[Tensor, ...]
"""One bare value, or what `pack` makes."""


def pack(*values: Tensor, constant: int = 0) -> tuple[Tensor, ...]:
    """The floating tensor and then the bytes, of those that hold a value. The last `constant` have no gradient."""
    learning, others = values[: len(values) - constant], values[len(values) - constant :]
    floats = [_Join.apply(*learning)] if learning else []
    return tuple([*floats, _joined([x.detach() for x in others], torch.uint8)] if others else floats)


def unpack(
    packed: Sequence[Tensor], shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype], *, constant: int = 0
) -> list[Tensor]:
    forms, learning = list(zip(shapes, dtypes, strict=True)), len(shapes) - constant
    floats = _Split.apply(packed[0], forms[:learning]) if learning else ()
    return [*floats, *(_views(packed[-1], forms[learning:]) if constant else ())]


def joined(messages: Sequence[Message]) -> Message:
    """The messages of a micro-batch's several calls, as one.

    Each follows a header whose length tells how many tensors it has, so the receiver reads no value on the device.
    """
    if len(messages) == 1:
        return messages[0]
    tensors: list[Tensor] = []
    for message in messages:
        parts, length = ((message,), 1) if isinstance(message, Tensor) else (message, 1 + len(message))
        tensors += [parts[0].new_zeros(length, dtype=torch.uint8), *parts]
    return tuple(tensors)


def parted(message: Message, count: int) -> list[Message]:
    """The `count` messages that were joined."""
    if count == 1:
        return [message]
    tensors, messages = iter(message), list[Message]()
    for header in tensors:
        messages.append(tuple(islice(tensors, len(header) - 1)) if len(header) > 1 else next(tensors))
    return messages


class _Join(Function):
    @staticmethod
    def forward(ctx: Any, *values: Tensor) -> Tensor:
        ctx.forms = _forms(values)
        return _joined(values, min((x.dtype for x in values), key=lambda dtype: dtype.itemsize))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _views(grads[0], ctx.forms)


class _Split(Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, forms: Sequence[Form]) -> tuple[Tensor, ...]:
        ctx.carrier = flat.dtype
        return _views(flat, forms)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _joined(grads, ctx.carrier), None


def _forms(values: Sequence[Tensor]) -> list[Form]:
    return [(x.shape, x.dtype) for x in values]


def _joined(values: Sequence[Tensor], carrier: torch.dtype) -> Tensor:
    flat = values[0].new_empty(sum(x.nbytes for x in values) // carrier.itemsize, dtype=carrier)
    for place, value in zip(_views(flat, _forms(values)), values, strict=True):
        place.copy_(value)
    return flat


def _views(flat: Tensor, forms: Sequence[Form]) -> tuple[Tensor, ...]:
    """The widest dtypes lie first, which aligns every value without padding."""
    views, start = {}, 0
    for index, (shape, dtype) in sorted(enumerate(forms), key=lambda entry: -entry[1][1].itemsize):
        stop = start + math.prod(shape) * dtype.itemsize // flat.itemsize
        views[index], start = flat[start:stop].view(dtype).view(tuple(shape)), stop
    return tuple(views[index] for index in range(len(forms)))

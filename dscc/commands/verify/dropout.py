"""Sets dropout's probability to zero, so that two sides can be compared in training mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten
_RECURRENT = (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_PROBABILITIES = {
    **{getattr(aten, name + in_place).default: "p" for name in _DROPOUTS for in_place in ("", "_")},
    **{overload: "dropout" for op in _RECURRENT for overload in (op.input, op.data)},
    aten.scaled_dot_product_attention.default: "dropout_p",
}
"""The ops that apply dropout, each with the name of its probability. All are composites of other ops."""


@contextmanager
def without_dropout() -> Iterator[None]:
    """Overrides the ops in the dispatcher, which every spelling reaches, as does a recomputation in any thread."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for op, probability in _PROBABILITIES.items():
            position = [argument.name for argument in op._schema.arguments].index(probability)
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(op, partial(_with_zero_at, position, op), key)
        yield
    finally:
        library._destroy()


def _with_zero_at(position: int, op: OpOverload[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The dispatcher leaves out the last arguments if they have their defaults, and that of the probability is zero."""
    zeroed = [0.0 if number == position else value for number, value in enumerate(args)]
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *zeroed, **kwargs)

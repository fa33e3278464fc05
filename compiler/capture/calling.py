"""How a batch gets into a model, and its loss out."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dscc.runtime.ops.experts.layer import Balancing, balancing
from dscc.runtime.spec.errors import DsccError

Batch = Mapping[str, Tensor]
LossFunction = Callable[[Any, Batch], Tensor]


@dataclass(frozen=True)
class Returning:
    """In the place of a loss, this asks for a graph that gives what `forward` does."""

    loss: LossFunction | None
    """The user's, which is then the caller's to compute."""
    keep_logits: bool

    def __call__(self, output: Any, batch: Batch) -> Tensor:
        return self.loss(output, batch) if self.loss else _find_loss(output)


def loss_of(model: nn.Module, batch: Batch, loss: LossFunction | None) -> Tensor:
    with balancing() as balance:
        output = call_forward(model, batch, may_drop=loss is not None)
    value = _scalar(loss(output, batch)) if loss else own_loss(output)
    if value is None:
        raise DsccError(
            f"{'loss(output, batch)' if loss else type(model).__name__} returns no scalar loss",
            "put labels in the example, or give loss(output, batch) that returns a floating-point scalar",
        )
    return with_balancing(value, balance)


def own_loss(output: Any) -> Tensor | None:
    return _scalar(_find_loss(output))


def with_balancing(loss: Tensor, balance: Balancing) -> Tensor:
    """The balancing loss of new experts adds its gradient, and leaves the value the model's own."""
    return loss if balance.total is None else loss + (balance.total - balance.total.detach())


def call_forward(model: nn.Module, batch: Batch, *, may_drop: bool) -> Any:
    return _forward(model, _forward_arguments(model, batch), may_drop=may_drop)


def _scalar(value: Any) -> Tensor | None:
    return value if isinstance(value, Tensor) and not value.ndim and value.is_floating_point() else None


def _forward(model: nn.Module, arguments: dict[str, Any], *, may_drop: bool) -> Any:
    """A `forward` with `**kwargs` may hand them to a function that does not take the keys meant for the loss."""
    try:
        return model(**arguments)
    except TypeError as error:
        key = next((key for key in arguments if f"unexpected keyword argument '{key}'" in str(error)), None)
        if key is None or not (may_drop or key == "use_cache"):
            raise
    return _forward(model, {name: value for name, value in arguments.items() if name != key}, may_drop=may_drop)


def _forward_arguments(model: nn.Module, batch: Batch) -> dict[str, Any]:
    signature = inspect.signature(model.forward)
    kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
    named = {name for name, kind in kinds.items() if kind not in (kind.VAR_KEYWORD, kind.VAR_POSITIONAL)}
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds.values()
    arguments: dict[str, Any] = {key: value for key, value in batch.items() if key in named or takes_any}
    if "use_cache" in named or (takes_any and hasattr(getattr(model, "config", None), "use_cache")):
        arguments["use_cache"] = False  # A key-value cache is for generation, and would outlive each block.
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise DsccError(
            f"the batch does not fit {type(model).__name__}.forward: {error}",
            f"the batch has {', '.join(batch)}; forward takes {', '.join(kinds)}",
        ) from error
    return arguments


def _find_loss(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("loss")
    if isinstance(output, tuple | list) and not hasattr(output, "loss"):
        scalars = [item for item in output if isinstance(item, Tensor) and item.ndim == 0]
        if len(scalars) > 1:
            raise DsccError(f"the model returns {len(scalars)} scalars", "give loss(output, batch) to pick the loss")
        return scalars[0] if scalars else None
    return getattr(output, "loss", output)

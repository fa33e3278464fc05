"""How a batch gets into a model, and its loss out."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from dscc.runtime.ops.experts.layer import Balancing, balancing
from dscc.runtime.spec.errors import DsccError

Batch = Mapping[str, Tensor]
LossFunction = Callable[[Any, Batch], Tensor | Mapping[str, Any]]
"""It returns the loss, or a dict of that, under "loss", and of metrics."""


@dataclass(frozen=True)
class Returning:
    """In the place of a loss, this asks for a graph that gives what `forward` does."""

    loss: LossFunction | None
    """The user's, which is then the caller's to compute."""
    keep_logits: bool
    call: Callable[[nn.Module, Batch], Any] | None = None
    """Calls the model, if that takes more than the batch."""

    def __call__(self, output: Any, batch: Batch) -> Tensor | Mapping[str, Any]:
        return self.loss(output, batch) if self.loss else _find_loss(output)


def loss_of(model: nn.Module, batch: Batch, loss: LossFunction | None) -> Tensor:
    return loss_and_metrics(model, batch, loss)[0]


def loss_and_metrics(model: nn.Module, batch: Batch, loss: LossFunction | None) -> tuple[Tensor, dict[str, Tensor]]:
    """The metrics are the named scalars beside the loss: in what `loss` returns, or else in what the model does."""
    with balancing() as balance:
        output = call_forward(model, batch, may_drop=loss is not None)
    result = loss(output, batch) if loss else output
    value = own_loss(result)
    if value is None:
        raise DsccError(
            f"{'loss(output, batch)' if loss else type(model).__name__} returns no scalar loss",
            "put labels in the example, or give loss(output, batch) that returns a floating-point scalar",
        )
    metrics = {}
    for name, entry in _named_entries(result):
        if name == "loss":
            continue
        if isinstance(entry, Tensor) and not entry.ndim and not entry.is_complex():
            metrics[name] = entry
        elif loss and isinstance(entry, int | float):
            metrics[name] = torch.full((), float(entry))
        elif loss and type(result) is dict and entry is not None:
            raise DsccError(
                f"loss(output, batch) returns {name!r} beside the loss, and that is no scalar",
                "return its mean() or its sum(), or leave it out",
            )
    return with_balancing(value, balance), metrics


def own_loss(output: Any) -> Tensor | None:
    return _scalar(_find_loss(output))


def with_balancing(loss: Tensor, balance: Balancing) -> Tensor:
    """The balancing loss of new experts adds its gradient, and leaves the value the model's own."""
    return loss if balance.total is None else loss + (balance.total - balance.total.detach())


def call_forward(model: nn.Module, batch: Batch, *, may_drop: bool) -> Any:
    return _forward(model, _forward_arguments(model, batch), may_drop=may_drop)


def _named_entries(result: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What a result holds under a name. In a nested dict, that is a path such as `rewards/chosen`."""
    if isinstance(result, Mapping):
        entries = result
    elif dataclasses.is_dataclass(result):
        entries = {item.name: getattr(result, item.name) for item in dataclasses.fields(result)}
    elif hasattr(result, "_asdict"):
        entries = result._asdict()
    elif path:
        yield path, result
        return
    elif isinstance(result, tuple | list):
        entries = {name: entry for item in result for name, entry in _named_entries(item)}
    else:
        entries = vars(result) if isinstance(result, SimpleNamespace) else {}
    for key, entry in entries.items():
        yield from _named_entries(entry, f"{path}/{key}" if path else str(key))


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

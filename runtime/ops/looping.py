"""How emitted code calls a function of the model's that loops over a size of the batch."""

from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves


class Looping:
    @staticmethod
    def apply(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: int | None = None) -> Any:
        """The tensors that `function` returns, or only the one at `result`."""
        tensors = [x for x in tree_leaves(function(*args, **kwargs)) if x is not None]
        return tensors if result is None else tensors[result]

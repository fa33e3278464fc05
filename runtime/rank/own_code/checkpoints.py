"""`torch.utils.checkpoint` inside an opaque module.

Its second run would come in backward, when the module no longer has the tensors that it was lent. So it runs its
function plainly, and the program recomputes the module as a whole.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils import checkpoint

from dscc.runtime.system.patches import patched
from dscc.runtime.tensors import compat


@contextmanager
def without_checkpoints() -> Iterator[list[None]]:
    """Yields a list, which gets an item for each call of `checkpoint` that was left out."""
    calls: list[None] = []

    def around(*_: Any, **__: Any) -> Iterator[None]:
        calls.append(None)
        yield

    def reentrant(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        calls.append(None)
        return function(*args)

    with (
        patched(checkpoint, compat.CHECKPOINT_GENERATOR, around),
        patched(checkpoint.CheckpointFunction, "apply", staticmethod(reentrant)),
    ):
        yield calls

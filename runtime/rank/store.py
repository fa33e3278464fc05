"""How a rank keeps its parameters between their uses."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from dscc.runtime.spec.layout import Layout


class Store:
    """Keeps a rank's parameters. This one leaves them unpartitioned; the adapter has another for ZeRO-3."""

    partitions = False

    def keep(self, layout: Layout, parameter: nn.Parameter) -> nn.Parameter:
        """Takes in a parameter. If the store partitions, it is on the CPU, and this rank's slice has just been read."""
        return parameter

    def lend(self, parameter: nn.Parameter) -> Tensor:
        """The parameter's values, for emitted code to compute with."""
        return parameter

    def gathered(self, parameter: nn.Parameter) -> Tensor:
        """The parameter's values, outside autograd. All data-parallel ranks ask together."""
        return parameter.detach()

    def running(self) -> AbstractContextManager[None]:
        """Encloses a forward pass."""
        return nullcontext()

    def in_place(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager[None]:
        """Inside, these parameters have their values themselves, and `partitions` is false."""
        return nullcontext()

    def lend_in_backward(self, result: Tensor, tensors: Iterable[object]) -> None:
        """Have the parameters among `tensors` at hand when backward reaches `result`, whether or not it reads them."""

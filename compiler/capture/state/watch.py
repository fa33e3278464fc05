"""Notices what the user's loop changes on a model after it was traced."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from dscc.compiler.capture.state.bindings import Binding, Namespace, Place
from dscc.compiler.capture.state.snapshot import Change, Snapshot


class Watch:
    def __init__(self, model: nn.Module, outside: list[Place], read: set[str], written: set[str]) -> None:
        """`read` are the attributes that a trace has looked up on any module, and `written` what it has set itself."""
        self._model, self._read, self._written = model, read, written
        # The variables of a script's loop are globals too, and change at each step.
        self._outside = [place for place in outside if not (isinstance(place, Namespace) and place.is_global)]
        self.renew()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process has nothing to watch."""
        return type(None), ()

    def renew(self) -> None:
        self._paths = {id(module): path for path, module in self._model.named_modules()}
        self._state = Snapshot(self._model, [*self._outside, *self._of_tensors()])

    def changes(self) -> list[str]:
        """The full names of what has changed since, and might change the graph."""
        names = (self._name_of(change) for change in self._state.changes() if self._matters(change))
        return [*dict.fromkeys(names)]

    def _of_tensors(self) -> Iterator[Binding]:
        for name, parameter in self._model.named_parameters():
            yield Binding(f"{name}.requires_grad", partial(getattr, parameter, "requires_grad"))
        for path, module in self._model.named_modules():
            for name, x in (*module._buffers.items(), *vars(module).items()):
                if isinstance(x, Tensor) and not x.is_inference():
                    yield Binding(f"{path}.{name}".lstrip("."), partial(getattr, x, "_version"))

    def _matters(self, change: Change) -> bool:
        if change.name.rpartition(".")[2] in self._written or (isinstance(change.new, Tensor) and change.new.is_meta):
            return False
        if _is_equal_text(change.old, change.new):
            return False
        if not isinstance(change.owner, nn.Module):
            return True
        # A model that is in evaluation as a whole is put into training for its trace.
        return change.name in self._read and (change.name != "training" or self._model.training)

    def _name_of(self, change: Change) -> str:
        return f"{self._paths.get(id(change.owner), '')}.{change.name}".lstrip(".")


def _is_equal_text(old: Any, new: Any) -> bool:
    """peft makes its list of active adapters anew each time that it switches back to them."""
    return type(old) is type(new) is list and all(type(x) is str for x in (*old, *new)) and old == new

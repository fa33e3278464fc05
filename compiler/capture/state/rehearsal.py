"""Shows that what `forward` leaves behind in Python cannot change a later run, or refuses the model.

The model runs several times, in both modes, with nothing put back in between. Each run must compute what the first of
its mode did, from nothing that an earlier one has made of its batch. And the state must have settled by the second.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from dscc.compiler.capture.recording.recorder import Recorder
from dscc.compiler.capture.state.bindings import attribute_binding, bindings_of
from dscc.compiler.capture.state.outside import Outside
from dscc.compiler.capture.state.snapshot import Change, Snapshot
from dscc.compiler.capture.tensors import fake
from dscc.compiler.ir.dataflow import ancestors
from dscc.compiler.ir.graph import form, nameless
from dscc.compiler.ir.ops.queries import has_effect, is_random, written
from dscc.runtime.spec.errors import DsccError

_MODES = (True, True, False, False, True, False)
"""Whether each run trains. Each mode follows itself, and the other."""
_WAY_OUT = "keep that state in a buffer, which is updated in place; or pass it in the batch"


def rehearse(
    recorder: Recorder, model: nn.Module, outside: Outside, names_read: set[str], run: Callable[[bool], Node]
) -> None:
    """`run(training)` records one more run, and returns its result."""
    runs, start = _Runs(recorder, run), Snapshot(model, outside.places)

    def refuse(changes: Iterable[Change], what: str) -> NoReturn:
        names = [*dict.fromkeys(x.name for x in changes if x.name != "training" and _matters(x, names_read))][:3]
        if not names and recorder.rescaling.has_happened:
            raise DsccError(f"forward scales a parameter in place {what}", "scale the layer's result instead")
        if not names:
            raise DsccError("forward computes something else on each run", "draw from torch, or pass it in the batch")
        line = outside.line_of(names[0], recorder.asked_before)
        raise DsccError(f"forward changes {' and '.join(names)} {what}", line, _WAY_OUT) from None

    expected = {False: runs.signature(False)}
    start.restore()
    recorder.rescaling.forget()
    for number, training in enumerate(_MODES):
        before = Snapshot(model, outside.places)
        try:
            signature = runs.signature(training)
        except Exception:  # The first run of each mode has passed, so the cause is what it has left.
            signature = None
        if signature is None or signature != expected.setdefault(training, signature):
            refuse(start.changes(), "in a way that a later run would see")
        if number and training == _MODES[number - 1]:
            unsettled = [x for x in before.changes() if _matters(x, names_read) and not _alike(x.old, x.new)]
            if not all(_seal_log(change, outside) for change in unsettled):
                refuse(unsettled, "on each run")


@contextmanager
def refusing_moves(recorder: Recorder, state: Snapshot, outside: Outside, names_read: set[str]) -> Iterator[None]:
    """Refuses a run that moves an iterator on, or uses one whose state cannot be read.

    No rehearsal could clear it: the next value may differ at any time. A run that fails is refused too, as the iterator
    cannot be put back for the next attempt.
    """

    def is_used(name: str, owner: object) -> bool:
        return name in names_read if isinstance(owner, nn.Module) else outside.has_used(name, recorder.asked_before)

    def refuse(name: str, what: str) -> NoReturn:
        line = outside.line_of(name, recorder.asked_before)
        raise DsccError(f"{what}, and a graph would keep the value that the trace got", line, _WAY_OUT)

    try:
        yield
    finally:
        for change in state.moved():
            refuse(change.name, f"forward moves {change.name} on")
    for name, owner in state.unreadable:
        if is_used(name, owner):
            refuse(name, f"forward uses {name}, whose state dscc cannot read")


class _Runs:
    def __init__(self, recorder: Recorder, run: Callable[[bool], Node]) -> None:
        self._recorder, self._run = recorder, run
        self._numbers: dict[Node, int] = {}
        self._computations: dict[str, int] = {}
        self._last_update = recorder.last_node
        """The end of the last run in training. What was made of the weights before it is stale."""

    def signature(self, training: bool) -> Hashable | None:
        """Of one more run: equal for equal computations. None if it reads what an earlier run has made to vary."""
        recorder, last = self._recorder, self._recorder.last_node
        recorder.forget_writes()
        result = self._run(training)
        results = [result, *filter(has_effect, recorder.nodes_after(last))]
        used = ancestors(results)
        carried = [node for node in used if node.op == "call_function" and not last < node]
        stale = ancestors(node for node in carried if not self._last_update < node)
        if any(map(self._varies, ancestors(carried))) or any(map(self._is_trained, stale)):
            return None
        if training:
            self._last_update = recorder.last_node
        for node in sorted(used):
            if node not in self._numbers:
                computation = repr(map_aggregate(form(node, self._numbers.__getitem__), nameless))
                self._numbers[node] = self._computations.setdefault(computation, len(self._computations))
        return tuple(self._numbers[node] for node in results)

    def _varies(self, node: Node) -> bool:
        return node.op == "placeholder" or is_random(node) or any(node in written(user) for user in node.users)

    def _is_trained(self, node: Node) -> bool:
        return node.op == "get_attr" and self._recorder.stored[str(node.target)].trainable


def _matters(change: Change, names_read: set[str]) -> bool:
    """An attribute of a module that is only ever set, as for a plot, does not."""
    return not isinstance(change.owner, nn.Module) or change.name in names_read


class _Log:
    """Takes the place of a list that a run has appended to. Any other use of it raises."""

    def append(self, _: object) -> None:
        pass

    extend = append

    def __bool__(self) -> bool:
        raise TypeError("the model reads the list")


def _seal_log(change: Change, outside: Outside) -> bool:
    """A list that grows never settles, and is harmless if the runs that follow do not read it."""
    if type(change.holder) is not list or len(change.new) <= len(change.old):
        return False
    own = [attribute_binding(change.owner, change.name)] if change.owner is not None else []
    others = (binding for place in outside.places for binding in bindings_of(place))
    places = [binding for binding in (*own, *others) if binding.get() is change.holder]
    for binding in places:
        binding.put(_Log())
    return bool(places) and all(isinstance(binding.get(), _Log) for binding in places)


def _alike(old: Any, new: Any, depth: int = 6) -> bool:
    """Whether Python code would find the same in both. What tensors hold is the graph's to tell. In doubt, no."""
    if old is new or (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return True
    if type(old) is not type(new) or not depth:
        return False
    if isinstance(old, dict):
        return _alike([*old.items()], [*new.items()], depth)
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(_alike(a, b, depth - 1) for a, b in zip(old, new, strict=True))
    if isinstance(old, np.ndarray):
        return bool(np.array_equal(old, new))
    if isinstance(old, fake.SYMBOLIC):
        return bool(nameless(fake.expression(old)) == nameless(fake.expression(new)))
    return _alike(vars(old), vars(new), depth - 1) if hasattr(old, "__dict__") else bool(old == new)

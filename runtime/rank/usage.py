"""Which parameters a step has reached. PyTorch gives the others no gradient, so its optimizers leave them as they are.

A program gives them zeros, because ranks must take part in the same collectives. So it reports its *gates*: the places
where the original may have no path for a gradient. All of that is known on the host.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

Gates = Mapping[str, tuple[str, ...]]
"""For a parameter or a gate, those through any of which a gradient reaches it. What is not listed is always reached."""
RESULT = "#result "


def result_gate(key: int | str) -> str:
    """One of the model's results. It is open if backward starts from it."""
    return f"{RESULT}{key}"


def rows_gate(path: str, number: int) -> str:
    """A write of rows in a module. It is open if there are any."""
    return f"{path}#rows {number}"


def input_gate(path: str, place: int) -> str:
    """A tensor that a module's own code is given. It is open if that code passes it a gradient."""
    return f"{path}#input {place}"


@dataclass(eq=False)
class Passage:
    """One micro-batch's way through the gates of its code."""

    gates: Gates = field(default_factory=dict)
    is_open: dict[str, bool] = field(default_factory=dict)
    """Of those that this rank has met."""

    def report(self, gate: str, is_open: bool) -> None:
        self.is_open[gate] = is_open or self.is_open.get(gate, False)

    def missed(self) -> set[str]:
        """What no gradient has reached through a gate of this rank's. Another stage's gate may lead to such a one."""
        behind = defaultdict[str, list[str]](list)
        for name, gates in self.gates.items():
            for gate in gates:
                behind[gate].append(name)
        pending = [gate for gate in behind if gate not in self.gates]
        seen, reached = set(pending), set[str]()
        for gate in pending:
            if self.is_open.get(gate):
                reached.update(behind[gate])
            if self.is_open.get(gate, not gate.startswith(RESULT)):
                pending += (name for name in behind[gate] if name not in seen)
                seen.update(behind[gate])
        return self.gates.keys() - reached


class Usage:
    """Which parameters backward has reached on one rank, since the last update."""

    def __init__(self) -> None:
        self._passages: set[Passage] = set()
        self.idle: set[str] = set()
        """The parameters that no rank reached in the last step that was measured."""

    def add(self, passage: Passage) -> None:
        """Backward runs through it, or will."""
        self._passages.add(passage)

    def take_missed(self) -> set[str]:
        """What every passage has missed. The count starts anew."""
        passages, self._passages = self._passages, set()
        return set.intersection(*map(Passage.missed, passages)) if passages else set()

"""Makes a program show its values, so that two programs of one model can be compared op by op."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from torch.fx import Node

from dscc.compiler.ir.dataflow import analyse
from dscc.compiler.ir.graph import Ambient, Trace, arguments, info, wrap
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.ops.probes import watch
from dscc.runtime.spec.layout import Assignment


@dataclass(frozen=True)
class Probe:
    key: Hashable | None
    """Equal for the same op of the model in two programs; None for an op that a pass or a schedule made."""
    description: str
    held: tuple[Assignment | None, ...] | None
    """The indices that each rank has, if the value is local."""
    sources: tuple[int, ...]
    """The probes of its operands."""


def add_probes(trace: Trace) -> list[Probe]:
    flow, probes, numbers = analyse(trace), list[Probe](), dict[Node, int]()
    for node in [node for node in trace.graph.nodes if node.op == "call_function" and not flow.is_fixed(node)]:
        record = info(node)
        collective = record.serial is None and Ambient.GROUP in arguments(node)
        if record.dtype is None or flow.is_weight(node) or collective:
            continue
        scope = tuple((call.path, call.turn, call.kind) for call in record.scope if not call.invented)
        key = None if record.serial is None else (scope, record.line, record.serial)
        name = getattr(node.target, "__name__", "an op").partition(".")[0]
        where = f"{name} in {scope[-1][0] if scope else trace.name} ({record.line})"
        probes.append(Probe(key, where, record.held, tuple(_sources(node, numbers))))
        joined = wrap(node, TensorGroup.join, Ambient.GROUP, node, *record.along) if record.along else node
        watched = wrap(joined, watch, joined, len(probes) - 1)
        numbers[watched] = len(probes) - 1
        if record.along:
            wrap(watched, TensorGroup.split, Ambient.GROUP, watched, *record.along)
    return probes


def _sources(node: Node, numbers: dict[Node, int]) -> Iterable[int]:
    """The nearest probes behind `node`, looking through collectives and tuples."""
    for x in node.all_input_nodes:
        if x in numbers:
            yield numbers[x]
        elif info(x).dtype is None or Ambient.GROUP in arguments(x):
            yield from _sources(x, numbers)

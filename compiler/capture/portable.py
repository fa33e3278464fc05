"""Tells whether code that was traced for one type of device is the model on the other, too."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import sympy
from torch.fx import Node
from torch.fx.node import map_aggregate

from dscc.compiler.capture.recording.recorder import Recorder
from dscc.compiler.capture.tracer import Failure
from dscc.compiler.ir.frames import cite_line, user_line
from dscc.compiler.ir.graph import Line, Trace, info, is_data_dependent, shape
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.device_use import DeviceUse

_NAMES = {"cpu": "a CPU", "cuda": "a GPU"}


@dataclass(frozen=True)
class Run:
    trace: Trace
    recorder: Recorder


def device_use(runs: Sequence[Run], trace_for: Callable[[str], Sequence[Run]] | None) -> DeviceUse:
    """`trace_for(device)` makes the same runs for another device. It is None for code that never leaves this one."""
    device = runs[0].recorder.questions.device
    kernels = {package: line for run in runs for package, line in run.recorder.kernels.items()}
    use = DeviceUse(device, answers=_answers(runs), kernels=tuple(sorted(kernels)))
    if kernels:
        package, line = next(iter(kernels.items()))
        return replace(use, difference=(*_cited(line), f"on a GPU that is a kernel of {package}"))
    if trace_for is None or not any(run.recorder.questions.last for run in runs):
        return use
    other = "cpu" if device == "cuda" else "cuda"
    try:
        others = trace_for(other)
    except DsccError as refusal:
        return replace(use, difference=tuple(line.strip() for line in str(refusal).splitlines()[:2]))
    except Exception as raised:
        error = Failure.of(raised).error
        failure = f"for {_NAMES[other]} it cannot be traced so: {str(error).strip()[:200] or type(error).__name__}"
        return replace(use, difference=(*filter(None, [user_line(error)]), failure))
    differences = (_difference(run, twin) for run, twin in zip(runs, others, strict=True))
    difference = next(filter(None, differences), ())
    if not difference and _guards(runs[-1].trace) != _guards(others[-1].trace):
        difference = *_cited(others[-1].recorder.questions.last), f"on {_NAMES[other]} it branches on other sizes"
    return replace(use, difference=difference, answers=use.answers if difference else _answers([*runs, *others]))


def _answers(runs: Sequence[Run]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(answer for run in runs for answer in run.recorder.questions.answers.values()))


def _difference(run: Run, twin: Run) -> tuple[str, ...]:
    for (node, step), (other, its_step) in zip_longest(_steps(run.trace), _steps(twin.trace), fillvalue=(None, None)):
        if step != its_step:
            places = [(info(x).line, side.recorder) for x, side in ((other, twin), (node, run)) if x and info(x).line]
            asked = [recorder.asked_before.get(line) for line, recorder in places] + [twin.recorder.questions.last]
            lines = next(filter(None, asked), None), *(line for line, _ in places[:1])
            return *_cited(*lines), "from there on, it computes one thing on a CPU and another on a GPU"
    return ()


def _steps(trace: Trace) -> Iterator[tuple[Node, Any]]:
    """Each node with what it computes. Sizes that depend on values are numbered as they appear."""
    positions = {node: position for position, node in enumerate(trace.graph.nodes)}
    numbered: dict[sympy.Symbol, sympy.Symbol] = {}

    def leaf(value: Any) -> Any:
        if isinstance(value, sympy.Basic):
            for size in sorted(filter(is_data_dependent, value.free_symbols), key=str):
                numbered.setdefault(size, sympy.Symbol(f"size{len(numbered)}"))
            return value.xreplace(numbered)
        if isinstance(value, Node):
            return Node, positions[value]
        return type(value), repr(value) if isinstance(value, float) else value  # NaN equals nothing.

    for node in positions:
        arguments = map_aggregate((node.args, tuple(node.kwargs.items()), shape(node)), leaf)
        yield node, (node.target, arguments, info(node).dtype)


def _guards(trace: Trace) -> set[sympy.Basic]:
    """The traces share their sizes, so the last one has the conditions of all."""
    return {guard for guard in trace.guards if guard.free_symbols <= trace.hints.keys()}


def _cited(*lines: Line | None) -> list[str]:
    return [cite_line(line.file, line.number) for line in dict.fromkeys(lines) if line]

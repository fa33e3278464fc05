"""Finishes a recording: its sizes get their final form, and readable names."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any

import sympy
from torch.fx.node import map_aggregate

from dscc.compiler.capture.recording.recorder import Recorder
from dscc.compiler.ir.graph import Trace, annotate, info, settle, shape
from dscc.runtime.spec.manifest.device_use import DeviceUse


def named_trace(recorder: Recorder, sizes: dict[sympy.Symbol, tuple[str, int]], name: str, *, training: bool) -> Trace:
    """Put in all that the run learned of the sizes (two are equal, one is fixed), and give them readable names."""
    names = {old: sympy.Symbol(name, integer=True, positive=True) for old, (name, _) in sizes.items()}

    @cache
    def resolve(size: sympy.Basic) -> Any:
        return settle(recorder.world.resolve(size).xreplace(names))

    def rename(value: Any) -> Any:
        return map_aggregate(value, lambda item: resolve(item) if isinstance(item, sympy.Basic) else item)

    serials = defaultdict[Any, Iterator[int]](count)
    for node in recorder.graph.nodes:
        node.args, node.kwargs = rename((node.args, node.kwargs))
        annotate(node, shape=rename(shape(node)), serial=next(serials[info(node).scope, info(node).line]))
    guards = tuple(guard for guard in dict.fromkeys(map(resolve, recorder.world.guards())) if guard is not sympy.true)
    guards = tuple(g for g in guards if not (isinstance(g, sympy.Ne) and sympy.Gt(*g.args) in guards))
    hints = {names[old]: example for old, (_, example) in sizes.items()}
    escaped, device = recorder.world.rows_escaped, DeviceUse(recorder.questions.device)
    return Trace(name, recorder.graph, recorder.stored, guards, hints, training, rows_escaped=escaped, device=device)

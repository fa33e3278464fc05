"""A graph as stable text, for people and for golden tests."""

from collections import Counter
from typing import Any

from torch.fx import Graph, Node

from dscc.compiler.ir.graph import Ambient, Original, PerRank, info, shape
from dscc.runtime.spec.layout import Assignment


def graph_text(graph: Graph) -> str:
    """A line for each op, with its dtype and shape, under the path of the module that it ran in."""
    names: dict[Node, str] = {}
    seen, lines, path = Counter[str](), list[str](), ""

    def show(value: Any) -> str:
        if isinstance(value, Node):
            return names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(show, value))}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key}: {show(item)}" for key, item in value.items()) + "}"
        if isinstance(value, Original):
            return getattr(value.function, "__name__", "function")
        if isinstance(value, PerRank):
            return "|".join(map(show, value.values))
        if isinstance(value, Assignment):
            return f"<{' | '.join(','.join(f'{a}:{b}' for a, b in runs) for runs in value.runs)}>"
        return value.name.lower() if isinstance(value, Ambient) else str(value).removeprefix("torch.")

    for node in graph.nodes:
        record = info(node)
        if node.op == "output":
            lines.append(f"return {show(node.args[0])}")
            continue
        if node.op == "call_function":
            op = node.target.__name__.partition(".")[0]
            names[node], seen[op] = f"{op}{seen[op]}", seen[op] + 1
            arguments = [*map(show, node.args), *(f"{key}={show(value)}" for key, value in node.kwargs.items())]
            value = f" = {op}({', '.join(arguments)})"
        else:
            names[node], value = f"@{node.target}", ""
        place = ", ".join([record.path, *(call.mode.value for call in record.scope if call.mode)])
        if place != path:
            path = place
            lines.append(f"# {path or 'the root'}")
        kind = f": {show(record.dtype)}{show(shape(node))}" if record.dtype else ""
        rng = "  with own RNG" if record.own_rng else ""
        lines.append(f"{names[node]}{kind}{value}{rng}")
    return "\n".join(lines) + "\n"

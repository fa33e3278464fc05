"""Importing this has every pass of every compile in the process checked: its needs, its graphs, and what it leaves."""

from dscc.compiler.ir.verifier import InvalidGraphError, verify
from dscc.passes.analysis.properties import Property
from dscc.schedules.pass_manager import Pass
from dscc.schedules.pass_order import graphs_of

unverified = Pass.apply


def require(properties, unit, complaint):
    for wanted in properties:
        if node := next(filter(wanted.broken_by, unit.trace.graph.nodes), None):
            raise InvalidGraphError(f"{complaint} {wanted.description}: {node.format_node()}")


def verified(entry, unit):
    require([need for need in entry.needs if isinstance(need, Property)], unit, f"{entry.name} needs")
    unit = unverified(entry, unit)
    for title, graph in graphs_of(unit).items():
        try:
            verify(graph, unit.trace)
        except InvalidGraphError as error:
            raise InvalidGraphError(f"after {entry.name}, in the {title}, {error}") from None
    require(entry.leaves, unit, f"{entry.name} should leave")
    return unit


Pass.apply = verified

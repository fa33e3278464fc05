"""Runs token-wise ops and attention on the live tokens alone."""

from collections import defaultdict
from dataclasses import replace

from torch.fx import Node

from dscc.compiler.ir.dataflow import remove_dead
from dscc.compiler.ir.graph import Ambient, Trace, arguments, insert, rebuild
from dscc.passes.analysis.tokens.liveness import Level
from dscc.passes.tokens.listing import Listing
from dscc.passes.tokens.lists import Lists
from dscc.runtime.ops.tokens.attention import attend_tokens, segments_of
from dscc.runtime.spec.tuning import Rewrite


def skip_padding(trace: Trace, lists: Lists) -> None:
    if lists.liveness.obstacle:
        trace.obstacles[Rewrite.PADDING] = str(lists.liveness.obstacle)
    list_live_tokens(trace, lists)


def list_live_tokens(trace: Trace, lists: Lists) -> None:
    """Moves all ops that may go on a list, and are on none yet, to that of the live tokens."""
    found = lists.liveness
    highest = Level.LIVE if lists.is_used else Level.LABELLED
    nodes = [node for node in trace.graph.nodes if found.levels.get(node, Level.ALL) in (Level.LIVE, highest)]
    if not nodes:
        return
    lists.use(trace)
    lists.has_live = True
    _attend_on_list(lists)
    for mixer in found.mixers.values():
        for structure in mixer.reaches:
            lists.number_of(replace(structure, behind=None, others=frozenset(), may_blind=False))
    listing = Listing(found.forms, found.flow, labelled=False)
    listing.move(nodes)
    lists.gathered = listing.gathered
    remove_dead(trace.graph)


def _attend_on_list(lists: Lists) -> None:
    by_reach = defaultdict[int, list[Node]](list)
    for node, structure in lists.liveness.attention.items():
        by_reach[lists.number_of(structure)].append(node)
    for number, nodes in by_reach.items():
        segments = insert(nodes[0], segments_of, Ambient.LIVE, number, shape=(), dtype=None, scope=())
        for node in nodes:
            query, key, value, _mask, dropout, *_ = arguments(node)
            rebuild(node, attend_tokens, query, key, value, segments, dropout, scale=node.kwargs.get("scale"))

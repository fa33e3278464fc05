"""What the token passes share: the proof of what is live, and the host's graph that they all add to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from dscc.compiler.ir.dataflow import remove_dead
from dscc.compiler.ir.graph import LABELLED, SPAN, TOKENS, Info, Trace, annotate, aten, shape
from dscc.passes.analysis.tokens.liveness import Liveness
from dscc.passes.analysis.tokens.masks import Keys, Structure
from dscc.runtime.ops.attention.masked import HIDDEN
from dscc.runtime.ops.tokens.live import list_tokens, weigh_rows
from dscc.runtime.ops.tokens.reach import reach


@dataclass
class Lists:
    """The passes fill in what the host must know to make the lists."""

    liveness: Liveness
    is_used: bool = False
    reaches: dict[Structure, Node] = field(default_factory=dict)
    """The host's `Reach` for each kind of mixer."""
    has_live: bool = False
    """Whether ops run on the live tokens, and not only on the labelled ones."""
    gathered: Sequence[Node] = ()
    """The values on rows that those ops read."""
    keeps_padding: bool = False
    keeps_unlabelled: bool = False
    inputs: Sequence[Node] | None = None
    """The host's values in which two rows must agree to share a prefix."""
    flops: dict[str, float] | None = None
    fillers: dict[str, int] | None = None
    """These two are the arguments of `weigh_rows`."""

    def use(self, trace: Trace) -> None:
        places = self.liveness.forms.places
        trace.live_sizes = {TOKENS: places.count, LABELLED: places.count, SPAN: places.length}
        self.is_used = True

    def number_of(self, structure: Structure) -> int:
        if structure not in self.reaches:
            self.reaches[structure] = _reach(self.liveness, structure)
        return list(self.reaches).index(structure)


def host_graph(lists: Lists | None) -> Graph | None:
    """The graph that returns a micro-batch's `LiveTokens`. None if no op runs on a list."""
    if lists is None or not lists.is_used:
        return None
    found, options = lists.liveness, dict[str, Any]()
    host, places = found.host, found.forms.places
    everything = host.filled((places.rows, places.length), True)
    read = [] if lists.keeps_unlabelled else found.labelled or found.wanted
    labelled = annotate(host.joined(aten.__or__.Tensor, read or [everything]), label="has_label")
    if lists.has_live and (lists.keeps_padding or found.wanted):
        options["wanted"] = everything if lists.keeps_padding else host.joined(aten.__or__.Tensor, found.wanted)
    if lists.inputs is not None:
        options["inputs"] = list(lists.inputs)
    reaches = list(lists.reaches.values())
    result = host.call(list_tokens, labelled, *([reaches] if reaches else []), **options)
    if lists.flops:
        weights: dict[str, Any] = {**lists.flops, "fillers": lists.fillers}
        result = host.call(weigh_rows, result, **weights)
    annotate(host.graph.output(result), Info())
    remove_dead(host.graph)
    return host.graph


def _reach(found: Liveness, structure: Structure) -> Node:
    host, places = found.host, found.forms.places
    options: dict[str, Any] = {"behind": structure.behind, "ahead": structure.ahead}
    if structure.keys:
        masks = [_shown(found, keys) for keys in sorted(structure.keys, key=lambda keys: keys.node)]
        masks.sort(key=lambda mask: places.rows not in shape(mask))  # The first gives the result's shape.
        options["keys"] = host.joined(aten.__and__.Tensor, masks)
    if structure.documents:
        options["documents"] = [*map(host.copy, structure.documents)]
    if structure.positions:
        options["positions"] = host.copy(structure.positions)
    options["leaks"] = structure.is_soft and structure.can_leave_nothing
    return host.call(reach, places.rows, places.length, **options)


def _shown(found: Liveness, keys: Keys) -> Node:
    """With a dim for the places, after one for the rows or of size 1."""
    host, places = found.host, found.forms.places
    if keys.shows is None:
        mask = host.mask(aten.gt.Scalar, host.copy(keys.node), HIDDEN)
    else:
        mask = host.truth(keys.node, keys.shows)
    return host.reshaped(mask, (places.rows if places.rows in shape(mask) else 1, places.length))

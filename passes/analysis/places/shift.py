"""Reads from the graph whether a model shifts its labels: which place of them meets which place of the input."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor, nn
from torch.fx import Node

from dscc.compiler.ir.arguments import positional, producer
from dscc.compiler.ir.dataflow import ancestors
from dscc.compiler.ir.graph import Size, Trace, arguments, aten, info, operands, shape
from dscc.compiler.ir.ops.queries import is_opaque
from dscc.passes.analysis.places.lookahead import sees_later_places
from dscc.passes.analysis.places.rules import Grids, carried, varying
from dscc.passes.analysis.places.sample import Sample, Unknown
from dscc.passes.analysis.places.sealed import tried_lead
from dscc.runtime.spec.manifest.token_format import TokenFormat

_MATMULS = (aten.matmul.default, aten.einsum.default)


@dataclass(frozen=True)
class _Tokens:
    """Which of the batch's tokens a value comes from."""

    key: str
    noised: bool = False
    """Whether the RNG has changed some of them, as a denoising model does to its input."""


@dataclass(frozen=True)
class _Meeting:
    """An op that compares what the model made of some tokens with other tokens."""

    node: Node
    seen: _Tokens | None
    wanted: _Tokens
    lead: int | None
    """By how many places the wanted token lies after the last one seen."""
    prediction: Node | None


def with_shift(format: TokenFormat, model: nn.Module, trace: Trace) -> TokenFormat:
    """The format, with what the model's loss needs of the data in order to teach the next token."""
    if not format.causal:
        return format
    meetings = _Walk(format, model, trace).meetings()
    leads = [meeting.lead for meeting in meetings if meeting.lead is not None]
    if not meetings or len(leads) < len(meetings):
        return replace(format, shift=None)
    lead = min(leads)  # Further heads may look further ahead.
    nearest = meetings[leads.index(lead)]
    assert nearest.seen
    if format.labels and nearest.wanted.key != format.labels:  # It only has to be there, and to hide nothing.
        format = replace(format, labels=None, ones=(*format.ones, format.labels))
    if nearest.seen.key == nearest.wanted.key:
        # A model that reads its labels is a decoder, and its ids are another sequence.
        predicts = lead == 1 or (lead == 0 and nearest.seen.noised)
        return replace(format, shift=False if predicts else None, causal=nearest.seen.key == format.ids)
    if lead == 0 and not nearest.seen.noised:
        return replace(format, shift=True)
    return replace(format, shift=False if lead == 1 else None)


def looks_only_back(format: TokenFormat, model: nn.Module, trace: Trace) -> bool:
    """Whether the graph shows that nothing which the loss takes for a place depends on a later token."""
    if format.shift is None:  # Its places are not known.
        return False
    walk = _Walk(format, model, trace)
    places = {x: walk.places(x) for meeting in walk.meetings() if (x := meeting.prediction)}
    try:
        return bool(places) and not sees_later_places(format, model, trace, _made_up_batch(format, trace), places)
    except Unknown:
        return False


class _Walk:
    def __init__(self, format: TokenFormat, model: nn.Module, trace: Trace) -> None:
        self._format, self._model, self._trace = format, model, trace
        self._sample = Sample(trace, _made_up_batch(format, trace))
        self._grids: dict[Node, Tensor] = {}
        self._tokens: dict[Node, _Tokens] = {}
        self._met: list[_Meeting] = []
        self._routed: dict[Node, list[Node]] = {}
        """For a value whose places the weights have rearranged, as a router does: the activations before that."""

    def meetings(self) -> list[_Meeting]:
        """Those in the loss. Tokens may also meet activations on the way to it, as in routing by a hash."""
        needed = ancestors([self._trace.loss])
        for node in filter(needed.__contains__, self._trace.graph.nodes):
            with suppress(Unknown):
                self._sample.learn_size(node)
            with suppress(Unknown):
                self._visit(node)
            if node not in self._grids and self._is_learned(node):
                self._follow_route(node)
        found = [meeting for meeting in self._met if meeting.wanted.key == self._format.labels] or self._met
        earlier = ancestors(x for meeting in found for x in meeting.node.all_input_nodes)
        return [meeting for meeting in found if meeting.node not in earlier]

    def places(self, node: Node) -> Tensor:
        return self._grids[node]

    def _visit(self, node: Node) -> None:
        if node.op == "placeholder" and node.target in (self._format.ids, self._format.labels):
            self._grids[node] = 1.0 + torch.arange(self._sample.shape(node)[1], dtype=torch.float32)[None]
            self._tokens[node] = _Tokens(str(node.target))
            return
        op = producer(node)
        grids = {x: self._grids[x] for x in operands(op) if x in self._grids}
        if not grids or _is_condition(node):
            return
        if _is_loss(node):
            self._meet_in_loss(node, grids)
            return
        if is_opaque(node):
            self._meet_sealed(node, grids)
        moved = carried(self._sample, node, grids)
        if moved and not is_opaque(op):
            self._meet(node, moved)
        if moved:
            self._merge(node, moved)

    def _follow_route(self, node: Node) -> None:
        """What is dispatched is back in its place once it has its shape again."""
        inputs = operands(node)
        sources = [source for x in inputs for source in self._routed.get(x, ())]
        if not sources and self._is_dispatch(node):
            sources = [x for x in inputs if x in self._grids and self._is_learned(x) and not _is_index(x)]
        same = next((x for x in sources if _long_dims(x) == _long_dims(node)), None)
        if same and not _is_index(node):
            sizes = (size for size, full in zip(self._grids[same].shape, shape(same), strict=True) if full != 1)
            self._grids[node] = self._grids[same].reshape([1 if full == 1 else next(sizes) for full in shape(node)])
            self._tokens[node] = self._tokens[same]
        elif sources:
            self._routed[node] = list(dict.fromkeys(sources))

    def _is_dispatch(self, node: Node) -> bool:
        """Whether it picks by learned indices, or weighs by a learned matrix."""
        if node.target in _MATMULS:
            return all(map(self._is_learned, operands(node)))
        return any(self._is_learned(x) and _is_index(x) for x in operands(node))

    def _merge(self, node: Node, moved: Grids) -> None:
        """An activation stands for the last place that has gone into it."""
        main = self._main(moved)
        kind = self._tokens[main].key, self._is_learned(main), varying(moved[main])
        alike = (grid for x, grid in moved.items() if (self._tokens[x].key, self._is_learned(x), varying(grid)) == kind)
        self._grids[node] = reduce(torch.maximum, alike)
        noised = node in self._sample.flow.volatile and not self._is_learned(node)
        self._tokens[node] = replace(self._tokens[main], noised=True) if noised else self._tokens[main]

    def _main(self, grids: Grids) -> Node:
        if len(grids) == 1:
            return next(iter(grids))

        def weight(x: Node) -> tuple[bool, bool, int]:
            return self._is_learned(x), self._tokens[x].key == self._format.labels, grids[x].numel()

        return max(grids, key=weight)

    def _is_learned(self, node: Node) -> bool:
        return node in self._sample.flow.from_weights

    def _pair(self, grids: Grids) -> tuple[Node, Node] | None:
        """A prediction and its target, which is tokens, or the labels' rows of a table."""
        for prediction in filter(self._is_learned, grids):
            for target in grids:
                from_labels = self._tokens[prediction].key != self._tokens[target].key == self._format.labels
                if from_labels or not self._is_learned(target):
                    return prediction, target
        return None

    def _note(self, node: Node, prediction: Node | None, target: Node, lead: int | None) -> None:
        seen = self._tokens[prediction] if prediction else None
        self._met.append(_Meeting(node, seen, self._tokens[target], lead, prediction))

    def _meet(self, node: Node, moved: Grids) -> None:
        if pair := self._pair(moved):
            self._note(node, *pair, _lead(moved[pair[0]], moved[pair[1]]))

    def _meet_in_loss(self, node: Node, grids: Grids) -> None:
        scores, target, *_ = arguments(node)
        if scores not in grids and target in grids and not self._is_learned(target):
            self._note(node, None, target, None)
        elif target in grids and len(shape(target)) < len(shape(scores)):
            classes = min(1, len(shape(target)))
            self._meet(node, {x: grid.unsqueeze(classes) if x is target else grid for x, grid in grids.items()})
        else:
            self._meet(node, grids)

    def _meet_sealed(self, node: Node, grids: Grids) -> None:
        if not (pair := self._pair(grids)):
            return
        try:
            lead = tried_lead(self._sample, self._model, node, grids, *pair)
        except Unknown:
            # Labels that go in shifted are right as they are. Others may or may not be shifted inside.
            seen, wanted = (grids[x].squeeze() for x in pair)
            lead = 1 if seen.shape == wanted.shape and _lead(seen, wanted) == 1 else None
        self._note(node, *pair, lead)


def _made_up_batch(format: TokenFormat, trace: Trace) -> Mapping[str, Tensor]:
    """Tokens that count up, and masks that hide none of them."""
    sizes, batch = Sample(trace, {}), {}
    for node in trace.graph.find_nodes(op="placeholder"):
        value = torch.ones(sizes.shape(node), dtype=info(node).dtype)
        if node.target in (format.ids, format.labels):
            value += torch.arange(value.size(1), dtype=value.dtype) % max(format.vocab - 1, 1)
        batch[str(node.target)] = value
    return batch


def _is_condition(node: Node) -> bool:
    """A mask that is made of tokens is not those tokens, unless it is their one-hot."""
    if info(node).dtype is not torch.bool:
        return False
    return node.target is not aten.eq.Tensor or any(shape(x) == shape(node) for x in operands(node))


def _long_dims(node: Node) -> list[Size]:
    return [size for size in shape(node) if size != 1]


def _is_index(node: Node) -> bool:
    dtype = info(node).dtype
    return dtype is not None and not dtype.is_floating_point


def _is_loss(node: Node) -> bool:
    is_torch_op = hasattr(node.target, "_schema")
    return is_torch_op and any(parameter.name == "reduction" for parameter in positional(node.target))


def _lead(seen: Tensor, wanted: Tensor) -> int | None:
    """That of most places. A roll gives the row's end another."""
    leads = (wanted - seen)[(wanted > 0) & (seen > 0)]
    if not len(leads):
        return None
    usual = leads.mode().values
    return int(usual) if 2 * (leads == usual).sum() > len(leads) else None

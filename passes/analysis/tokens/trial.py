"""For a mixer that no rule covers: run its ops on made-up values, change some places, and see which others change.

Its masks give way to the weakest ones of their structure, and all else that depends on the batch is random, so the
outcome holds for any batch. The longer run is past every size that the ops name, so it holds for any length.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from dscc.compiler.deferred.skeleton import seeded
from dscc.compiler.ir.arguments import arguments_named, first_operand
from dscc.compiler.ir.dataflow import Dataflow, ancestors
from dscc.compiler.ir.graph import Trace, aten, form, info, nameless, shape, symbols
from dscc.compiler.ir.ops.queries import is_view, mixed_dims
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.analysis.causality import Causality
from dscc.passes.analysis.places.sample import Sample, made_up_tensor
from dscc.passes.analysis.tokens.forms import Form, Grid, Places
from dscc.passes.analysis.tokens.masks import Structure
from dscc.runtime.ops.attention.masked import HIDDEN

_SHORT, _LONGEST = 11, 600
_SATURATING = (aten.relu, aten.relu6, aten.hardtanh, aten.clamp, aten.clamp_min, aten.clamp_max, aten.threshold)
_SKIPPED = (*_SATURATING, aten.maximum, aten.minimum, aten.max, aten.min, aten.dropout)
"""They could hide a change, and are left out."""


@dataclass(frozen=True)
class MaskUse:
    """An operand that hides keys from the op that reads it."""

    node: Node
    structure: Structure
    shows: bool | None
    """What it is as a boolean for a key that may be read. None if it is added to the scores."""


@dataclass(frozen=True)
class Stretch:
    """The ops of a mixer, in order. The last gives its result."""

    ops: tuple[Node, ...]
    inputs: Mapping[Node, Form | None]
    """The values to make up, each with where its tokens lie, if it has a part for each."""
    masks: Mapping[Node, MaskUse]
    """By the op that reads each."""
    result: Form


@dataclass(frozen=True)
class Outcome:
    is_causal: bool = False
    obeys_keys: bool = False
    """Whether the places that its masks show read none that they hide."""


class Trials:
    """Layers that repeat are tried once."""

    def __init__(self, trace: Trace, flow: Dataflow, places: Places) -> None:
        self._trace, self._flow, self._places = trace, flow, places
        self._causality = Causality(trace, flow)
        self._per_row = int(places.per_row.subs(trace.hints))
        self._outcomes: dict[Hashable, Outcome] = {}

    def outcome(self, stretch: Stretch) -> Outcome:
        nodes = self._nodes(stretch)
        numbers = {node: number for number, node in enumerate(nodes)}
        key = tuple(self._likeness(node, stretch, numbers) for node in nodes)
        if key not in self._outcomes:
            self._outcomes[key] = Outcome()
            with suppress(Exception), seeded(0), torch.no_grad():  # The made-up values need not suit the ops.
                self._outcomes[key] = self._tried(stretch, nodes)
        if self._outcomes[key] != Outcome():
            buffers = (str(x.target) for x in nodes if x.op == "get_attr" and x not in stretch.inputs)
            self._trace.assumed.update(name for name in buffers if not self._trace.stored[name].parameter)
        return self._outcomes[key]

    def _nodes(self, stretch: Stretch) -> list[Node]:
        """The ops, what they read, and what that is made of."""
        found, pending = set[Node](), [stretch.ops[-1]]
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [] if node in stretch.inputs else read_by(node, stretch.masks)
        return sorted(found)

    def _likeness(self, node: Node, stretch: Stretch, numbers: Mapping[Node, int]) -> Hashable:
        sizes = tuple(map(nameless, shape(node))), info(node).dtype
        if node in stretch.inputs:
            return sizes, node in self._flow.from_weights
        if node.op == "get_attr":
            return sizes if node in self._flow.from_weights else node.target
        use = stretch.masks.get(node)
        mask = use and (shape(use.node), use.shows, use.structure.ahead == 0, bool(use.structure.keys))
        return repr(map_aggregate(form(node, numbers.get)[1], nameless)), node.target, sizes, mask

    def _tried(self, stretch: Stretch, nodes: list[Node]) -> Outcome:
        named = set(self._named_sizes(stretch, nodes))
        longest = max(2 * max(named, default=0) + 3, _SHORT)
        if longest > _LONGEST:
            return Outcome()
        is_causal, obeys_keys = True, any(use.structure.keys for use in stretch.masks.values())
        for sizes in {tuple(self._sizes_near(length).items()) for length in (_SHORT, longest)}:
            length = int(self._places.length.subs(dict(sizes)))
            if not self._keeps_rows_apart(stretch, nodes, dict(sizes), length):
                return Outcome()
            if is_causal:
                cuts = range(length) if length <= 2 * _SHORT else _cuts(named, length)
                later = torch.arange(length) > torch.tensor(sorted(cuts))[:, None]
                is_causal = self._is_unmoved(stretch, nodes, dict(sizes), later, hides=False)
            if obeys_keys:
                obeys_keys = self._is_unmoved(stretch, nodes, dict(sizes), _hidden_places(length), hides=True)
        return Outcome(is_causal, obeys_keys)

    def _keeps_rows_apart(self, stretch: Stretch, nodes: list[Node], sizes: dict[Any, int], length: int) -> bool:
        """Of those that the model makes of one of the batch's. Any two differ in some bit of their numbers."""
        numbers = torch.arange(self._per_row)[:, None].expand(-1, length)
        bits = (self._per_row - 1).bit_length()
        halves = (numbers >> bit & 1 == value for bit in range(bits) for value in (0, 1))
        return all(self._is_unmoved(stretch, nodes, sizes, changed, hides=False) for changed in halves)

    def _named_sizes(self, stretch: Stretch, nodes: list[Node]) -> Iterator[int]:
        """The numbers at which the ops may change their ways along a row."""
        for node in nodes:
            if node in stretch.inputs or node.op != "call_function":
                continue
            given: list[Any] = []
            map_aggregate((shape(node), node.args, node.kwargs), given.append)
            for size in (item for item in given if isinstance(item, sympy.Expr)):
                yield from (abs(int(atom)) for atom in size.atoms(sympy.Integer) if _is_about_places(size, atom))
            if op_info(node).convolution:
                weight, *options = arguments_named(node, "weight", "stride", "padding", "dilation")
                strides, padding, dilations = ([1] if isinstance(x, str) else x for x in options)
                yield max(shape(weight)[2:]) * max(dilations) + max(strides) + max(padding)
            elif self._counts_places(node):
                numbers: list[Any] = []
                map_aggregate(node.args, numbers.append)
                # A float as large as a mask's filler is no place.
                yield from (abs(int(x)) for x in numbers if type(x) is int or (type(x) is float and abs(x) < -HIDDEN))
            if op_info(node).lookups and self._is_table(first_operand(node), node):
                yield max(shape(first_operand(node)))

    def _counts_places(self, node: Node) -> bool:
        """Whether the numbers among its arguments may be places or distances."""
        if not symbols([shape(x) for x in (node, *node.all_input_nodes)]) or op_info(node).shape_parameter:
            return False
        if self._flow.is_fixed(node) and not is_view(node):
            return True
        for x in node.all_input_nodes:
            mixed = mixed_dims(node, x)
            if symbols(shape(x) if mixed is None else [shape(x)[dim] for dim in mixed]):
                return True
        return False

    def _is_table(self, x: Node, user: Node) -> bool:
        """Whether it is a buffer of which the places pick a part. The rest of it may be anything."""
        is_buffer = self._flow.is_fixed(x) and any(source.op == "get_attr" for source in ancestors([x]))
        is_picked = is_buffer and not symbols(shape(x)) and bool(symbols(shape(user)))
        return is_picked and self._causality.value(x) is None

    def _sizes_near(self, length: int) -> dict[sympy.Symbol, int]:
        """The least sizes for which the graph is valid and a row is that long; else the longest, below those."""
        trace, free = self._trace, sorted(symbols(self._places.length), key=str)
        guards = [guard for guard in trace.guards if free[0] in guard.free_symbols]
        others = {size: hint for size, hint in trace.hints.items() if size not in (free[0], self._places.batch_rows)}
        for value in (*range(length, length + 64), *range(length - 1, 1, -1)):
            sizes = {**others, free[0]: value}
            if all(guard.subs({**trace.hints, **sizes}) != False for guard in guards):  # noqa: E712  (it is sympy's)
                return sizes
        return {**others, free[0]: trace.hints[free[0]]}

    def _is_unmoved(
        self, stretch: Stretch, nodes: list[Node], sizes: dict[sympy.Symbol, int], changed: Tensor, *, hides: bool
    ) -> bool:
        """Whether the other places keep their bits when the `changed` ones do not. With `hides`, masks hide those."""
        rows = math.ceil(len(changed) / self._per_row)
        changed = changed[torch.arange(rows * self._per_row) % len(changed)]
        sample = Sample(self._trace, {}, {**sizes, self._places.batch_rows: rows}, self._flow)
        first = {x: _made_up(sample, x, changed.size(1)) for x in stretch.inputs}
        second = dict(first)
        for x, where in stretch.inputs.items():
            if where and not (hides and self._flow.is_fixed(x)):
                second[x] = _made_up(sample, x, changed.size(1)).where(_spread(changed, where, first[x]), first[x])
        keys = ~changed if hides else torch.ones_like(changed)
        one, other = (self._run(stretch, nodes, sample, values, keys) for values in (first, second))
        kept = ~_spread(changed, stretch.result, one)
        return bool(((one == other) & one.isfinite() | ~kept).all())

    def _run(self, stretch: Stretch, nodes: list[Node], sample: Sample, given: dict[Node, Any], keys: Tensor) -> Tensor:
        values, last_user = dict(given), {x: node for node in nodes for x in node.all_input_nodes}
        for seed, node in enumerate(nodes):
            if node not in given:
                torch.default_generator.manual_seed(seed)
                values[node] = self._value(stretch, node, sample, values, keys)
                sample.note_sizes(node, values[node])
                for x in (x for x in node.all_input_nodes if last_user[x] is node):
                    values.pop(x, None)
        result: Tensor = values[stretch.ops[-1]]
        return result

    def _value(self, stretch: Stretch, node: Node, sample: Sample, values: Mapping[Node, Any], keys: Tensor) -> Any:
        if node.op == "get_attr":
            return made_up_tensor(self._trace.stored[str(node.target)])
        use = stretch.masks.get(node)
        masks = {use.node: self._weakest(use, keys)} if use else {}
        args, kwargs = sample.arguments(node, lambda x: masks[x] if x in masks else values.get(x))
        activations = [x for x in node.all_input_nodes if x in self._flow.from_weights]
        is_skipped = getattr(node.target, "overloadpacket", None) in _SKIPPED and len(activations) == 1
        if is_skipped and shape(activations[0]) == shape(node):
            return values[activations[0]]
        op: Any = node.target
        if op_info(node).attention:
            kwargs = {name: value for name, value in kwargs.items() if value is not None}
            args = (*args[:4], 0.0, *args[5:])
        return op(*args, **kwargs)

    def _weakest(self, use: MaskUse, keys: Tensor) -> Tensor:
        sizes, length = shape(use.node), keys.size(1)
        shown = torch.ones((1,) * len(sizes), dtype=torch.bool)
        if use.structure.ahead == 0:
            shown = shown & torch.ones(length, length, dtype=torch.bool).tril_()
        if use.structure.keys and self._places.rows in sizes:
            shown = shown & keys.view(*(len(keys) if size == self._places.rows else 1 for size in sizes[:-1]), length)
        if use.shows is None:
            return torch.zeros(shown.shape, dtype=info(use.node).dtype).masked_fill_(~shown, -3e4)
        return shown == use.shows


def read_by(node: Node, masks: Mapping[Node, MaskUse]) -> Collection[Node]:
    """The operands that a trial computes. It makes its own masks, and tells attention nothing of them."""
    unread = {masks[node].node} if node in masks else set()
    if op_info(node).attention:
        unread.update(x for x in node.kwargs.values() if isinstance(x, Node))
    return [x for x in node.all_input_nodes if x not in unread]


def _is_about_places(size: sympy.Expr, atom: sympy.Integer) -> bool:
    """A factor only counts heads or channels."""
    return not (size.is_Mul and atom in size.args)


def _cuts(named: Collection[int], length: int) -> set[int]:
    """The places after which a long row is changed."""
    return {0, length - 2, *(cut for size in named for cut in (size - 1, size) if 2 < cut < length)}


def _hidden_places(length: int) -> Tensor:
    """Padding on each side, and holes. Each place is hidden in some row."""
    places, holes = torch.arange(length), torch.rand(length) < 0.5
    return torch.stack([places < length // 3, places > length // 2, holes, ~holes])


def _made_up(sample: Sample, x: Node, length: int) -> Tensor:
    """Floats are positive and sum to a few along a row, so that their roots and their sums' exponentials are finite."""
    dtype, values = info(x).dtype, torch.rand(sample.shape(x))
    is_float = dtype is not None and (dtype.is_floating_point or dtype.is_complex)
    return (values * min(1, 16 / length) if is_float else values < 0.8).to(dtype)


def _spread(places: Tensor, where: Form, like: Tensor) -> Tensor:
    """A `[rows, length]` mask, laid out as the tokens of `like` are."""
    sizes = [1] * like.ndim
    if not isinstance(where, Grid):
        sizes[where.dim] = -1
        return places.flatten().repeat_interleave(like.size(where.dim) // places.numel()).view(sizes)
    assert where.rows is not None and where.places is not None
    sizes[where.rows], sizes[where.places] = places.shape
    return (places if where.rows < where.places else places.T).reshape(sizes)

"""Reads a mask as tests that a query and a key must all pass: a band, a mask of the keys, and equal documents."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, first_operand
from dscc.compiler.ir.dataflow import Dataflow, ancestors
from dscc.compiler.ir.graph import Trace, arguments, aten, info, number, shape, symbols
from dscc.compiler.ir.ops.queries import is_view
from dscc.passes.analysis.causality import COMPARISONS, Causality, Ramp, Triangle, Uniform, half_plane
from dscc.passes.analysis.tokens.forms import Places
from dscc.runtime.ops.attention.masked import HIDDEN

_ANDS = (aten.__and__, aten.bitwise_and, aten.logical_and, aten.mul)
_ORS = (aten.__or__, aten.bitwise_or, aten.logical_or)
_NOTS = (aten.bitwise_not, aten.logical_not)


@dataclass(frozen=True)
class Keys:
    """A value with an entry for each key, which says whether any query may read it."""

    node: Node
    shows: bool | None
    """What that entry is as a boolean for a key that may be read. None if it is added to the scores."""
    is_entry: bool = False
    """Whether it is an entry of the batch, but for its dtype and its dims of size 1."""


@dataclass(frozen=True)
class Structure:
    """A query reads no key that fails one of these tests. Every band has the query's own place in it."""

    behind: int | None = None
    ahead: int | None = None
    keys: frozenset[Keys] = frozenset()
    documents: tuple[Node, Node] | None = None
    """The number of each query's, and of each key's."""
    positions: Node | None = None
    """Each place's number, if the band is measured in those. The host checks that they run as the places do."""
    is_soft: bool = False
    """Whether a finite number hides a key, so that a softmax over nothing but hidden ones reads them all."""
    others: frozenset[Node] = frozenset()
    """The terms that are more than such tests."""
    may_blind: bool = False
    """Whether one of those may hide a query's own place."""

    def __and__(self, other: "Structure") -> "Structure":
        def narrower(*bounds: int | None) -> int | None:
            return min((bound for bound in bounds if bound is not None), default=None)

        if self._has_band and other._has_band and self.positions is not other.positions:
            kept, measured = (self, other) if other.positions else (other, self)
            assert measured.positions is not None
            others = measured.others | {measured.positions}
            return kept & replace(measured, behind=None, ahead=None, positions=None, others=others)
        spare = other.documents if self.documents and other.documents != self.documents else None
        return Structure(
            narrower(self.behind, other.behind),
            narrower(self.ahead, other.ahead),
            self.keys | other.keys,
            self.documents or other.documents,
            self.positions or other.positions,
            self.is_soft or other.is_soft,
            self.others | other.others | frozenset(spare or ()),
            self.may_blind or other.may_blind or spare is not None,
        )

    @property
    def _has_band(self) -> bool:
        return self.behind is not None or self.ahead is not None

    @property
    def can_leave_nothing(self) -> bool:
        return bool(self.keys or self.documents or self.may_blind)


class Masks:
    """The last two dims of a mask count the queries and the keys, and may be broadcast."""

    def __init__(self, trace: Trace, flow: Dataflow, places: Places) -> None:
        self._trace, self._flow, self._places = trace, flow, places
        self._causality = Causality(trace, flow)
        self.where = cache(self._where)
        self.added = cache(self._added)

    def of(self, mask: Node) -> Structure:
        """For a mask as attention takes it."""
        return self.where(mask, True) if info(mask).dtype is torch.bool else self.added(mask)

    def filled(self, condition: Node, shows: bool, value: float) -> Structure:
        """For scores that are kept where `condition` is `shows`, and are `value` elsewhere."""
        return replace(self.where(condition, shows), is_soft=math.isfinite(value))

    def _where(self, node: Node, truth: bool) -> Structure:
        """For the mask that shows a key wherever `node`, as a boolean, is `truth`."""
        match self._abstract(node):
            case Uniform(value) if bool(value) == truth:
                return self._relying_on(node, Structure())
            case Triangle(past, future) if bool(past) == truth != bool(future):
                return self._relying_on(node, Structure(ahead=0))
        if self._is_along(node, -1):
            source = keys = self._looked_up(node, -1)
            while source.target is aten.to.dtype:
                source = self._looked_up(first_operand(source), -1)
            return Structure(keys=frozenset([Keys(keys, truth, source.op == "placeholder")]))
        found = self._stored(node, truth) if node.op == "get_attr" else self._computed(node, truth)
        return found or _unknown(node)

    def _computed(self, node: Node, truth: bool) -> Structure | None:
        kind, inputs = getattr(node.target, "overloadpacket", None), node.all_input_nodes
        are_boolean = all(info(x).dtype is torch.bool for x in inputs)
        keeps_truth = kind is aten.to and (are_boolean or info(node).dtype is torch.bool or _is_from_integers(node))
        if self._keeps_pairs(node) or keeps_truth:
            return self.where(first_operand(node), truth)
        if kind in (_ANDS if truth else _ORS) and (are_boolean or kind is aten.mul) and len(inputs) == 2:
            return self.where(inputs[0], truth) & self.where(inputs[1], truth)
        if kind in _NOTS and are_boolean:
            return self.where(inputs[0], not truth)
        if kind in (aten.eq, aten.ne) and number(argument(node, "other")) == 0:
            return self.where(first_operand(node), truth == (kind is aten.ne))
        if kind is (aten.eq if truth else aten.ne) and len(inputs) == 2:
            pairs = (inputs, inputs[::-1])
            found = (pair for pair in pairs if self._is_along(pair[0], -2) and self._is_along(pair[1], -1))
            return next((Structure(documents=(self._looked_up(q, -2), self._looked_up(k, -1))) for q, k in found), None)
        if kind in (aten.tril, aten.triu):
            x, diagonal = arguments(node)
            sign = 1 if kind is aten.tril else -1
            if truth:
                return (band := _band(sign, sign * diagonal)) and band & self.where(x, True)
            return _band(-sign, -sign * diagonal - 1) if self.where(x, True) == Structure() else None
        if kind is aten.where and len(node.args) == 3:
            condition, first, second = arguments(node)
            values = number(first), number(second)
            is_choice = None not in values and bool(values[0]) != bool(values[1])
            return self.where(condition, truth == bool(values[0])) if is_choice else None
        return self._compared(node, truth) if kind in COMPARISONS else None

    def _compared(self, node: Node, truth: bool) -> Structure | None:
        sides, positions = [*map(self._causality.value, node.args)], None
        (source, left), (other, right) = map(self._as_position, node.args)
        if source and source is other:
            sides, positions = [left, right], source
        if not (half := half_plane(node, *sides)):
            return None
        sign, bound = half
        band = _band(sign, bound) if truth else _band(-sign, -bound - 1)
        return band and replace(band, positions=positions)

    def _as_position(self, x: Any) -> tuple[Node | None, Ramp | None]:
        """For the queries' or the keys' entries in a value of the batch: that value, and how `x` would run with it."""
        if not isinstance(x, Node) or x not in self._flow.from_batch or info(x).dtype is not torch.int64:
            return None, None
        if x.target in (aten.add.Tensor, aten.sub.Tensor) and isinstance(step := x.args[1], int) and not x.kwargs:
            source, ramp = self._as_position(x.args[0])
            return source, ramp and Ramp(ramp.dim, ramp.offset + (step if x.target is aten.add.Tensor else -step))
        dim = next((dim for dim in (-1, -2) if self._is_along(x, dim)), None)
        return (self._looked_up(x, dim), Ramp(dim)) if dim else (None, None)

    def _stored(self, node: Node, truth: bool) -> Structure | None:
        tensor = self._trace.stored[str(node.target)].value
        if not self._flow.is_fixed(node) or tensor is None or tensor.is_meta or tensor.ndim < 2:
            return None
        band = _band_of(tensor.bool() == truth)
        return band and self._relying_on(node, band)

    def _added(self, node: Node) -> Structure:
        """For the mask that is added to the scores."""
        match self._abstract(node):
            case Uniform(0):
                return self._relying_on(node, Structure())
            case Triangle(0, future) if future <= HIDDEN:
                return self._relying_on(node, Structure(ahead=0, is_soft=math.isfinite(future)))
        if found := self._sum_of_terms(node):
            return found
        if self._is_moderate(node):
            return Structure(others=frozenset([node]))
        if self._is_along(node, -1):
            return Structure(keys=frozenset([Keys(node, None)]), is_soft=True, others=frozenset([node]))
        return _unknown(node)

    def _sum_of_terms(self, node: Node) -> Structure | None:
        kind = getattr(node.target, "overloadpacket", None)
        if self._keeps_pairs(node) or (kind is aten.to and _is_float(first_operand(node)) and _is_float(node)):
            return self.added(first_operand(node))
        if node.target is aten.add.Tensor and len(node.all_input_nodes) == 2 and not node.kwargs:
            return self.added(node.all_input_nodes[0]) & self.added(node.all_input_nodes[1])
        if kind is aten.mul and (value := number(argument(node, "other"))) is not None and value <= HIDDEN:
            return self._scaled_complement(node, value)
        if (filling := filling_of(node)) is None:
            return None
        kept, condition, shows, value = filling
        rest = self.added(kept) if isinstance(kept, Node) else Structure() if kept == 0 else None
        return rest and rest & self.filled(condition, shows, value)

    def _scaled_complement(self, node: Node, value: float) -> Structure | None:
        """`(1 - shown) * value`, which is more than a mask if `shown` has other numbers than 0 and 1."""
        complement = first_operand(node)
        if complement.target is not aten.rsub.Scalar or complement.args[1:] != (1, 1) or self._is_along(node, -1):
            return None
        return self.filled(first_operand(complement), True, value) & Structure(others=frozenset([node]))

    def _is_moderate(self, node: Node) -> bool:
        """Whether it is a bias that hides nothing: no number that could comes into it."""

        def may_hide(x: Node) -> bool:
            if x.op == "get_attr":
                value = self._trace.stored[str(x.target)].value
                return value is not None and not value.is_meta and _is_float(x) and bool((value <= HIDDEN).any())
            numbers = (abs(item) for item in x.args if isinstance(item, int | float))
            is_large = _is_float(x) and not is_view(x) and max(numbers, default=0) >= -HIDDEN
            return is_large or (x.op == "placeholder" and _is_float(x)) or x.target is aten.log.default

        seen, pending = {node}, [node]
        while pending:
            x = pending.pop()
            is_lookup = x.target is aten.embedding.default  # Its indices only choose among the table's values.
            fresh = [item for item in (x.all_input_nodes[:1] if is_lookup else x.all_input_nodes) if item not in seen]
            seen.update(fresh)
            pending += fresh
        return not any(map(may_hide, seen))

    def _is_along(self, node: Node, dim: int) -> bool:
        """Whether the host can compute it, and it has one entry for each place, in `dim`, and perhaps for each row."""
        sizes = [*shape(node)]
        if not self._flow.is_fixed(node) or len(sizes) < -dim or sizes.pop(dim) != self._places.length:
            return False
        return sizes[-1:] in ([], [1]) and [size for size in sizes if size != 1] in ([], [self._places.rows])

    def _looked_up(self, node: Node, dim: int) -> Node:
        """The value whose entry for each row and place `node` has, with the places in `dim`."""
        while node.target in (aten.unsqueeze.default, aten.reshape.default) and self._is_by_place(first_operand(node)):
            node = first_operand(node)
            dim = shape(node).index(self._places.length) - len(shape(node))
        if node.target is not aten.index.Tensor:
            return node
        x, indices = arguments(node)
        is_grid = shape(x) == (self._places.rows, self._places.length) and shape(node)[0] == self._places.rows
        ramps = [Ramp(-len(shape(node))), Ramp(dim)]
        return x if is_grid and [*map(self._causality.value, indices)] == ramps else node

    def _keeps_pairs(self, node: Node) -> bool:
        """Whether it is a view that leaves each entry to its row, its query and its key."""
        if node.target is aten.slice.Tensor:
            return bool(argument(node, "start") == 0 and argument(node, "step") == 1)
        if node.target not in (aten.unsqueeze.default, aten.reshape.default):
            return node.target is aten.expand.default
        before, after = shape(first_operand(node)), shape(node)
        leading = ([size for size in sizes[:-2] if size != 1] for sizes in (before, after))
        return before[-2:] == after[-2:] and not any(symbols(sizes[1:]) for sizes in leading)

    def _is_by_place(self, node: Node) -> bool:
        return [size for size in shape(node) if size != 1] == [self._places.rows, self._places.length]

    def _abstract(self, node: Node) -> Any:
        return self._causality.value(node) if self._flow.is_fixed(node) else None

    def _relying_on(self, node: Node, structure: Structure) -> Structure:
        self._trace.assumed.update(str(x.target) for x in ancestors([node]) if x.op == "get_attr")
        return structure


def filling_of(node: Node) -> tuple[Any, Node, bool, float] | None:
    """For an op that hides scores by a condition: what it keeps, the condition, for which truth, and the filler."""
    kind = getattr(node.target, "overloadpacket", None)
    if kind is aten.masked_fill:
        kept, condition, filler = arguments(node)
        options = [(kept, False, filler)]
    elif kind is aten.where and len(node.args) == 3:
        condition, first, second = arguments(node)
        options = [(first, True, second), (second, False, first)]
    else:
        return None
    for kept, shows, filler in options:
        if (value := number(filler)) is not None and value <= HIDDEN:
            return kept if number(kept) is None else number(kept), condition, shows, value
    return None


def _unknown(node: Node) -> Structure:
    return Structure(others=frozenset([node]), may_blind=True)


def _is_float(node: Node) -> bool:
    dtype = info(node).dtype
    return dtype is not None and dtype.is_floating_point


def _is_from_integers(cast: Node) -> bool:
    return _is_float(cast) and not _is_float(first_operand(cast))


def _band(sign: int, bound: Any) -> Structure | None:
    """The keys for which `sign * (key - query) <= bound`."""
    if symbols(bound) or bound < 0:
        return None
    return Structure(ahead=bound) if sign == 1 else Structure(behind=bound)


def _band_of(shown: Tensor) -> Structure | None:
    *_, queries, keys = shown.shape
    if queries != keys or queries < 2 or shown.numel() != queries * keys:
        return None
    shown = shown.reshape(queries, keys)
    ahead, behind = int(shown[0].sum()) - 1, int(shown[:, 0].sum()) - 1
    if min(ahead, behind) < 0 or not torch.equal(shown, torch.ones_like(shown).tril_(ahead).triu_(-behind)):
        return None
    return Structure(None if behind == keys - 1 else behind, None if ahead == keys - 1 else ahead)

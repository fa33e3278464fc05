"""Where the tokens lie in each value, and which ops treat each token by itself.

Such an op computes the same for a token in any company. So it can run as it is on one row that lists the tokens.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from dscc.compiler.ir.arguments import argument, first_operand, producer
from dscc.compiler.ir.dataflow import Dataflow
from dscc.compiler.ir.graph import (
    Shape,
    Size,
    Trace,
    aten,
    info,
    is_data_dependent,
    operands,
    settle,
    shape,
    symbols,
)
from dscc.compiler.ir.ops.queries import has_effect, is_random, labels, mixed_dims
from dscc.compiler.ir.ops.table import op_info
from dscc.compiler.ir.ops.unrolled import sizes_in_arguments
from dscc.passes.analysis.batch_counts import rows_of
from dscc.passes.analysis.cost import Cost
from dscc.passes.analysis.rows.facts import Axis, Op, Owned, quotient
from dscc.passes.analysis.rows.indexing import TAKE_COUNTS
from dscc.passes.analysis.rows.rules import followed
from dscc.passes.analysis.tokens.functions import treats_tokens_alone


@dataclass(frozen=True)
class Grid:
    """A value with a dim for the rows, one for the places of a row, or both. Its other dims are fixed."""

    rows: int | None
    places: int | None

    @property
    def is_full(self) -> bool:
        return self.rows is not None and self.places is not None

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(dim for dim in (self.rows, self.places) if dim is not None)


Form = Grid | Owned
"""An `Owned` value has all tokens in one dim, where a router may sort or select them. Each counts as a row there."""


class Places:
    """The sizes that count a micro-batch's tokens."""

    def __init__(self, rows: sympy.Expr, length: sympy.Expr, batch_rows: sympy.Symbol) -> None:
        self.rows, self.length, self.count = rows, length, settle(rows * length)
        self.batch_rows, self.per_row = batch_rows, rows / batch_rows
        """How many rows the model makes of each of the batch's, as of a pair's two answers."""
        self.in_order = Axis(None, self.count)
        """That of a dim which has the tokens row by row."""
        self.grid = cache(self._grid)
        self._symbols = symbols([rows, length])

    def form_by_shape(self, node: Node) -> Form | None:
        """Any tensor of such a shape has a part for each token, however it was made."""
        sizes = tuple(shape(node))
        if grid := self.grid(sizes):
            return grid
        dim = flat_dim(sizes)
        is_multiple = dim is not None and isinstance(quotient(sizes[dim], self.count), int)
        return Owned(dim, self.in_order) if dim is not None and is_multiple else None

    def is_plain(self, form: Form | None) -> bool:
        """Whether each token's part lies where its place says, so that it can be moved to a list and back."""
        if isinstance(form, Owned):
            return form.axis == self.in_order and form.pointer is None
        return form is not None

    def on_list(self, size: Size, tokens: sympy.Symbol) -> Size | None:
        """What a size becomes on a list of `tokens`. None if it means nothing there."""
        if self._symbols.isdisjoint(symbols(size)):
            return size if all(map(is_data_dependent, symbols(size))) else None
        if size in (self.rows, self.length):
            return 1 if size == self.rows else tokens
        factor = quotient(size, self.count)
        return factor * tokens if isinstance(factor, int) else None

    def _grid(self, sizes: Shape) -> Grid | None:
        free = [size for size in sizes if not isinstance(size, int)]
        if not free or len(set(free)) < len(free) or not set(free) <= {self.rows, self.length}:
            return None
        rows, places = (sizes.index(size) if size in free else None for size in (self.rows, self.length))
        return Grid(rows, places)


def flat_dim(sizes: Shape) -> int | None:
    """The one dim that is not fixed."""
    free = [dim for dim, size in enumerate(sizes) if not isinstance(size, int)]
    return free[0] if len(free) == 1 else None


def places_of(trace: Trace, flow: Dataflow) -> Places | None:
    """The two free sizes along which most of the weights' FLOPs are spent. One is a multiple of the batch's rows."""
    rows, cost, flops = rows_of(trace), Cost(trace), Counter[tuple[Size, Size]]()
    if not isinstance(rows, sympy.Symbol):
        return None
    for node in trace.graph.nodes:
        if op_info(node).flops and not op_info(node).convolution and any(map(flow.is_weight, node.all_input_nodes)):
            free = [size for size in shape(node.all_input_nodes[0]) if not isinstance(size, int)]
            for first, second in (free, free[::-1]) if len(free) == 2 else ():
                are_apart = symbols([first, second]) <= trace.hints.keys() and symbols(first).isdisjoint(
                    symbols(second)
                )
                if are_apart and quotient(first, rows):
                    flops[first, second] += cost.flops(node)
    return next((Places(*sizes, rows) for sizes, _ in flops.most_common(1)), None)


class Forms:
    """The token-wise ops of a graph, each with the form of its result."""

    def __init__(self, trace: Trace, flow: Dataflow, places: Places, *, may_skip: bool = False) -> None:
        """`may_skip` takes a write that the model leaves out for want of tokens as any other. It needs all places."""
        self._flow, self.places, self._may_skip = flow, places, may_skip
        self._forms: dict[Node, Form] = {}
        self.counts = _counts(trace)
        """What says how many tokens each expert gets. It goes wherever those tokens go."""
        for node in trace.graph.nodes:
            if node.op == "call_function" and symbols(shape(node)) and (form := self._derived(node)):
                self._forms[node] = form

    def is_token_wise(self, node: Node) -> bool:
        if info(node).dtype is None:
            return bool(node.users) and all(producer(user) is node and user in self._forms for user in node.users)
        return node in self._forms

    def of(self, node: Node) -> Form | None:
        return self._forms.get(node) or self.places.form_by_shape(node)

    def has_every_token(self, node: Node) -> bool:
        form = self.of(node)
        return isinstance(form, Owned) or (form is not None and form.is_full)

    def can_move(self, node: Node) -> bool:
        return node not in self.counts and self.places.is_plain(self.of(node))

    def leading_dims(self, node: Node) -> int:
        """How many dims count its tokens, if those are its first and have the tokens row by row. Else 0."""
        places, sizes = self.places, shape(node)
        count = 1 if sizes[:1] == (places.count,) else 2 if sizes[:2] == (places.rows, places.length) else 0
        return count if self.can_move(node) else 0

    def unflattened(self, node: Node) -> Node:
        """The grid that `node` only reshapes, if it does; else itself."""
        is_reshape = node.target is aten.reshape.default and node in self._forms
        return first_operand(node) if is_reshape and isinstance(self.of(first_operand(node)), Grid) else node

    def _derived(self, node: Node) -> Form | None:
        op = producer(node)
        record = op_info(op)
        is_noise = is_random(op) and op not in self._flow.from_weights  # It is drawn once, for all of its users.
        counts_tokens = op.target is aten.embedding.default and argument(op, "scale_grad_by_freq")
        if record.attention or has_effect(op) or is_noise or counts_tokens:
            return None
        forms = {x: self.of(x) for x in op.all_input_nodes if symbols(shape(x))}
        if (info(op).skippable and not self._may_skip) or None in forms.values():
            return None
        if record.opaque and not labels(op):
            return self._of_function(node, forms)
        if op.target is aten.reshape.default and (form := self._reshaped(op)):
            return form
        if grid := self.places.grid(tuple(shape(node))):
            keeps_all = all(self._keeps(op, x, form, grid) for x, form in forms.items())
            return grid if keeps_all and not sizes_in_arguments(op) else None
        return self._flat(op, node, forms)

    def _of_function(self, node: Node, operands: Iterable[Node]) -> Form | None:
        leading = {x: self.leading_dims(x) for x in (node, *operands)}
        return self.of(node) if all(leading.values()) and treats_tokens_alone(node, leading) else None

    def _keeps(self, op: Node, x: Node, form: Form | None, result: Grid) -> bool:
        """Whether each token of the result reads only its own part of `x`."""
        if not isinstance(form, Grid) or op.target is aten.reshape.default:
            return False
        record = op_info(op)
        if form.places is None and result.places is not None:
            is_broadcast = record.pointwise or op.target is aten.expand.default
            return is_broadcast and result.places >= len(shape(op)) - len(shape(x))
        if record.token_wise and record.token_wise(op):
            return True
        mixed = mixed_dims(op, x)
        return mixed is not None and set(form.dims).isdisjoint(mixed)

    def _reshaped(self, node: Node) -> Form | None:
        """Between two grids, or between one and its tokens in a single dim."""
        x = first_operand(node)
        before, after = self.of(x), self.places.form_by_shape(node)
        if isinstance(before, Owned) and before.axis is None:
            before = self.places.form_by_shape(x)
        is_flat = isinstance(before, Owned) and isinstance(after, Owned)
        if before is None or after is None or is_flat or not self.places.is_plain(before):
            return None
        return after if self._starts(x, before) == self._starts(node, after) else None

    def _starts(self, node: Node, form: Form) -> tuple[Size | None, ...]:
        """The product of the dims before the rows, and of those before the places."""
        if isinstance(form, Owned):
            before = math.prod(shape(node)[: form.dim])
            return before, settle(before * self.places.rows)
        dims = form.rows, form.places
        return tuple(None if dim is None else settle(math.prod(shape(node)[:dim])) for dim in dims)

    def _flat(self, op: Node, node: Node, forms: dict[Node, Form | None]) -> Owned | None:
        owned = {x: form for x, form in forms.items() if isinstance(form, Owned)}
        dim, sizes = flat_dim(shape(node)), list[sympy.Expr]()
        map_aggregate(
            (shape(node), op.args, op.kwargs), lambda x: sizes.append(x) if isinstance(x, sympy.Expr) else None
        )
        if dim is None or len(owned) < len(forms) or not all(map(self._counts_tokens, sizes)):
            return None
        is_selection = is_data_dependent(shape(node)[dim]) and not any(shape(node)[dim] in shape(x) for x in owned)
        masks = (x for x in op.all_input_nodes if info(x).dtype is torch.bool)
        if is_selection and any(map(self._flow.is_fixed, masks)):  # No router: a loss that picks its places.
            return None
        fact = followed(Op(op, node, dim, owned, self.places.in_order))
        if not isinstance(fact, Owned):
            return None
        # An order that follows from the batch alone is computed on rows, and so are the counts that go with it.
        is_reordered = fact.axis is not None and fact.axis.items is not None
        return None if is_reordered and not self._flow.is_activation(node) else fact

    def _counts_tokens(self, size: sympy.Expr) -> bool:
        is_part = size in (self.places.rows, self.places.length)
        return not is_part and self.places.on_list(size, self.places.rows) is not None


def _counts(trace: Trace) -> set[Node]:
    found, takers = set[Node](), [node for node in trace.graph.nodes if node.target in TAKE_COUNTS]
    pending = [operands(node)[-1] for node in takers]
    while pending:
        node = pending.pop()
        if node not in found and node.op == "call_function" and not symbols(shape(node)):
            found.add(node)
            pending += node.all_input_nodes
    for node in sorted(found, reverse=True):
        if not all(user in found or user.target in TAKE_COUNTS for user in node.users):
            found.remove(node)
    return found

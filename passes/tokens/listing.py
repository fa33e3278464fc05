"""Moves ops from a micro-batch's rows to one of its lists of tokens.

They stay the same ops. Their values have one row, as long as the list, and are converted where they meet others.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import sympy
from torch.fx import Node
from torch.fx.node import map_aggregate

from dscc.compiler.ir.dataflow import Dataflow
from dscc.compiler.ir.graph import (
    LABELLED,
    TOKENS,
    Ambient,
    Shape,
    Target,
    annotate,
    aten,
    common_scope,
    info,
    insert,
    operands,
    rebuild,
    set_operands,
    shape,
    symbols,
)
from dscc.passes.analysis.rows.facts import Owned, quotient
from dscc.passes.analysis.tokens.forms import Forms, Grid
from dscc.runtime.ops.tokens.moves import to_labelled, to_rows, to_tokens

_MADE_ANEW = (aten.full.default, aten.expand.default, aten.reshape.default)
"""Running one of these on the list is cheaper than picking from its result."""


class Listing:
    def __init__(self, forms: Forms, flow: Dataflow, *, labelled: bool) -> None:
        self._forms, self._places, self._flow = forms, forms.places, flow
        self._size, self._options = (LABELLED, {"labelled": True}) if labelled else (TOKENS, {})
        self._resized = cache(self._on_list)
        self._made: dict[tuple[Node, int | None], Node] = {}
        self._inserted: list[Node] = []
        self.gathered: list[Node] = []
        """The values on rows that the ops read."""

    def move(self, nodes: Sequence[Node], losses: Sequence[Node] = ()) -> None:
        """The results of `losses` are left to the caller."""
        inside = {*nodes, *losses}
        leaving = {node: sorted(user for user in node.users if user not in inside) for node in nodes}
        layouts = {node: (self._forms.of(node), shape(node)) for node in nodes if leaving[node]}
        for node in sorted(inside):  # An operand is converted once, ahead of its first user.
            set_operands(node, [x if x in inside else self._listed(x, node) for x in operands(node)])
        for node in (*nodes, *losses):
            self._resize(node)
        self._place_conversions()
        for node, (form, sizes) in layouts.items():
            assert form is not None
            self._hand_over(node, form, sizes, leaving[node])

    def in_rows(self, x: Node, form: Grid | Owned, sizes: Shape, users: Sequence[Node]) -> Node:
        """`x`, which is on the list, with the `sizes` that it had. It is made for `users`."""
        place: dict[str, Any] = {"like": x, "scope": common_scope(users), "label": info(x).label}
        if isinstance(form, Grid):
            return insert(users[0], to_rows, x, Ambient.LIVE, form.dims, kwargs=self._options, shape=sizes, **place)
        grid = self._unflattened(sizes, form.dim)
        x = insert(users[0], aten.reshape.default, x, [*map(self._resized, grid)], shape=self._sizes(grid), **place)
        x = self.in_rows(x, Grid(form.dim, form.dim + 1), grid, users)
        return insert(users[0], aten.reshape.default, x, list(sizes), shape=sizes, **place)

    def _hand_over(self, node: Node, form: Grid | Owned, sizes: Shape, users: list[Node]) -> None:
        for user in (user for user in users if user.target is to_tokens):
            assert isinstance(form, Grid)
            rebuild(user, to_labelled, node, Ambient.LIVE, form.places)
        if others := [user for user in users if user.target is not to_labelled]:
            value = self.in_rows(node, form, sizes, others)
            op: Any = node.target
            if op is aten.contiguous.default:  # Its users rely on its strides.
                value = insert(others[0], op, value, like=value, scope=info(value).scope)
            for user in others:
                user.replace_input_with(node, value)

    def _listed(self, x: Node, user: Node) -> Node:
        """An operand that is on rows, on the list."""
        if not symbols(shape(x)):
            return x
        form, broadcast = self._forms.of(x), None
        if isinstance(form, Grid) and form.places is None:  # It is the same for all places of a row.
            result = self._places.grid(tuple(shape(user)))
            assert result is not None and result.places is not None
            broadcast = result.places - len(shape(user)) + len(shape(x))
        if (x, broadcast) not in self._made:
            self._made[x, broadcast] = self._converted(x, user, broadcast)
        return self._made[x, broadcast]

    def _converted(self, x: Node, user: Node, broadcast: int | None) -> Node:
        form = self._forms.of(x)
        is_anew = broadcast is None and self._is_made_anew(x)
        if not is_anew:
            self.gathered.append(x)
        if is_anew:
            copy = self._insert(user, x.target, *x.args, like=x, kwargs=x.kwargs)  # type: ignore[arg-type]
            set_operands(copy, [self._listed(operand, copy) for operand in operands(x)])
            return self._resize(copy)
        if isinstance(form, Owned):
            sizes = self._unflattened(shape(x), form.dim)
            grid = self._insert(user, aten.reshape.default, x, list(sizes), like=x, shape=sizes)
            listed = self._gathered(grid, user, (form.dim, form.dim + 1))
            return self._resize(self._insert(user, aten.reshape.default, listed, list(shape(x)), like=x))
        assert form is not None
        return self._gathered(x, user, (form.rows, form.places if broadcast is None else broadcast))

    def _is_made_anew(self, x: Node) -> bool:
        if not self._forms.is_token_wise(x):
            return False
        if self._flow.is_activation(x):
            return self._forms.unflattened(x) is not x
        return x.target in _MADE_ANEW or not self._forms.can_move(x)

    def _gathered(self, x: Node, user: Node, dims: tuple[int | None, int | None]) -> Node:
        sizes = [*self._sizes(shape(x))]
        assert dims[1] is not None
        sizes[dims[1]] = self._size
        changes: dict[str, Any] = {"like": x, "shape": tuple(sizes), "label": info(x).label}
        return self._insert(user, to_tokens, x, Ambient.LIVE, dims, kwargs=self._options, **changes)

    def _insert(self, user: Node, target: Target, *args: Any, **changes: Any) -> Node:
        self._inserted.append(insert(user, target, *args, **changes))
        return self._inserted[-1]

    def _place_conversions(self) -> None:
        """What several modules read is made in the call that they share."""
        for node in sorted(self._inserted, reverse=True):
            annotate(node, scope=common_scope(node.users))

    def _unflattened(self, sizes: Shape, dim: int) -> Shape:
        each = quotient(sizes[dim], self._places.count)
        return (*sizes[:dim], self._places.rows, self._places.length, *([] if each == 1 else [each]), *sizes[dim + 1 :])

    def _resize(self, node: Node) -> Node:
        if symbols((node.args, node.kwargs)):
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), self._resized_argument)
        return annotate(node, shape=self._sizes(shape(node)))

    def _resized_argument(self, item: Any) -> Any:
        return self._resized(item) if isinstance(item, sympy.Expr) else item

    def _sizes(self, sizes: Shape) -> Shape:
        return tuple(map(self._resized, sizes))

    def _on_list(self, size: Any) -> Any:
        resized = self._places.on_list(size, self._size)
        assert resized is not None, f"{size} means nothing on a list of tokens"
        return resized

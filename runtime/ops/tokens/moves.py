"""Moves values between a micro-batch's rows and its lists of tokens.

A value on a list keeps its dims: that of the rows has size 1, and that of the places counts the list's entries.
"""

import torch
from torch import Tensor

from dscc.runtime.ops.tokens.live import LiveTokens, TokenList


def to_tokens(x: Tensor, live: LiveTokens, dims: tuple[int | None, int] = (0, 1), *, labelled: bool = False) -> Tensor:
    """`x` at the live places, or at the `labelled` ones. `dims` are those of its rows, if any, and its places."""
    listed, (row_dim, place_dim) = live.scored if labelled else live.distinct, dims
    length = listed.entries.size(1)
    if row_dim is None:
        return x.index_select(place_dim, listed.places % length)
    grid = x.movedim((row_dim, place_dim), (0, 1))
    places = grid.expand(-1, length, *grid.shape[2:]).flatten(0, 1)
    tokens = places if _changes_nothing(listed) else places.index_select(0, listed.places)
    return tokens.unsqueeze(0).movedim((0, 1), (row_dim, place_dim))


def to_rows(x: Tensor, live: LiveTokens, dims: tuple[int, int] = (0, 1), *, labelled: bool = False) -> Tensor:
    """The reverse of `to_tokens`. A place that is not on the list gets the value of some that is."""
    listed = live.scored if labelled else live.distinct
    tokens = x.movedim(dims, (0, 1)).squeeze(0)
    places = tokens if _changes_nothing(listed) else tokens.index_select(0, listed.entries.flatten())
    return torch.unflatten(places, 0, listed.entries.shape).movedim((0, 1), dims)


def to_labelled(x: Tensor, live: LiveTokens, dim: int = 1) -> Tensor:
    """A value on the list of live tokens, at the labelled places."""
    return x if live.labelled_entries is None else x.index_select(dim, live.labelled_entries)


def _changes_nothing(listed: TokenList) -> bool:
    """`torch.compile` would compile once for each answer."""
    return not torch.compiler.is_compiling() and listed.is_complete

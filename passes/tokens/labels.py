"""Runs the loss, the head and all that follows the last mixer on the labelled places alone."""

from typing import Any

import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument
from dscc.compiler.ir.dataflow import remove_dead
from dscc.compiler.ir.graph import Shape, Trace, aten, info, insert, shape
from dscc.passes.analysis.tokens.liveness import Level
from dscc.passes.tokens.listing import Listing
from dscc.passes.tokens.lists import Lists
from dscc.runtime.spec.tuning import Rewrite


def skip_unlabelled(trace: Trace, lists: Lists) -> None:
    found = lists.liveness
    if not found.labelled:
        if found.obstacle:
            trace.obstacles[Rewrite.LABELS] = str(found.obstacle)
        return
    lists.use(trace)
    listing = Listing(found.forms, found.flow, labelled=True)
    per_token = {loss: (argument(loss, "target"), shape(loss)) for loss in found.losses if shape(loss)}
    listing.move([node for node, level in found.levels.items() if level is Level.LABELLED], found.losses)
    for loss, (target, sizes) in per_token.items():
        _return_to_rows(lists, listing, loss, target, sizes)
    remove_dead(trace.graph)


def _return_to_rows(lists: Lists, listing: Listing, loss: Node, target: Node, sizes: Shape) -> None:
    """A place without a label has a loss of zero."""
    users, form = sorted(loss.users), lists.liveness.forms.of(target)
    assert form is not None
    spread = listing.in_rows(loss, form, sizes, users)
    place: dict[str, Any] = {"like": spread, "scope": info(spread).scope}
    unlabelled = insert(users[0], aten.eq.Scalar, target, argument(loss, "ignore_index"), dtype=torch.bool, **place)
    result = insert(users[0], aten.masked_fill.Scalar, spread, unlabelled, 0, **place)
    for user in users:
        user.replace_input_with(loss, result)

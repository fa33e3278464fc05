"""Moves a region's edges outwards, to where several of its collectives become one.

A side path beside a projection, such as a low-rank adapter, would otherwise add an entry or an exit of its own.
"""

from collections.abc import Collection

from torch.fx import Node

from dscc.compiler.ir.arguments import argument, first_operand
from dscc.compiler.ir.graph import aten, info
from dscc.compiler.ir.ops.queries import is_pointwise, projection
from dscc.passes.sharding.needs import varying_dims
from dscc.passes.sharding.regions import Model, Region
from dscc.passes.sharding.rules import replicated

_ADDITIONS = (aten.add.Tensor, aten.sub.Tensor)


def entries(model: Model, region: Region) -> list[Node]:
    """The replicated activations that the region reads, and whose gradients it must sum."""
    ops = region.ops
    read = (x for node in ops for x in node.all_input_nodes if x not in region.inner and x not in region.terms)
    return [x for x in dict.fromkeys(read) if x in model.flow.from_batch and not model.flow.is_fixed(x)]


def share_entries(model: Model, region: Region) -> None:
    """Take in the cheap ops that lead from one entry to another. Every rank runs them alike, as it would outside."""
    found, pending = dict[Node, Node](), entries(model, region)
    starts = set(pending)
    while pending:
        node = pending.pop()
        sources = [x for x in node.all_input_nodes if model.flow.is_activation(x)]
        inside = all(user in region.inner or user in found for user in node.users)
        if node not in found and node not in region.exits and inside and len(sources) == 1 and _is_cheap(model, node):
            found[node] = sources[0]
            pending += sources
    for node in sorted(found):
        if found[node] in starts:
            starts.add(node)
            region.inner[node] = replicated(node)


def _is_cheap(model: Model, node: Node) -> bool:
    is_factor = model.is_factor(node) and node not in model.named
    return (is_pointwise(node) or node.target is aten.reshape.default or is_factor) and model.can_be_local(node)


def merge_exits(model: Model, region: Region) -> None:
    """Where the results of several exits are added up, the ranks add up their own terms and sum them once."""
    sums = {node for node, local in region.exits.items() if projection(node) and not varying_dims(local.gives)}
    if len(sums) < 2:
        return
    behind = _linear_in(model, region, sums)
    for end in sorted(behind, key=lambda node: (-len(behind[node] & sums), node)):
        terms = behind[end]
        closed = all(user is end or user in terms for term in terms for user in term.users)
        if len(terms & sums) > 1 and closed and terms.isdisjoint(region.terms):
            if len(end.users) == 1 and _narrows(cast := next(iter(end.users))) and cast in behind:
                end, terms = cast, behind[cast]
            region.terms |= {term: region.exits.pop(term, replicated(term)) for term in sorted(terms)}
            region.exits[end] = replicated(end)


def _linear_in(model: Model, region: Region, sums: set[Node]) -> dict[Node, set[Node]]:
    """The ops that could run on the terms of `sums`, each with the sums and the other such ops that it reads."""
    behind = {node: set[Node]() for node in sums}
    pending = {user for node in sums for user in node.users}
    while pending:
        pending.remove(node := min(pending))
        free = node not in region.inner and node not in region.exits and node not in model.named
        if free and _is_affine(model, node, behind) and model.can_be_local(node):
            behind[node] = {earlier for x in node.all_input_nodes if x in behind for earlier in (x, *behind[x])}
            pending.update(node.users)
    return behind


def _is_affine(model: Model, node: Node, terms: Collection[Node]) -> bool:
    """In its operands among `terms`. No other may be an activation, whose gradient would take a large sum."""
    dtype = info(node).dtype
    if any(x not in terms and x in model.flow.from_batch for x in node.all_input_nodes):
        return False
    if dtype is None or not dtype.is_floating_point:
        return False
    are_terms = [isinstance(x, Node) and x in terms for x in node.args]
    if node.target in _ADDITIONS:
        return all(isinstance(x, Node) and info(x).dtype is not None for x in node.args)
    if node.target is aten.mul.Tensor:
        return sum(are_terms) == 1
    if node.target is aten.div.Tensor:
        return are_terms == [True, False]
    return node.target in (aten.neg.default, aten.to.dtype) or model.first_factor(node) is not None


def _narrows(node: Node) -> bool:
    if node.target is not aten.to.dtype:
        return False
    before, after = info(first_operand(node)).dtype, info(node).dtype
    return before is not None and after is not None and after.itemsize < before.itemsize


def addends(node: Node, terms: Collection[Node]) -> list[str]:
    """The parameters through which `node` adds a replicated value to a term."""
    if node.target in _ADDITIONS and any(x in terms for x in node.all_input_nodes):
        return [name for name in ("self", "other") if argument(node, name) not in terms]
    found = projection(node) if node in terms else None
    return ["bias"] if found and found.bias else []

"""Whether a place sees a later one, found by running the graph on made-up weights and changing the end of a row."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from dscc.compiler.deferred.skeleton import seeded
from dscc.compiler.ir.dataflow import ancestors
from dscc.compiler.ir.graph import Trace, aten
from dscc.compiler.ir.ops.queries import is_opaque
from dscc.passes.analysis.places.sample import Sample, Unknown, made_up_tensor
from dscc.passes.analysis.places.sealed import call_sealed
from dscc.runtime.spec.manifest.token_format import TokenFormat

_ROUNDING = 1e-5
"""As a part of the largest value. A token's sums may run in another order when others are routed differently."""


def sees_later_places(
    format: TokenFormat, model: nn.Module, trace: Trace, batch: Mapping[str, Tensor], places: Mapping[Node, Tensor]
) -> bool:
    """`places` has the grid of each value that is asked about."""
    ids = batch[format.ids]
    length = ids.size(1)
    if length < 2:
        raise Unknown
    before = _run(model, trace, batch, places)
    for kept in {1, length // 2, length - 1}:
        other = ids.clone()
        other[-1, kept:] = (ids[-1, kept:] + 1) % format.vocab
        after = _run(model, trace, {**batch, format.ids: other}, places)
        for node, grid in places.items():
            old, new = before[node], after[node]
            if old.shape != new.shape:
                raise Unknown
            largest = float(old.nan_to_num(0, 0, 0).abs().max())
            same = torch.isclose(old, new, rtol=0, atol=_ROUNDING * largest)
            if (~same & (grid > 0) & (grid <= kept)).any():
                return True
    return False


def _run(model: nn.Module, trace: Trace, batch: Mapping[str, Tensor], wanted: Collection[Node]) -> dict[Node, Any]:
    """The values of `wanted`. Each other value is dropped after its last use."""
    sample, needed, values = Sample(trace, batch), ancestors(wanted), dict[Node, Any]()
    nodes = [node for node in trace.graph.nodes if node in needed]
    last_user = {x: node for node in nodes for x in node.all_input_nodes}
    with seeded(0), torch.no_grad():
        for seed, node in enumerate(nodes):
            torch.default_generator.manual_seed(seed)  # What an op draws does not depend on how much others drew.
            try:
                values[node] = _value(model, trace, sample, node, values)
            except Exception as error:  # The user's own code, which may need a GPU or a process group.
                raise Unknown from error
            sample.note_sizes(node, values[node])
            for x in node.all_input_nodes:
                if last_user[x] is node and x not in wanted:
                    del values[x]
    return values


def _value(model: nn.Module, trace: Trace, sample: Sample, node: Node, values: Mapping[Node, Any]) -> Any:
    if node.op == "placeholder":
        return sample.value(node)
    if node.op == "get_attr":
        return made_up_tensor(trace.stored[str(node.target)])
    args, kwargs = sample.arguments(node, values.__getitem__)
    if is_opaque(node):
        return call_sealed(model, node, args)
    op: Any = node.target
    return args[0] if op is aten.dropout.default else op(*args, **kwargs)

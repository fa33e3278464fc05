"""Says why the tensor-parallel ranks each hold all of a parameter, and where they each compute all heads."""

from collections.abc import Collection

from torch.fx import Node

from dscc.compiler.ir.graph import Trace, aten, info, shape
from dscc.compiler.ir.ops.queries import is_opaque, projection
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.analysis.attention_trial import OnAllHeads
from dscc.passes.sharding.derive import weight_names, weight_of
from dscc.passes.sharding.needs import varying_dims
from dscc.passes.sharding.regions import Region


def note_replicated_attention(trace: Trace, region: Region) -> None:
    for node in filter(_is_attention, trace.graph.nodes):
        if node not in region.inner or not varying_dims(region.inner[node].gives):
            where = f" at {info(node).line}" if info(node).line else ""
            trace.note(f"the attention{where} is replicated: every tensor-parallel rank computes all of its heads")


def _is_attention(node: Node) -> bool:
    """A kernel, or a matmul of two activations that gives the scores of a softmax."""
    if op_info(node).attention:
        return not isinstance(node.kwargs.get("kernel"), OnAllHeads)  # That has a note with its reason.
    if node.target is not aten.matmul.default or projection(node):
        return False
    seen, pending = set[Node](), list(node.users)
    while pending:
        user = pending.pop()
        if getattr(user.target, "overloadpacket", None) is aten.softmax:
            return True
        if user not in seen and user.target is not aten.matmul.default and not projection(user):
            seen.add(user)
            pending += user.users
    return False


def why_replicated(trace: Trace, split: Collection[str], ranks: int, *, derive: bool) -> dict[str, str]:
    """The reason for each parameter that is not `split`. `trace` is the graph before sharding."""
    matrices = {name: node for node in trace.graph.nodes for name in weight_names(node)}
    nodes = {str(node.target): node for node in trace.graph.find_nodes(op="get_attr")}

    def reason(name: str) -> str:
        if name not in nodes:
            return "the loss does not depend on it"
        users = list(nodes[name].users)
        if any(map(is_opaque, users)):
            return "its module runs the model's own code"
        if name in matrices:
            return _of_matrix(matrices[name], ranks) if derive else "the schedule does not name it"
        if biased := next((user for user in users if projection(user)), None):
            is_split = any(weight in split for weight in weight_names(biased))
            return "it is added once, after the ranks' terms are summed" if is_split else "its layer is replicated"
        line = info(users[0]).line
        return f"each rank needs all of it at {line}" if line else "each rank needs it all"

    return {name: reason(name) for name, stored in trace.stored.items() if stored.parameter and name not in split}


def _of_matrix(user: Node, ranks: int) -> str:
    weight = weight_of(user)
    if weight is not None and shape(weight)[0] < ranks:
        return f"it has {shape(weight)[0]} rows for {ranks} ranks"
    if user.target is aten.embedding.default:
        return "of the tables, only the vocabulary's is split"
    if any(x.target is aten.linear.default for x in (*user.users, *user.all_input_nodes[:1])):
        return "it is one of two factors of a matrix, and the dim between them is not worth a collective"
    return "splitting it would take a collective of its own, which it is too small for"

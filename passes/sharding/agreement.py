"""Has the tensor-parallel ranks make each decision once, such as which experts a token goes to.

Each rank computes the replicated values for itself, and a GPU's kernels may round them differently. That is harmless
until an op jumps at some value, as a top-k does at a tie: the ranks would then add up shards of different experts.
"""

import operator

from torch.fx import Node

from dscc.compiler.ir.graph import Ambient, Trace, info, insert, is_data_dependent, shape, symbols, wrap
from dscc.compiler.ir.ops.queries import collective, is_opaque
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.sharding.needs import varying_dims
from dscc.runtime.ops.logits import reduce_logits
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.rank.block import Block


def agree_on_decisions(trace: Trace) -> None:
    rounded = set[Node]()
    """The floats that are computed from parameters, with no decision between."""
    for node in list(trace.graph.nodes):
        inputs = [x for x in node.all_input_nodes if x in rounded]
        is_parameter = node.op == "get_attr" and trace.stored[str(node.target)].parameter
        if (inputs or is_parameter) and not _is_discrete(node):
            rounded.add(node)
        if any(x.op != "get_attr" for x in inputs) and _decides(node) and not varying_dims(info(node).held or ()):
            _agree(node, inputs)


def _is_discrete(node: Node) -> bool:
    dtype = info(node).dtype
    if dtype is None:
        return False
    is_stepwise = op_info(node).stepwise or node.kwargs.get("rounding_mode")
    return bool(is_stepwise) or not (dtype.is_floating_point or dtype.is_complex)


def _decides(node: Node) -> bool:
    # An opaque module agrees on all of its results as it returns them.
    if node.target in (operator.getitem, Block.call_original) or op_info(node).ignores_rounding:
        return False
    is_joint = node.target is reduce_logits and collective(node)  # All ranks decide from the numbers that they shared.
    return not is_joint and any(map(_is_discrete, _results(node)))


def _results(node: Node) -> list[Node]:
    return [node] if info(node).dtype else [user for user in node.users if user.target is operator.getitem]


def _agree(node: Node, inputs: list[Node]) -> None:
    """A lone result is shared. Where several must fit each other, or their size is the decision, the inputs are."""
    new_sizes = symbols([*map(shape, _results(node))]) - symbols([*map(shape, inputs)])
    on_inputs = info(node).dtype is None or any(map(is_data_dependent, new_sizes))
    if on_inputs:
        for x in inputs:
            node.replace_input_with(x, insert(node, TensorGroup.agree, Ambient.GROUP, x, like=x))
    if is_opaque(node) or not on_inputs:  # Its own code may round anew.
        for result in _results(node):
            wrap(result, TensorGroup.agree, Ambient.GROUP, result)

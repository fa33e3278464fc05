"""An opaque module, which runs its own code, is called once for each micro-batch, which its state may count."""

from torch import nn

from dscc.compiler.ir.graph import Trace, info
from dscc.passes.analysis.own_code_trial import remembers
from dscc.runtime.rank.block import Block


def note_own_state(trace: Trace, model: nn.Module) -> None:
    for node in trace.graph.find_nodes(op="call_function", target=Block.call_original):
        if not trace.mixing and remembers(trace, model, node):
            trace.pool(f"{info(node).path} keeps state that its next call reads", by_router=False)

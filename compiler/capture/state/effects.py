"""What a run of the model does beside computing its result: to its buffers, and to the generators that all share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.fx import Graph, Node

from dscc.compiler.capture.recording.generators import refusing_python_draws, require_unseeded, with_unused_seed
from dscc.compiler.capture.recording.recorder import Recorder
from dscc.compiler.capture.state.snapshot import Snapshot
from dscc.compiler.capture.tensors.aliasing import update_buffer
from dscc.compiler.capture.tensors.references import References
from dscc.compiler.ir.arguments import first_operand
from dscc.compiler.ir.graph import aten, insert, shape
from dscc.compiler.ir.ops.queries import is_random


def run_watched(recorder: Recorder, references: References, state: Snapshot, run: Callable[[], Tensor]) -> Node:
    """The node of what `run` returns. A buffer that it has replaced is updated in the graph, and put back."""
    with refusing_python_draws(references):
        result = recorder.node(run())
    _update_replaced_buffers(recorder, state)
    return result


@contextmanager
def refusing_seeds(recorder: Recorder) -> Iterator[None]:
    """Refuses a model that draws random numbers and leaves torch's generator seeded."""
    with with_unused_seed():
        yield
        if any(map(is_random, recorder.graph.nodes)):
            require_unseeded(recorder.cited_line)


def read_before_writing(graph: Graph) -> None:
    """Ops read a copy of each buffer that is updated, so that the update spares what they saved for backward."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    for buffer in dict.fromkeys(map(first_operand, writes)):
        if readers := [user for user in buffer.users if user.target is not aten.copy_.default]:
            copy = insert(min(buffer.users), aten.clone.default, buffer, like=buffer)
            for reader in readers:
                reader.replace_input_with(buffer, copy)


def _update_replaced_buffers(recorder: Recorder, state: Snapshot) -> None:
    """`self.mean = 0.9 * self.mean + ...` is an update of that buffer."""
    for change in list(state.changes()):
        old, new = change.old, change.new
        if change.holder is None or not (isinstance(old, Tensor) and isinstance(new, Tensor)):
            continue
        cell, site = recorder.state_cell(old), recorder.site(new)
        if cell and cell.first.users and site.shape == shape(cell.first):
            update_buffer(site, cell.first, recorder.node(new))
            change.holder[change.key] = old

"""What a run of the model does beside computing its result: to its buffers, and to the generators that all share."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node

from dscc.compiler.capture.recording.guards import UNUSED_SEED, require_unseeded
from dscc.compiler.capture.recording.recorder import Recorder
from dscc.compiler.capture.state.snapshot import Snapshot
from dscc.compiler.capture.tensors.aliasing import Untraceable, update_buffer
from dscc.compiler.ir.graph import aten, insert, shape
from dscc.compiler.ir.ops.queries import is_random


def run_watched(recorder: Recorder, state: Snapshot, run: Callable[[], Tensor]) -> Node:
    """The node of what `run` returns. A buffer that it has replaced is updated in the graph, and put back."""
    rng_state = _python_rng_state()
    result = recorder.node(run())
    if _python_rng_state() != rng_state:
        raise Untraceable("forward draws from Python's or NumPy's random numbers instead of torch's", "draw from torch")
    _update_replaced_buffers(recorder, state)
    return result


@contextmanager
def refusing_seeds(recorder: Recorder) -> Iterator[None]:
    """Fake tensors draw nothing, so torch's generator moves only if the model sets it. A graph would lose that."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(UNUSED_SEED)
        yield
        if any(map(is_random, recorder.graph.nodes)):
            require_unseeded(recorder.cited_line)


def read_before_writing(graph: Graph) -> None:
    """Ops read a copy of each buffer that is updated, so that the update spares what they saved for backward."""
    for buffer in {write.args[0] for write in graph.find_nodes(op="call_function", target=aten.copy_.default)}:
        assert isinstance(buffer, Node)
        if readers := [user for user in buffer.users if user.target is not aten.copy_.default]:
            copy = insert(min(buffer.users), aten.clone.default, buffer, like=buffer)
            for reader in readers:
                reader.replace_input_with(buffer, copy)


def _python_rng_state() -> tuple[Any, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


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

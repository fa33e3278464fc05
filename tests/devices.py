"""Where the ranks that a test launches run. The test's own process computes its references on the CPU."""

from contextlib import contextmanager
from functools import cache
from multiprocessing import forkserver
from unittest.mock import patch

DEVICES = ("cpu", "standin", "cuda")


@cache
def _standin_server():
    """A second fork server, because DeepSpeed picks its accelerator when it is imported."""
    from tests import cuda_standin
    from tests.harness import PRELOAD

    cuda_standin.build()  # Here, as the server would hide a compiler's errors.
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["dscc.runtime.fork_server", "tests.cuda_standin.installed", *PRELOAD])
    return server


@contextmanager
def ranks_on(device):
    """Inside, dscc's own launcher starts its ranks on `device`."""
    if device == "standin":
        with patch.object(forkserver, "connect_to_new_process", _standin_server().connect_to_new_process):
            yield
    else:
        yield

"""Where the ranks that a test launches run. The test's own process computes its references on the CPU."""

import multiprocessing
import os
import warnings
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing import forkserver
from unittest.mock import patch

from tests.support.paths import ROOT

DEVICES = ("cpu", "standin", "cuda")
_STANDIN_GPUS = 8


def why_unavailable(device):
    """Why ranks cannot run on `device` here, or None if they can."""
    import torch

    if device == "standin" and torch.backends.cuda.is_built():
        return f"the stand-in needs torch's CPU build, and this is {torch.__version__}; on a GPU, pass --device cuda"
    if device == "cuda" and not torch.cuda.device_count():
        build = "" if torch.backends.cuda.is_built() else ", and is built without CUDA"
        return f"torch {torch.__version__} finds no GPU{build}; without one, pass --device standin"
    return None


def gpu_count(device):
    import torch

    return _STANDIN_GPUS if device == "standin" else torch.cuda.device_count()


@contextmanager
def ranks_on(device, preload, gpus=None):
    """Inside, dscc's own launcher starts its ranks on `device`, forked from a server that has imported `preload`.

    A launch of more ranks than there are GPUs, or than `gpus`, shares those over gloo.
    """
    if device == "cpu":
        yield
        return
    from dscc.runtime.launch import local

    gpus = min(gpus or gpu_count(device), gpu_count(device))
    with patch.object(local, "_context", lambda world, _: _Context(device, preload, gpus if world > gpus else None)):
        yield


class _Context:
    """What the launcher needs of a multiprocessing context."""

    Pipe = staticmethod(multiprocessing.Pipe)

    def __init__(self, device, preload, shared_gpus):
        self._server, self._shared_gpus = _server(device, preload), shared_gpus

    def Process(self, *, target, args, name):
        connection, environment, *others = args
        if self._shared_gpus:
            environment = environment | {"LOCAL_RANK": str(int(environment["RANK"]) % self._shared_gpus)}
        run = partial(_run_rank, target, shared=bool(self._shared_gpus))
        kind = partial(_Forked, self._server) if self._server else multiprocessing.get_context("spawn").Process
        return kind(target=run, args=(connection, environment, *others), name=name)


def _run_rank(target, *args, shared):
    if shared:
        from tests.support.shared_gpu import use_gloo

        use_gloo()
    target(*args)


class _Forked(multiprocessing.context.ForkServerProcess):
    """A process of another fork server than the one that multiprocessing keeps."""

    def __init__(self, server, **options):
        super().__init__(**options)
        self._server = server

    def start(self):
        connect = vars(self).pop("_server").connect_to_new_process  # The process is about to be pickled.
        with patch.object(forkserver, "connect_to_new_process", connect):
            super().start()


@cache
def _server(device, preload):
    """A fork server for this device, as DeepSpeed picks its accelerator once; None if its forks cannot use CUDA."""
    modules = ["dscc.runtime.launch.fork_server"]
    if device == "standin":
        from tests.support import cuda_standin

        cuda_standin.build()  # Here, as the server would hide a compiler's errors.
        modules.append("tests.support.cuda_standin.installed")
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*modules, *preload])
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # Asked through NVML, whether there is a GPU can be answered without starting CUDA, which does not survive a fork.
    with patch.dict(os.environ, PYTHONPATH=path, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        server.ensure_running()
    if _forks_use_cuda(server):
        return server
    if device == "standin":
        raise RuntimeError(
            "a forked rank has no stand-in; see whether `import tests.support.cuda_standin.installed` works"
        )
    warnings.warn("a forked process cannot use CUDA here, so each rank is spawned, which is slow", stacklevel=1)
    return None


def _forks_use_cuda(server):
    """Tried, because any of the libraries may start CUDA as it is imported."""
    trial = _Forked(server, target=_use_cuda)
    trial.start()
    trial.join(timeout=300)
    trial.kill()
    return trial.exitcode == 0


def _use_cuda():
    import torch

    torch.ones(1, device="cuda").item()

"""Lets several ranks share a GPU, which NCCL refuses.

gloo carries CUDA tensors through the host in its collectives. Its send and receive take any tensor for host memory,
so here they are given copies.
"""

from functools import partial, partialmethod
from importlib import import_module

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator


def use_gloo():
    """In this process, whatever would start NCCL starts gloo."""
    get_accelerator().communication_backend_name = lambda: "gloo"
    # DeepSpeed would make host copies too, and write a reduce-scatter's input back over the result, a view of it.
    import_module("deepspeed.comm.torch")._needs_cpu_staging = lambda tensor, group=None: False
    dist.init_process_group = partial(_start_gloo, dist.init_process_group)
    group = dist.ProcessGroup
    group.send = partialmethod(_send_copies, group.send)
    group.recv = partialmethod(_receive_copies, group.recv)


def _start_gloo(start, backend=None, *args, **options):
    return start("gloo", *args, **options)


def _send_copies(group, send, tensors, *args):
    return send(group, [x.cpu() for x in tensors], *args)


def _receive_copies(group, receive, tensors, *args):
    copies = [torch.empty_like(x, device="cpu") for x in tensors]
    return _Arrival(receive(group, copies, *args), tensors, copies)


class _Arrival:
    def __init__(self, work, tensors, copies):
        self._work, self._tensors, self._copies = work, tensors, copies

    def wait(self, *timeout):
        done = self._work.wait(*timeout)
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            tensor.data.copy_(copy)  # As with a real receive, autograd does not see the write.
        return done

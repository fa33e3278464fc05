"""The stand-in catches the mistakes that it is there for, or the tests on it would show nothing."""

import pytest
import torch
import torch.distributed as dist

from tests.support.cuda_standin import host_syncs
from tests.support.harness import run_ranks

pytestmark = pytest.mark.cuda


def make_mistakes():
    dist.init_process_group("nccl")
    on_device, on_host = torch.ones(2, device="cuda"), torch.ones(2)
    with pytest.raises(RuntimeError, match="on the same device"):
        on_device + on_host
    with pytest.raises(RuntimeError, match="associated with device type cpu"):
        dist.all_reduce(on_host)
    with pytest.raises(TypeError, match="to numpy"):
        on_device.numpy()
    return (on_device + on_device).tolist()


def test_cpu_tensors_are_refused_where_cuda_refuses_them():
    assert run_ranks(make_mistakes, 1) == [[2.0, 2.0]]


def wait_in_each_way():
    before, x = host_syncs(), torch.ones(2).to("cuda")
    torch.ones(2).to("cuda", non_blocking=True)
    x.tolist(), x[0].item(), x.nonzero(), torch.cuda.synchronize()
    return host_syncs() - before


def test_each_wait_for_the_device_is_counted(standin):
    assert run_ranks(wait_in_each_way, 1) == [{"to device": 1, "to host": 1, "item": 1, "nonzero": 1, "synchronize": 1}]

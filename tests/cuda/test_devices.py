"""The tests' ranks run where the options and the marks say."""

import multiprocessing
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from dscc.runtime.launch.local import launch
from tests.models.routed import mixtral
from tests.passes.test_rewrites import llama
from tests.support import devices
from tests.support.harness import assert_trains_alike, run_ranks

pytestmark = pytest.mark.cuda


def whereabouts():
    from dscc.runtime.adapter.world import join_world

    ones = torch.ones(1, device=join_world())
    dist.all_reduce(ones)
    return str(ones.device), dist.get_backend(), ones.item()


@pytest.fixture(scope="module")
def launched_for_the_module():
    return run_ranks(whereabouts, 1)


def test_a_modules_fixture_follows_its_mark(launched_for_the_module):
    assert launched_for_the_module == [("cuda:0", "nccl", 1)]


def test_with_enough_gpus_each_rank_has_its_own(device, request):
    if min(request.config.getoption("gpus") or 2, devices.gpu_count(device)) < 2:
        pytest.skip("it needs two GPUs")
    assert run_ranks(whereabouts, 2) == [("cuda:0", "nccl", 2), ("cuda:1", "nccl", 2)]


@pytest.mark.cuda(gpus=1)
def test_with_too_few_they_share_one_over_gloo():
    assert run_ranks(whereabouts, 2) == [("cuda:0", "gloo", 2)] * 2


class Transfers(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.devices += [x.device.type for x in args[0]]
        return func(*args, **kwargs or {})


def send_to_rank_0():
    dist.init_process_group("nccl")
    x = torch.full((2,), dist.get_rank(), device="cuda")
    with Transfers() as transfers:
        dist.send(x, 0) if dist.get_rank() else dist.recv(x, 1)
    return x.tolist(), transfers.devices


@pytest.mark.cuda(gpus=1)
def test_gloo_is_never_given_a_gpus_memory_to_send():
    assert run_ranks(send_to_rank_0, 2) == [([1, 1], ["cpu"])] * 2


@pytest.mark.cuda(gpus=1)
@pytest.mark.parametrize(("build", "plan"), [(llama, "dp2zero3"), (mixtral, "pp2ep2")])
def test_ranks_on_one_gpu_train_like_the_original(build, plan, standin):
    """With a real GPU, `test_plans.py` does this."""
    assert_trains_alike(build, plan)


def start_method():
    return multiprocessing.get_start_method()


def test_ranks_are_spawned_if_a_fork_cannot_use_cuda():
    with (
        patch.object(devices, "_server", devices._server.__wrapped__),
        patch.object(multiprocessing.forkserver.ForkServer, "ensure_running"),
        patch.object(devices, "_forks_use_cuda", return_value=False),
        patch.object(devices, "gpu_count", return_value=1),
        devices.ranks_on("cuda", ()),
        pytest.warns(UserWarning, match="each rank is spawned"),
    ):
        assert launch(start_method, 1, timeout=60, preload=()) == ["spawn"]

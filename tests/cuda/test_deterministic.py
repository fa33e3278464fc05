"""Under deterministic algorithms, a program runs no op that CUDA would refuse where its model runs none."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dscc
from dscc.runtime.ops.experts.dispatch import count_in_bins
from tests.cuda.comparing import assert_same_steps, engine_step
from tests.models import routed
from tests.support.cuda_standin import host_syncs
from tests.support.harness import noisy, run_ranks, tokens, train_original

pytestmark = pytest.mark.cuda
BATCH = tokens(4)

REFUSED = {
    "histc": lambda x, *_: x.is_floating_point(),
    "cumsum": lambda x, *_: x.is_floating_point(),
    "bincount": lambda x, weights=None, *_: weights is not None,
    "_embedding_bag": lambda weight, indices, offsets, scale=False, mode=0, *_: mode == 2,
    "scatter_reduce": lambda x, dim, index, source, reduce: reduce == "prod",
    **dict.fromkeys(("put", "kthvalue", "median", "nll_loss2d_forward"), lambda *_: True),
}
"""Of the ops that `torch.use_deterministic_algorithms` lists, those that a language model might meet."""


class AsOnCuda(TorchDispatchMode):
    """The stand-in runs the CPU's kernels, which are all deterministic."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        refuses = REFUSED.get(op.overloadpacket.__name__.removesuffix("_"))
        if refuses and args[0].is_cuda and refuses(*args):
            raise RuntimeError(f"{op} does not have a deterministic implementation")
        return op(*args, **kwargs or {})


def deterministically(build, plan):
    torch.use_deterministic_algorithms(True)
    model = noisy(build)
    program = dscc.compile(model, plan=plan, example=BATCH, device="cpu")
    with AsOnCuda():
        return engine_step(program, model, BATCH)


@pytest.mark.parametrize(("plan", "balancing"), [("tp2", True), ("ep2", False)])
def test_experts_train_under_deterministic_algorithms(plan, balancing):
    build = partial(routed.mixtral, output_router_logits=balancing)
    got = run_ranks(partial(deterministically, build, plan), 2)[0]
    assert_same_steps(got, train_original(noisy(build), [BATCH]).steps[0])


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize(("bins", "low", "high"), [(8, 0, 7), (8, 0, 8), (4, -2, 6), (16, 0, 4), (1, 0, 0), (4, 0, 0)])
def test_the_count_is_that_of_histc(bins, low, high, dtype):
    for values in (torch.arange(-4, 13).repeat(3)[2:].flip(0), torch.full((2, 3), 5)):
        got = count_in_bins(values.to(dtype), bins, low, high)
        assert got.dtype == dtype and got.tolist() == torch.histc(values.float(), bins, low, high).tolist()


def waits_in_counting():
    values, before = torch.arange(9, device="cuda"), host_syncs()
    count_in_bins(values, 4, 0, 3), count_in_bins(values, 1, 0, 0)
    return host_syncs() - before


def test_the_host_does_not_wait_for_the_count(standin):
    assert run_ranks(waits_in_counting, 1) == [{}]

"""A region's entry and its linear layers as one op, against the separate ops, on real ranks."""

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.profiler import profile

from dscc.runtime.ops.parallel.tensor import TensorGroup
from tests.support.harness import run_ranks


def both_ways(along, *, autocast):
    """The gradients through `project` and through the separate ops, and the order of the work in its backward."""
    group = TensorGroup(dist.get_rank(), dist.get_world_size(), dist.group.WORLD)
    torch.manual_seed(group.rank)
    x, first, transposed, bias = (torch.randn(size, requires_grad=True) for size in [(2, 3, 4), (6, 4), (4, 5), (5,)])
    weights, biases = [first, transposed.T, torch.randn(2, 4)], [None, bias, None]
    with torch.autocast("cpu", enabled=autocast):
        entered = group.all_gather(x, *along) if along else group.sum_grad(x)
        sides = group.project(x, weights, biases, along=along), map(F.linear, [entered] * 3, weights, biases)
        fused, separate = (torch.cat(list(side), -1).float().sin().sum() for side in sides)
    with profile() as profiler:
        got = torch.autograd.grad(fused, (x, first, transposed, bias))
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    order = [event.name for event in events if event.name.startswith(("c10d::", "aten::mm", "aten::addmm"))]
    return got, torch.autograd.grad(separate, (x, first, transposed, bias)), order


def all_cases():
    dist.init_process_group("gloo")
    return {(along, cast): both_ways(along, autocast=cast) for along in (None, (1, 5)) for cast in (False, True)}


def test_the_sum_starts_before_the_weights_gradients_and_changes_none():
    of_input, of_weights = ["aten::mm", "aten::addmm_", "aten::addmm_"], ["aten::mm"] * 2  # The third is frozen.
    for cases in run_ranks(all_cases, 2):
        for (along, cast), (got, want, order) in cases.items():
            tolerance = 2e-2 if cast else 1e-5
            assert all((a - b).norm() <= tolerance * b.norm() for a, b in zip(got, want, strict=True))
            if along:
                assert order == ["c10d::_allgather_base_", *of_input, "c10d::_reduce_scatter_base_", *of_weights]
            else:
                assert order == [*of_input, "c10d::allreduce_", *of_weights]

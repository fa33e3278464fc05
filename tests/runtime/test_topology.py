"""Where each rank sits. Random streams and the links between machines depend on this order."""

from itertools import product

import pytest
import torch
import torch.distributed as dist

import dscc
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.spec.layout import Place
from dscc.runtime.spec.plan import Plan
from dscc.runtime.spec.topology import DATA, EXPERT_REPLICAS, REPLICAS, Axes
from tests.models import routed
from tests.support.harness import compiled, run_program

pytestmark = pytest.mark.quick


def test_ranks_count_through_tp_then_dp_then_pp():
    plan = Plan.parse("tp3pp2dp4ep2")
    for rank, (stage, dp, tp) in enumerate(product(range(2), range(4), range(3))):
        mesh = Mesh(plan, rank, torch.device("cpu"), TensorGroup())
        assert mesh.place == Place(stage, tp, dp % 2)
        assert (mesh.data_rank, mesh.data_size) == (dp, 4)
        assert mesh.rng_key == (dp, stage)
        assert (mesh.first_rank_at(mesh.place) == rank) == (dp < 2)
    assert plan.world == rank + 1


@pytest.mark.parametrize(
    ("axes", "groups", "stride"),
    [
        (Axes.TP, [[0, 1], [2, 3], [4, 5], [6, 7]], 1),
        (Axes.EP, [[0, 2], [1, 3], [4, 6], [5, 7]], 2),
        (EXPERT_REPLICAS, [[0, 4], [1, 5], [2, 6], [3, 7]], 4),
        (REPLICAS, [[0, 2, 4, 6], [1, 3, 5, 7]], 2),
        (~DATA, [[0, 1], [2, 3], [4, 5], [6, 7]], 1),
        (Axes.PP, [[rank] for rank in range(8)], 8),
    ],
)
def test_the_groups_along_some_axes(axes, groups, stride):
    topology = Plan.parse("tp2dp4ep2").topology
    assert topology.groups(axes) == groups
    assert (topology.size(axes), topology.stride(axes)) == (len(groups[0]), stride)
    for group in groups:
        assert [topology.index(rank, axes) for rank in group] == list(range(len(group)))


def members_of_the_groups(program):
    mesh = dscc.initialize(program)._mesh
    groups = {Axes.TP: mesh.tp, Axes.EP: mesh.ep, REPLICAS: mesh.replicas, EXPERT_REPLICAS: mesh.expert_replicas}
    return {axes: (dist.get_process_group_ranks(x.processes), x.rank, x.number) for axes, x in groups.items()}


def test_the_process_groups_are_the_topologys():
    program = compiled(routed.mixtral, "tp2ep2")
    for rank, groups in enumerate(run_program(members_of_the_groups, program, routed.mixtral)):
        for axes, (members, index, number) in groups.items():
            assert members == program.plan.topology.groups(axes)[number]
            assert members[index] == rank

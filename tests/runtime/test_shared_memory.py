"""Collectives through shared memory, against the backend's, on real ranks."""

import os
import random
import time
from dataclasses import replace

import torch
import torch.distributed as dist

from dscc.runtime.comm import shared_memory
from dscc.runtime.comm.group import Group
from dscc.runtime.comm.shared_memory import SharedMemory
from tests.support.harness import run_ranks

RANKS = 3


def both_groups():
    dist.init_process_group("gloo")
    plain = Group(dist.get_rank(), RANKS, dist.group.WORLD)
    return plain, replace(plain, transport=SharedMemory.shared_by(dist.group.WORLD))


def many_rounds():
    """Ranks drift apart, and several collectives are under way at once. Whole numbers add up exactly."""
    shared_memory.SLOT = 4096
    plain, sharing = both_groups()
    alike, own, pending = random.Random(0), random.Random(plain.rank), []
    torch.manual_seed(plain.rank)
    for _ in range(150):
        method, dtype = alike.choice(["summed", "scattered", "gathered"]), alike.choice([torch.float32, torch.bfloat16])
        x = torch.randint(20, (RANKS, alike.choice([0, 1, 7, 300, 1000]))).to(dtype)
        pending.append((method, x, getattr(sharing, method)(x.clone(), overlap=True)))
        time.sleep(own.choice([0, 0, 0.002]))
        if alike.random() < 0.5:
            pending[-1][2]()
    got = [wait() for *_, wait in pending]
    want = [getattr(plain, method)(x)() for method, x, _ in pending]
    return sharing.transport is not None, all(map(torch.equal, got, want))


def test_results_are_the_backends_whatever_the_size_and_the_timing():
    assert run_ranks(many_rounds, RANKS) == [(True, True)] * RANKS


def one_is_elsewhere():
    if os.environ["RANK"] == "2":
        os.readlink = lambda path: "/some/other/file"
    _, sharing = both_groups()
    return sharing.transport, sharing.summed(torch.ones(2))().tolist()


def test_no_rank_uses_it_if_one_cannot():
    assert run_ranks(one_is_elsewhere, RANKS) == [(None, [3.0, 3.0])] * RANKS

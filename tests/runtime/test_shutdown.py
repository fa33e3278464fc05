"""A process that has used gloo ends with its own status. `launch` never finalises its ranks, so this runs a script."""

import subprocess
import sys

from tests.support.paths import ROOT

SCRIPT = """
import atexit, gc, os, signal, sys, time
import torch
import torch.distributed as dist
from dscc.runtime.comm.shutdown import SECONDS_AT_EXIT, drain_gloo, drain_gloo_at_exit

def join(rank=0, world=1):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/{name}", rank=rank, world_size=world)
    atexit._clear()  # Another handler might give the GIL up by chance.
    drain_gloo_at_exit()
    return dist.new_group()  # The caller keeps it, as DeepSpeed does, so nothing joins its workers.

def ends_on_a_collective():
    global group
    group = join()
    sys.setswitchinterval(1)  # A worker that wants the GIL does not get it by itself.
    dist.all_gather([torch.empty(2**22)], torch.ones(2**22), group=group, async_op=True)
    sum(range(10**7))

def destroys_its_groups():
    ends_on_a_collective()
    dist.destroy_process_group()

def has_a_busy_worker():
    group = join()
    work = dist.all_gather([torch.empty(2**24)], torch.ones(2**24), group=group, async_op=True)
    drain_gloo()
    assert work.is_completed()

def with_a_peer(fate):
    global group
    peer = os.fork()
    group = join(rank=int(not peer), world=2)
    if not peer:
        signal.pause()
    os.kill(peer, fate)
    dist.all_reduce(torch.ones(9), group=group, async_op=True)
    start = time.monotonic()
    drain_gloo()
    took = time.monotonic() - start
    os.kill(peer, signal.SIGKILL)
    assert took < SECONDS_AT_EXIT

def has_a_dead_peer():
    with_a_peer(signal.SIGKILL)

def has_a_frozen_peer():
    with_a_peer(signal.SIGSTOP)

gc.freeze()
for name, case in enumerate(sys.argv[2:]):
    if not (child := os.fork()):
        globals()[case]()
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_a_process_ends_with_its_own_status(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    cases = ["has_a_busy_worker", "has_a_dead_peer", "has_a_frozen_peer"]
    cases += 3 * ["ends_on_a_collective", "destroys_its_groups"]
    command = [sys.executable, "-c", SCRIPT, tmp_path, *cases]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=ROOT)
    assert list(zip(cases, done.stdout.split(), strict=True)) == [(case, "7") for case in cases], done.stderr

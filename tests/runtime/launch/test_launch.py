"""The launcher, on real processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from dscc.runtime.launch import local as launcher
from dscc.runtime.launch.local import launch
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.system.launchers import launched
from dscc.runtime.system.signals import STOPPING

TIMEOUT = 120
SLEEPERS = """
import os, signal, time
from dscc.runtime.launch.local import launch

def job():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(120)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    launch(job, 2, preload=(), timeout=120)
"""


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(launcher, "_cuda_devices", lambda: 0)


def sum_of_ranks() -> torch.Tensor:
    assert launched() and not dist.is_initialized()
    dist.init_process_group("gloo")
    total = torch.full((1_000_000,), float(dist.get_rank()))
    dist.all_reduce(total)
    return total + 100 * dist.get_rank()


def surroundings() -> tuple[dict[str, str], str, list[str], int]:
    return dict(os.environ), os.getcwd(), sys.path, torch.get_num_threads()


def greet() -> None:
    print("out", os.environ["RANK"], end="")
    print("err", os.environ["RANK"], end="", file=sys.stderr)


def last_rank_does(fault: Callable[[], None]) -> None:
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        fault()
    dist.all_reduce(torch.ones(1))


def raise_error() -> None:
    raise ValueError("the true cause")


def hang_up_then_raise() -> None:
    dist.destroy_process_group()
    time.sleep(0.3)
    raise_error()


def refuse() -> None:
    raise DsccError("a bad batch", "the way out")


def send_and_return() -> float:
    dist.init_process_group("gloo")
    value = torch.tensor(7.0 if dist.get_rank() == 0 else 0.0)
    dist.broadcast(value, 0)
    if dist.get_rank() == 1:
        time.sleep(0.3)
        # Rank 0 has returned by now, and it hosts the store.
        dist.distributed_c10d._get_default_store().add("late", 1)
    return value.item()


def rank_one_hangs(folder: Path) -> None:
    if os.environ["RANK"] == "1":
        (folder / "pid").write_text(str(os.getpid()))
        time.sleep(TIMEOUT)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_each_rank_returns_its_tensor() -> None:
    for rank, result in enumerate(launch(sum_of_ranks, 4, timeout=TIMEOUT)):
        assert torch.equal(result, torch.full((1_000_000,), 6.0 + 100 * rank))
    assert not launched()


def test_ranks_get_the_callers_present_state(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert launch(surroundings, 1, timeout=TIMEOUT)[0][3] == 3
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("SET_AFTER_THE_SERVER_STARTED", "yes")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    environment, folder, path, threads = launch(surroundings, 2, timeout=TIMEOUT)[1]
    expected = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    assert environment.items() >= (expected | {"SET_AFTER_THE_SERVER_STARTED": "yes"}).items()
    assert (folder, path[0]) == (str(tmp_path), str(tmp_path))
    assert threads == max(1, len(os.sched_getaffinity(0)) // 2)


@pytest.mark.parametrize("devices", [0, 1], ids=["forked", "spawned"])
def test_a_rank_writes_its_own_output_and_no_chatter(
    devices: int, capfd: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(launcher, "_cuda_devices", lambda: devices)
    launcher.warm_up()
    # Importing `this` prints.
    launch(greet, 1, timeout=TIMEOUT, preload=["this"])
    assert capfd.readouterr() == ("out 0", "err 0")


def test_more_ranks_than_devices_are_refused(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(launcher, "_cuda_devices", lambda: 2)
    with pytest.raises(DsccError, match="needs 8 ranks, but this machine has 2 CUDA devices"):
        launch(greet, 8, timeout=TIMEOUT)


@pytest.mark.parametrize("fault", [raise_error, hang_up_then_raise])
def test_the_true_cause_is_raised_with_its_traceback(fault: Callable[[], None]) -> None:
    with pytest.raises(RunError) as caught:
        launch(partial(last_rank_does, fault), 4, timeout=TIMEOUT)
    assert str(caught.value) == "rank 3 failed: ValueError: the true cause"
    assert "in raise_error" in caught.value.__notes__[0]


def test_a_refusal_keeps_its_text() -> None:
    with pytest.raises(DsccError) as caught:
        launch(partial(last_rank_does, refuse), 2, timeout=TIMEOUT)
    assert str(caught.value) == "a bad batch\n  the way out"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), "killed by SIGKILL"),
        (partial(os._exit, 0), "it exited with status 0 and no result"),
        (partial(sys.exit, 5), "SystemExit: 5"),
    ],
)
def test_a_rank_that_dies_is_blamed(fault: Callable[[], None], message: str) -> None:
    with pytest.raises(RunError, match=f"^rank 2 failed: {message}"):
        launch(partial(last_rank_does, fault), 3, timeout=TIMEOUT)


def test_a_rank_that_returns_early_keeps_its_sockets_open() -> None:
    assert launch(send_and_return, 2, timeout=TIMEOUT) == [7.0, 7.0]


def killed_beside_a_rank_that_catches_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        signal.raise_signal(signal.SIGKILL)
    time.sleep(TIMEOUT)  # As in a collective of NCCL, which does not notice the death.


def test_a_failure_does_not_wait_for_ranks_that_catch_sigterm() -> None:
    launch(os.getpid, 1, timeout=TIMEOUT)  # The fork server's imports are not timed.
    start = time.monotonic()
    with pytest.raises(RunError, match="rank 1 failed: killed by SIGKILL"):
        launch(killed_beside_a_rank_that_catches_sigterm, 2, timeout=TIMEOUT)
    assert time.monotonic() - start < 20


def leave_a_thread() -> int:
    threading.Thread(target=threading.Event().wait).start()
    return 1


def test_a_launch_waits_for_no_thread_of_its_job_and_restores_the_signal_handlers() -> None:
    handlers = list(map(signal.getsignal, STOPPING))
    assert launch(leave_a_thread, 2, timeout=TIMEOUT, polite=True) == [1, 1]
    assert list(map(signal.getsignal, STOPPING)) == handlers


def test_a_time_out_ends_the_ranks(tmp_path: Path) -> None:
    with pytest.raises(RunError, match="1 did not finish within 5 s"):
        launch(partial(rank_one_hangs, tmp_path), 2, timeout=5)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.fixture
def sleepers(tmp_path: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A launcher in a process group of its own, whose two ranks are running."""
    (tmp_path / "script.py").write_text(SLEEPERS)
    command, environment = [sys.executable, tmp_path / "script.py"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout and all(int(process.stdout.readline()) for _ in range(2))
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)])
def test_nothing_outlives_the_launcher(
    send: Callable[[int, int], None], number: int, sleepers: subprocess.Popen[bytes]
) -> None:
    children = psutil.Process(sleepers.pid).children(recursive=True)
    assert len(children) >= 2
    send(sleepers.pid, number)
    assert sleepers.wait(TIMEOUT) == -number
    deadline = time.monotonic() + 30
    while any(map(is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, children))


POLITE = """
import os, signal, sys, time
from dscc.runtime.launch import local as launcher

def job():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.write(1, b"running\\n")
    signal.sigwait([signal.SIGTERM])
    os.write(1, b"saving\\n")
    os.read(os.open(sys.argv[1], os.O_RDONLY), 1)  # It waits for a writer.

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    launcher._cuda_devices = lambda: 0
    try:
        launcher.launch(job, 1, preload=(), timeout=120, polite=True)
    except launcher.Stopped as stop:
        print(stop)
"""


@pytest.mark.parametrize("twice", [False, True], ids=["once", "twice"])
def test_a_first_ctrl_c_lets_the_ranks_finish_and_a_second_does_not(twice: bool, tmp_path: Path) -> None:
    (tmp_path / "script.py").write_text(POLITE)
    os.mkfifo(tmp_path / "gate")
    command = [sys.executable, tmp_path / "script.py", tmp_path / "gate"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout and process.stdout.readline() == b"running\n"
            os.killpg(process.pid, signal.SIGINT)
            assert process.stdout.readline() == b"saving\n"
            if twice:
                os.killpg(process.pid, signal.SIGINT)
                assert process.wait(TIMEOUT) == -signal.SIGINT
            else:
                (tmp_path / "gate").write_bytes(b"x")
                assert process.stdout.readline() == b"stopped by SIGINT\n"
        finally:
            process.kill()

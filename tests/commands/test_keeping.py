"""With its options left alone, `dscc train` keeps what it has trained, however the run ends."""

import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from benchmarks import kills
from dscc.cli import app
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.train.run_folder import RunFolder
from dscc.runtime.train.saving import _require_shared
from tests.commands.test_cli import SHORT, TINY, dscc, metrics, variation  # noqa: F401
from tests.commands.test_run import saved
from tests.support.harness import run_ranks

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("ranks")
QUICK = ("--plan", "tp1", "--arg", "depth=1", *SHORT)


def test_each_run_gets_a_folder_of_its_own_unless_it_is_a_trial(dscc):
    dscc("train", TINY, *QUICK, "--no-save")
    assert not Path("runs").exists()
    said = [dscc("train", TINY, *QUICK).out for _ in range(2)]
    runs = list(Path("runs").iterdir())
    assert [saved(run) for run in runs] == [["step-3"]] * 2 and all(str(run) in "".join(said) for run in runs)
    dscc("train", TINY, *QUICK, "--no-save", "--out", "trial")
    assert metrics("trial", "step") == [1, 2, 3] and not saved("trial")
    assert "--no-save writes none" in dscc("train", TINY, *QUICK, "--no-save", "--save-every", 1, status=2).err


def as_a_launched_rank():
    with suppress(SystemExit):
        app(["train", str(TINY), *map(str, QUICK)])


def test_launched_ranks_agree_on_the_folder(dscc):
    run_ranks(as_a_launched_rank, 2)
    assert [saved(run) for run in Path("runs").iterdir()] == [["step-3"]]


def on_its_own_disk(root):
    folder = RunFolder(root / os.environ["RANK"])
    if os.environ["RANK"] == "0":
        with folder.claimed():
            folder.begin(0, {})
    _require_shared(folder)


def test_a_folder_that_a_host_does_not_see_is_refused_at_the_start(tmp_path):
    with pytest.raises(DsccError, match="rank 1 does not see"):
        run_ranks(partial(on_its_own_disk, tmp_path), 2)


@pytest.mark.parametrize(("flags", "steps"), [((), [1, 2, 3]), (("--save-every", 2), [2, 3])])
def test_it_saves_by_the_clock_unless_it_is_told_steps(dscc, monkeypatch, flags, steps):
    monkeypatch.setattr("dscc.commands.train.run.SAVE_SECONDS", 0)
    dscc("train", TINY, *QUICK, "--out", "run", *flags)
    assert saved("run") == [f"step-{step}" for step in steps]


BAD_THIRD_BATCH = """
def dataset():
    from dscc.runtime.data.shuffle import shuffled

    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(1, 5)} for _ in range(6)]
    rows[shuffled(4, 6, 0, 0)]["labels"][-1] = 99
    return rows
"""


def test_the_steps_before_a_bad_batch_are_saved(dscc):
    options = "--plan", "tp2", "--batch", 2, "--out", "run"
    assert "at step 3" in dscc("train", variation(TINY, BAD_THIRD_BATCH), *options, status=2).err
    assert saved("run") == ["step-2"]


@contextmanager
def training(command, run, **options):
    """Under way. Whatever it has started is ended afterwards."""
    arguments = ["train", TINY, "--plan", "tp2", "--seq-len", 8, "--steps", 10**6, "--out", run]
    log, family = run / "metrics.jsonl", []
    with subprocess.Popen([*map(str, (*command, *arguments))], start_new_session=True, **options) as process:
        try:
            kills.wait_for(lambda: (log.exists() and log.stat().st_size) or process.poll(), "a step")
            family += psutil.Process(process.pid).children(recursive=True)
            yield process
            kills.wait_for(lambda: not any(map(kills.is_alive, family)), "the ranks to end")
        finally:
            process.kill()
            for member in filter(kills.is_alive, family):
                member.kill()
    assert kills.saved_step(run) == metrics(run, "step")[-1]


def test_a_closed_terminal_saves_the_run(tmp_path):
    terminal, ours = pty.openpty()
    os.set_blocking(terminal, False)
    # The tests themselves may run under nohup.
    options = {"stdout": ours, "stderr": ours, "preexec_fn": partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)}
    with training([sys.executable, "-m", "dscc"], tmp_path / "run", **options) as process:
        os.close(ours)
        os.close(terminal)
        os.killpg(process.pid, signal.SIGHUP)
        assert process.wait(kills.PATIENCE) == 128 + signal.SIGHUP


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_a_signal_that_torchrun_forwards_saves_the_run(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    with training([*torchrun, "-m", "dscc"], tmp_path / "run") as process:
        process.send_signal(signal.SIGHUP)


def test_the_ranks_save_and_end_when_deepspeeds_launcher_is_ended(tmp_path):
    runner = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_accelerators=2", f"--master_port={free_port()}"]
    with training([*runner, "--module", "dscc"], tmp_path / "run") as process:
        process.terminate()

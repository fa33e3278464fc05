"""Kills `dscc train` at random moments, and checks what each kill leaves.

    python benchmarks/kills.py --kills 20

Each round resumes the run, sends SIGKILL to a rank or to the launcher, and requires that no process is left and that
the newest checkpoint is no older than any that was seen. Every other kill waits for a save to begin, and every
fourth until training has gone on past a save that is still being written. At the end, the run must have
the losses of one that was never killed, with dropout on, to the last bit.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dscc.runtime.checkpoint.format.folder import newest
from dscc.runtime.spec.plan import Plan

MODEL = Path(__file__).resolve().parent.parent / "examples" / "zero3_gpt.py"
OPTIONS = (
    "--data",
    "arange",
    "--seq-len",
    "16",
    "--batch",
    "4",
    "--lr",
    "1e-3",
    "--arg",
    "width=64",
    "--arg",
    "layers=2",
)
PATIENCE = 180


@dataclass(frozen=True)
class Kill:
    victim: str
    in_a_save: bool
    """Whether it left a draft behind."""
    training_on: bool
    """Whether it came when training had gone on past a save that was still being written."""
    step: int
    """Of the newest checkpoint afterwards."""
    seconds: float
    """Until the last process had gone."""


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited {PATIENCE} s for {what}"
        time.sleep(0.005)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def saved_step(run: Path) -> int:
    return int(found.stem.removeprefix("step-")) if (found := newest(run)) else 0


def is_past_a_draft(run: Path) -> bool:
    """Whether the run has logged a later step than one that it is saving."""
    drafts = [int(draft.name.rpartition("-")[2]) for draft in run.glob(".draft-step-*")]
    return bool(drafts) and (run / "metrics.jsonl").read_bytes().count(b"\n") > min(drafts)


def suspended_past_a_draft(run: Path, ranks: list[psutil.Process]) -> bool:
    """Suspends the ranks if that holds, as a small save is soon over."""
    if not is_past_a_draft(run):
        return False
    for rank in ranks:
        rank.suspend()
    if is_past_a_draft(run):
        return True
    resume(ranks)
    return False


def resume(ranks: list[psutil.Process]) -> None:
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.resume()


def ranks_of(launcher: psutil.Process) -> list[psutil.Process]:
    """The processes of the launcher's ranks. On the CPU, they are the children of a fork server."""
    with suppress(psutil.NoSuchProcess):  # The server's imports start programs too.
        return [rank for server in launcher.children() for rank in server.children() if rank.name() == server.name()]
    return []


@contextmanager
def training(run: Path, *options: str) -> Iterator[subprocess.Popen[bytes]]:
    """`dscc train --resume`, in a process group of its own. Its output goes to a file beside the run."""
    command = [sys.executable, "-m", "dscc", "train", *options, "--out", str(run), "--resume"]
    # A killed launcher cannot remove its temporary folder.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(run.parent)}
    with (
        run.with_suffix(".log").open("wb") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def wait_for_a_save(run: Path, process: subprocess.Popen[bytes], after: int) -> None:
    wait_for(lambda: saved_step(run) > after or process.poll() is not None, "a checkpoint")
    assert process.poll() is None, run.with_suffix(".log").read_text()


def kill_once(
    run: Path, options: tuple[str, ...], rng: random.Random, *, launcher: bool, saving: bool, overlapped: bool
) -> Kill:
    seen = saved_step(run)
    with training(run, *options, "--steps", "1000000", "--save-every", "2", "--keep", "2") as process:
        parent = psutil.Process(process.pid)
        if saving or rng.random() < 0.7:
            wait_for_a_save(run, process, seen)
            time.sleep(rng.uniform(0, 0.3))
        else:  # While the ranks start, and load the checkpoint.
            wait_for(lambda: len(ranks_of(parent)) == Plan.parse(options[options.index("--plan") + 1]).world, "ranks")
            time.sleep(rng.uniform(0, 1))
        family, ranks = [parent, *parent.children(recursive=True)], ranks_of(parent)
        victim = parent if launcher else rng.choice(ranks)
        if overlapped:
            wait_for(lambda: suspended_past_a_draft(run, ranks), "a step during a save")
        elif saving:
            wait_for(lambda: any(run.glob(".draft*")), "a save")
            time.sleep(rng.uniform(0, 0.01))
        seen, training_on, started = saved_step(run), is_past_a_draft(run), time.monotonic()
        victim.send_signal(signal.SIGKILL)
        resume(ranks)
        status = process.wait(PATIENCE)
        wait_for(lambda: not any(map(is_alive, family)), "the processes to end")
        seconds = time.monotonic() - started
    output = run.with_suffix(".log").read_text()
    assert launcher or (status == 1 and "killed by SIGKILL" in output), output
    assert saved_step(run) >= seen, f"the checkpoint of step {seen} is lost"
    victim_name = "the launcher" if launcher else "a rank"
    return Kill(victim_name, any(run.glob(".draft*")), training_on, saved_step(run), seconds)


def finished(run: Path, options: tuple[str, ...], steps: int) -> list[tuple[int, float]]:
    with training(run, *options, "--steps", str(steps)) as process:
        assert process.wait(10 * PATIENCE) == 0, run.with_suffix(".log").read_text()
    return [(line["step"], line["loss"]) for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--plan", default="tp2dp2zero1")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, options, kills = random.Random(arguments.seed), (str(MODEL), "--plan", arguments.plan, *OPTIONS), []
    with tempfile.TemporaryDirectory(prefix="kills") as folder:
        run = Path(folder, "run")
        for number in range(arguments.kills):
            moment = {"saving": number % 2 == 1, "overlapped": number % 4 == 1}
            kills.append(kill_once(run, options, rng, launcher=rng.random() < 0.4, **moment))
            print(number + 1, kills[-1], flush=True)
        steps = saved_step(run) + 2
        assert finished(run, options, steps) == finished(Path(folder, "unbroken"), options, steps)
    launchers, saves = sum(kill.victim == "the launcher" for kill in kills), sum(kill.in_a_save for kill in kills)
    print(
        f"{len(kills)} kills at {arguments.plan}, {launchers} of the launcher, {saves} leaving half a save, "
        f"{sum(kill.training_on for kill in kills)} with training ahead of a save: no "
        f"checkpoint lost, every process gone within {max(kill.seconds for kill in kills):.1f} s, and all {steps} "
        "losses equal to those of an unbroken run"
    )


if __name__ == "__main__":
    main()

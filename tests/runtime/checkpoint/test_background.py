"""A save in the background holds the state of its own step, and a fault in it loses no checkpoint."""

import os
import resource
import signal
import threading
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest

from dscc.runtime.checkpoint import background, save
from dscc.runtime.checkpoint.format import folder as folders
from dscc.runtime.checkpoint.format import shards
from dscc.runtime.checkpoint.format.index import read_index
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.system import memory
from tests.runtime.checkpoint.test_checkpoint import BATCHES, STATE, model, noisy_model, on_ranks, start, train
from tests.support.harness import compiled, run_program, share


@contextmanager
def held_back(owner, name):
    """Calls of the function wait until the block has ended."""
    go, function = threading.Event(), getattr(owner, name)
    with patch.object(owner, name, lambda *args: go.wait(60) and function(*args)):
        yield
        go.set()


def mostly_frozen():
    lm = model()
    lm.layers.requires_grad_(False)
    return lm


def both_ways(folder, program):
    engine = start(program)
    train(engine, 2)
    engine.save_checkpoint(folder / "waited", STATE)
    with held_back(folders, "begin"):
        assert engine.save_checkpoint(folder / "run", STATE, wait=False) == folder / "run" / "step-2"
        losses = train(engine)
        assert engine.rank or not (folder / "run").exists()
        assert not engine.settle_checkpoint(wait=False)
    assert engine.load_checkpoint(folder / "run") == STATE  # It waits for the save.
    assert engine.settle_checkpoint(wait=False) and train(engine) == losses


def assert_saves_its_own_step(folder, build, plan):
    on_ranks(both_ways, folder, build, plan)
    got, want = (read_index(folder / name / "step-2") for name in ("run", "waited"))
    assert got == want  # It has the checksum of each file.


@pytest.mark.parametrize(("build", "plan"), [(noisy_model, "tp2"), (noisy_model, "dp2zero3"), (mostly_frozen, "pp2")])
def test_training_goes_on_and_the_checkpoint_is_that_of_its_step(tmp_path, build, plan):
    assert_saves_its_own_step(tmp_path, build, plan)


def two_engines(folder, program):
    """Only rank 0 is held up in the first save, so the ranks' threads would talk in different orders."""
    first, second, write = start(program), start(program), save.Save.write
    train(first, 1)
    train(second, 2)
    with held_back(save.Save, "write") if first.rank == 0 else nullcontext():
        first.save_checkpoint(folder / "first", "one", wait=False)
        with patch.object(save.Save, "write", write):
            second.save_checkpoint(folder / "second", "two", wait=False)
        wait([second._checkpoints.background._save], timeout=1)
    assert second.load_checkpoint(folder / "second") == "two" and first.load_checkpoint(folder / "first") == "one"


def test_two_engines_save_at_the_same_time(tmp_path):
    run_program(partial(two_engines, tmp_path), compiled(model, "tp2"), model)


def by_calls(engine):
    for micro_batch in share(engine, BATCHES[0]):
        engine.backward(engine(**micro_batch))
        engine.step()


def failing_saves(folder, program):
    engine, limits = start(program), resource.getrlimit(resource.RLIMIT_FSIZE)
    train(engine, 1)
    with pytest.raises(DsccError, match="keep must be"):
        engine.save_checkpoint(folder, keep=0, wait=False)
    with patch.object(background, "available_bytes", lambda: 1000 if engine.rank else 2**40):
        assert engine.save_checkpoint(folder, wait=False).is_dir()  # A copy would not fit, so it has waited.
    train(engine, 2)
    for step, then in ((2, partial(train, engine, 3)), (2, partial(by_calls, engine)), (3, engine.settle_checkpoint)):
        # A limit on the size of files is a full disk for one rank.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]) if engine.rank == 1 else limits)
        engine.save_checkpoint(folder, keep=1, wait=False)
        wait([engine._checkpoints.background._save])
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        with pytest.raises(RunError, match=f"cannot save step {step} .* on rank 1: .*File too large"):
            then()
        assert os.listdir(folder) == ["step-1"]
    engine.save_checkpoint(folder, keep=1, wait=False)
    assert engine.settle_checkpoint() and os.listdir(folder) == ["step-3"]


def test_a_failed_write_is_raised_on_every_rank_at_the_next_step(tmp_path):
    run_program(partial(failing_saves, tmp_path), compiled(model, "tp2"), model)


def killed(folder, program):
    """Rank 1 dies at step 3, while it writes step 2."""
    engine, is_writing = start(program), threading.Event()
    train(engine, 1)
    engine.save_checkpoint(folder, wait=False)
    train(engine, 2)
    engine.settle_checkpoint()
    with patch.object(shards, "measure", lambda _: is_writing.set() or threading.Event().wait()):
        engine.save_checkpoint(folder, keep=1, wait=False)
        train(engine, 3)
        if engine.rank == 1 and is_writing.wait(60):
            os.kill(os.getpid(), signal.SIGKILL)
        engine.settle_checkpoint()


def test_a_kill_leaves_the_last_whole_checkpoint(tmp_path):
    with pytest.raises(RunError, match="SIGKILL"):
        on_ranks(killed, tmp_path, model, "tp2")
    assert sorted(os.listdir(tmp_path)) == [".draft-step-2", "step-1"]


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [("0::/job/step", "job", "memory.max", "anon"), ("4:memory:/job", "memory", "memory.limit_in_bytes", "total_rss")],
)
def test_the_limit_of_a_job_or_a_container_bounds_the_free_memory(tmp_path, monkeypatch, line, folder, limit, used):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "memory.stat").write_text(f"file 900\n{used} 300\n")
    (tmp_path / folder / limit).write_text("1000\n")
    assert memory.available_bytes() == 700
    (tmp_path / folder / limit).write_text("max\n")
    assert memory.available_bytes() > 10**6

"""A run of `dscc train` over its life: its recipe, its reports, its faults and its resumes."""

import json
import math
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import kills
from dscc.commands.settings import Settings
from dscc.runtime.spec.errors import RunError
from dscc.runtime.train.run_folder import RunFolder
from tests.commands.test_cli import TINY, dscc, edit, metrics, variation  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("ranks")


def saved(run):
    return sorted(path.name for path in Path(run).glob("step-*"))


def write_rows(count, name="rows.jsonl"):
    """Of different lengths, and with different counts of labels."""
    rng = random.Random(0)
    rows = ([rng.randrange(23) for _ in range(4 + index % 5)] for index in range(count))
    lines = (json.dumps({"input_ids": ids, "loss_mask": [0, 0] + [1] * (len(ids) - 2)}) for ids in rows)
    Path(name).write_text("\n".join(lines))


def test_a_run_goes_on_under_other_plans_with_the_same_samples_and_recipe(dscc):
    write_rows(13)
    Path("config.json").write_text(json.dumps({"tensorboard": {"enabled": True, "output_path": "board"}}))
    recipe = "--lr", 0.02, "--weight-decay", 0.5, "--warmup", 2, "--decay", "linear", "--decay-steps", 6, "--seed", 3
    options = "--data", "rows.jsonl", "--batch", 4, "--eval-every", 2, "--eval-rows", 3, *recipe
    dscc("compile", TINY, "--plan", "tp1", "-o", "one")
    out = dscc("train", "one", *options, "--steps", 6, "--out", "whole", "--ds-config", "config.json").out
    assert "eval loss" in out and "TFLOP/s" in out and "p99" in out
    assert metrics("whole", "lr") == pytest.approx([0.01, 0.02, 0.02, 0.015, 0.01, 0.005])
    assert saved("whole") == ["step-6"]
    board = EventAccumulator("board/DeepSpeedJobName").Reload()
    for key in ("loss", "grad_norm", "lr", "tflops_per_device", "peak_memory_bytes", "step_seconds_p99"):
        assert [x.value for x in board.Scalars(f"dscc/{key}")] == pytest.approx(metrics("whole", key), rel=1e-6)

    # It stops inside the second epoch, and a kill has left a later line and half of another.
    dscc("train", TINY, "--plan", "tp2pp2", *options, "--steps", 3, "--out", "run", "--save-every", 1, "--keep", 2)
    assert saved("run") == ["step-2", "step-3"]
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 0}\n{"step": 5, "lo')
    resume = "train", "one", "--out", "run", "--resume", "--steps", 6
    write_rows(14, "other.jsonl")
    for change, message in [
        (("--data", "other.jsonl"), "not what the run in run has trained on"),
        (("--seq-len", 5), "--seq-len is 5, and the run"),
        (("--weight-decay", 0), "weight_decay is 0.0, and in the run in run it is 0.5"),
        (("--eval-rows", 4), "holds out 3 rows"),
    ]:
        assert message in dscc(*resume, *change, status=2).err
    assert "holds a run already" in dscc("train", "one", "--out", "run", status=2).err
    assert "is one checkpoint" in dscc("train", "one", "--out", "run/step-2", "--resume", status=2).err
    with RunFolder(Path("run")).claimed():
        assert "another run is using" in dscc(*resume, status=2).err
    assert "goes on with its seed, 3" in dscc(*resume, "--plan", "dp4zero2", "--seed", 4).out
    assert metrics("run", "step") == [1, 2, 3, 4, 5, 6] and saved("run") == ["step-5", "step-6"]
    for key in ("loss", "grad_norm", "lr"):
        assert metrics("run", key) == pytest.approx(metrics("whole", key), rel=1e-4)
    run, whole = (list(map(json.loads, Path(x, "metrics.jsonl").read_text().splitlines())) for x in ("run", "whole"))
    assert [line["step"] for line in whole if "eval_loss" in line] == [2, 4, 6]
    assert [line["eval_loss"] for line in run[1::2]] == pytest.approx([x["eval_loss"] for x in whole[1::2]], rel=1e-4)
    assert json.loads(Path("run/resolved_config.json").read_text())["zero_optimization"]["stage"] == 2
    assert "at step 6 already" in dscc(*resume).out

    dscc("train", "one", "--out", "run", "--resume", "--steps", 8, "--decay-steps", 10, "--lr", 0.04)
    assert metrics("run", "lr")[6:] == pytest.approx([0.02, 0.015])


def test_a_resume_forgets_no_option_of_the_model_and_may_turn_bf16_off(dscc):
    train = "train", TINY, "--plan", "tp1", "--seq-len", 4, "--out", "run", "--resume", "--arg", "depth=1"
    dscc(*train, "--lora", "r=2,lora_alpha=64", "--dtype", "bf16", "--steps", 1)
    assert "has --lora lora_alpha=64" in dscc(*train, "--lora", "r=2", status=2).err
    Path("config.json").write_text('{"bf16": {"enabled": false}}')
    out = dscc(*train, "--lora", "r=2,lora_alpha=32", "--ds-config", "config.json", "--steps", 2).out
    assert "--lora lora_alpha is 32, where the run had 64" in out and "--arg" not in out
    assert "trains on random tokens" in out
    assert json.loads(Path("run/resolved_config.json").read_text())["bf16"] == {"enabled": False}


def test_a_rate_that_the_configs_scheduler_would_ignore_is_refused(dscc):
    Path("config.json").write_text('{"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.001}}}')
    options = "--plan", "tp1", "--arg", "depth=1", "--ds-config", "config.json", "--lr", 0.5
    assert "has a warmup_max_lr of 0.001" in dscc("train", TINY, *options, status=2).err


def test_a_cosine_decay_ends_at_zero_and_stays_there():
    factor = Settings(steps=5, warmup=1, decay="cosine").rate_factor()
    assert list(map(factor, range(7))) == pytest.approx([1, 1, 0.853553, 0.5, 0.146447, 0, 0], abs=1e-6)


NAN_AT_THE_THIRD_STEP = """
def dataset():
    from dscc.runtime.data.shuffle import shuffled

    rows = [{"input_ids": torch.ones(4).long(), "labels": torch.ones(4).long()} for _ in range(6)]
    rows[shuffled(4, 6, 0, 0)]["labels"] *= 0
    return rows


LM.loss = lambda self, logits, labels: logits.square().mean() + (labels.float() - 0.5).log().mean()
"""


def test_a_loss_of_nan_ends_the_run_and_is_never_saved(dscc):
    options = "--plan", "tp2", "--batch", 2, "--out", "run", "--save-every", 1, "--keep", 1
    err = dscc("train", variation(TINY, NAN_AT_THE_THIRD_STEP), *options, status=1).err
    assert "at step 3" in err and "nan" in err and "the newest checkpoint is run/step-2" in err
    assert saved("run") == ["step-2"] and metrics("run", "step") == [1, 2]


def test_a_rank_that_hangs_ends_the_run_at_the_time_out(dscc):
    dscc("compile", TINY, "--plan", "tp2", "-o", "program")
    edit("program/model.py", "F.gelu(", "(__import__('time').sleep(200 * self.tp.rank) or F.gelu)(")
    assert "timed out after waiting 3 s" in dscc("train", "program", "--timeout", 3, status=1).err


def test_the_metrics_of_a_model_with_experts_say_how_it_routes(dscc):
    options = "--plan", "tp1", "--moe", "experts=4,top_k=2", "--steps", 1, "--seq-len", 5, "--out", "run"
    assert "balancing loss" in dscc("train", TINY, *options).out
    ((load,), (dropped,), (balancing,)) = (metrics("run", key) for key in ("load", "dropped", "balancing_loss"))
    assert [sum(counts) for counts in load.values()] == [2 * 8 * 5] * 2
    assert dropped == dict.fromkeys(load, 0) and 0 < balancing < math.inf


def test_a_full_disk_is_named(tmp_path):
    (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
    with pytest.raises(RunError, match=r"cannot write .*metrics\.jsonl: No space left"):
        RunFolder(tmp_path).log({"step": 1})


def test_a_run_survives_signals_and_kills(dscc, tmp_path):
    """benchmarks/kills.py does twenty kills, of the launcher too."""
    dscc("compile", TINY, "--plan", "tp2", "-o", "program")
    run, options, rng = tmp_path / "run", ("program", "--seq-len", "8"), random.Random(0)
    with kills.training(run, *options, "--steps", "1000000") as process:
        log = run / "metrics.jsonl"
        kills.wait_for(lambda: (log.exists() and log.stat().st_size) or process.poll(), "a step")
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGTERM)  # As a cluster's scheduler does: to every process.
        assert process.wait(kills.PATIENCE) == 143, run.with_suffix(".log").read_text()
    kills.wait_for(lambda: not any(map(kills.is_alive, family)), "the ranks to end")
    assert kills.saved_step(run) == metrics(run, "step")[-1]

    def kill_a_rank_in_a_save(after):
        kills.wait_for(lambda: kills.saved_step(run) > after and any(run.glob(".draft*")), "a save")
        ranks, seen = kills.ranks_of(psutil.Process()), kills.saved_step(run)
        time.sleep(rng.uniform(0, 0.02))
        rng.choice(ranks).kill()
        return ranks, seen

    for _ in range(3):
        with ThreadPoolExecutor() as pool:
            killing = pool.submit(kill_a_rank_in_a_save, kills.saved_step(run))
            err = dscc("train", "program", "--out", run, "--resume", "--save-every", 1, "--keep", 1, status=1).err
        ranks, seen = killing.result()
        assert "killed by SIGKILL" in err and not any(map(kills.is_alive, ranks)) and kills.saved_step(run) >= seen
    steps = kills.saved_step(run) + 2
    for folder, flags in ((run, ["--resume"]), ("unbroken", [])):
        dscc("train", *options, "--steps", steps, "--out", folder, *flags)
    assert metrics(run, "loss") == metrics("unbroken", "loss")

"""The command line, with its ranks on the GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.commands.test_cli import SHORT, TINY, dscc, metrics  # noqa: F401
from tests.support.paths import ROOT

pytestmark = pytest.mark.cuda


def test_verify(dscc):  # noqa: F811
    assert "trains like the original" in dscc("verify", TINY, "--plan", "tp2").out


def test_train_evaluate_resume_and_export(dscc):  # noqa: F811
    evaluating = ("--eval-every", 1, "--eval-rows", 4)
    dscc("train", TINY, "--plan", "tp2", *SHORT, *evaluating, "--out", "whole", "--save-every", 1, "--profile", 1)
    assert "layers.1.mlp backward" in Path("whole/profile/steps-2-2-rank-1.json").read_text()
    dscc("train", TINY, "--plan", "dp2zero3", *SHORT, *evaluating, "--out", "parts", "--steps", 1)
    dscc("train", TINY, "--plan", "dp2zero1", *SHORT, *evaluating, "--out", "parts", "--resume")
    for key in ("loss", "eval_loss", "grad_norm"):
        assert metrics("parts", key) == pytest.approx(metrics("whole", key), rel=1e-4)
    dscc("export", "parts", "-o", "exported")
    assert load_file("exported/model.safetensors")["embed.weight"].shape == (23, 16)


@pytest.mark.timeout(300)
def test_the_command_itself_finds_the_gpus_and_names_faster_settings(dscc, standin, tmp_path):  # noqa: F811
    """Every process has the stand-in from its start, as it would have CUDA."""
    (tmp_path / "sitecustomize.py").write_text("import tests.support.cuda_standin.installed")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    arguments = ["train", TINY, "--plan", "dp2zero2", *SHORT, "--out"]
    command = [sys.executable, "-m", "dscc", *map(str, arguments), "own"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert all(setting in done.stdout for setting in ("--dtype bf16", "--torch-compile", "overlap_comm"))
    assert "--torch-compile" not in dscc(*arguments, "tests").out  # This process has no GPU.
    assert metrics("own", "loss") == pytest.approx(metrics("tests", "loss"), rel=1e-5)

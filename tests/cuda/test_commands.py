"""The command line, with its ranks on the GPUs."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.test_cli import SHORT, TINY, dscc, metrics  # noqa: F401

pytestmark = pytest.mark.cuda

ROOT = Path(__file__).parents[2]


def test_verify(dscc):  # noqa: F811
    assert "trains like the original" in dscc("verify", TINY, "--plan", "tp2").out


def test_train_evaluate_resume_and_export(dscc):  # noqa: F811
    evaluating = ("--eval-every", 1, "--eval-rows", 4)
    dscc("train", TINY, "--plan", "tp2", *SHORT, *evaluating, "--out", "whole")
    dscc("train", TINY, "--plan", "dp2zero3", *SHORT, *evaluating, "--out", "parts", "--steps", 1)
    dscc("train", TINY, "--plan", "dp2zero1", *SHORT, *evaluating, "--out", "parts", "--resume")
    for key in ("loss", "eval_loss", "grad_norm"):
        assert metrics("parts", key) == pytest.approx(metrics("whole", key), rel=1e-4)
    dscc("export", "parts", "-o", "exported")
    assert load_file("exported/model.safetensors")["embed.weight"].shape == (23, 16)

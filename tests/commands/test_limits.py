"""A size that can only be a mistake is refused before any work, and an export goes on beside a run."""

import json
import shutil
from pathlib import Path

import pytest

from dscc.runtime.checkpoint.export import export
from tests.commands.test_cli import SHORT, TESTS, TINY, dscc  # noqa: F401

pytestmark = pytest.mark.quick

# ruff: noqa: F811


@pytest.mark.parametrize("flag", ["--batch", "--micro-batch", "--seq-len", "--eval-rows"])
def test_a_billion_is_refused(dscc, flag):
    assert f"Invalid value for '{flag}'" in dscc("train", TINY, "--plan", "tp1", flag, 10**9, status=2).err


def test_also_in_a_config(dscc):
    Path("config.json").write_text(json.dumps({"train_batch_size": 10**9}))
    assert "the limit is" in dscc("train", TINY, "--plan", "tp1", "--ds-config", "config.json", status=2).err


def test_a_million_layers_are_refused(dscc, monkeypatch):
    monkeypatch.setattr("dscc.runtime.spec.limits.PARAMETERS", 500)
    assert "more than 500 parameter" in dscc("compile", TINY, "--plan", "tp1", "--arg", "depth=1000000", status=2).err
    folder = TESTS / "fixtures" / "version-1" / "programs" / "pipeline" / "step-1" / "model"
    deep = "--arg", "num_hidden_layers=1000000"
    assert "1,000,000 layers" in dscc("compile", folder, "--plan", "tp1", *deep, status=2).err


def test_a_deeply_nested_argument_is_refused(dscc):
    nested = "depth=" + "[" * 5000 + "]" * 5000
    assert "nested more than" in dscc("compile", TINY, "--plan", "tp1", "--arg", nested, status=2).err


@pytest.mark.usefixtures("ranks")
def test_an_export_takes_the_newer_checkpoint_if_its_own_is_pruned(dscc, monkeypatch):
    dscc("train", TINY, "--plan", "tp1", *SHORT, "--save-every", 1, "--keep", 2, "--out", "run")
    Path("run/step-3").rename("later")

    def while_the_run_saves(checkpoint, *args, original=export.write_export, **options):
        if Path("later").exists():
            Path("later").rename("run/step-3")
            shutil.rmtree(checkpoint)
        return original(checkpoint, *args, **options)

    monkeypatch.setattr(export, "write_export", while_the_run_saves)
    assert "wrote step 3" in dscc("export", "run", "-o", "exported").out

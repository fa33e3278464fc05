"""Removing or replacing a checkpoint leaves alone whatever its save did not write."""

import os
import shutil
from unittest.mock import patch

import pytest

from dscc.commands.export import run as export
from dscc.runtime.checkpoint.format import folder as folders
from dscc.runtime.spec.errors import DsccError
from tests.runtime.checkpoint.test_export_files import contents
from tests.runtime.program.test_saved_programs import FIXTURES

pytestmark = pytest.mark.quick

CHECKPOINT = FIXTURES / "version-1" / "programs" / "flex" / "step-1"
OWN = {"notes.txt": b"good", "model/card.md": b"mine", "scores/a.json": b"1"}


def save(run, step, keep=None):
    folders.begin(run, step)
    shutil.copytree(CHECKPOINT, folders.draft_of(run, step), dirs_exist_ok=True)
    folders.publish(run, step)
    if keep:
        folders.prune(run, step, keep)


@pytest.fixture
def step(tmp_path):
    save(tmp_path, 3)
    for name, content in OWN.items():
        (tmp_path / "step-3" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "step-3" / name).write_bytes(content)
    return tmp_path / "step-3"


def test_pruning_leaves_an_export_and_the_users_files(tmp_path, step):
    export.run(tmp_path, step / "hf", None, False)
    exported = {f"hf/{name}": content for name, content in contents(step / "hf").items()}
    save(tmp_path, 4, keep=1)
    assert contents(step) == OWN | exported and exported
    save(tmp_path, 5, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["step-3", "step-5"]
    shutil.rmtree(tmp_path / "step-5")
    assert folders.newest(tmp_path) is None


def test_saving_a_step_again_leaves_them(tmp_path, step):
    save(tmp_path, 3)
    assert contents(step) == OWN | contents(CHECKPOINT) and os.listdir(tmp_path) == ["step-3"]


def test_a_file_whose_name_the_new_checkpoint_needs_is_kept(tmp_path, step):
    folders.begin(tmp_path, 3)
    (shutil.copytree(CHECKPOINT, folders.draft_of(tmp_path, 3), dirs_exist_ok=True) / "model/card.md").write_text("new")
    folders.publish(tmp_path, 3)
    assert [(step / "model" / name).read_text() for name in ("card.md", "card.md.kept")] == ["new", "mine"]


@pytest.mark.parametrize("next_step", [3, 4])
@pytest.mark.parametrize(("call", "count"), [*(("rename", n) for n in range(3)), ("unlink", 0), ("unlink", 6)])
def test_they_outlive_a_kill(tmp_path, step, next_step, call, count):
    left, real = iter(range(count, -1, -1)), getattr(os, call)

    def dying(*args, **options):
        if not next(left):
            raise KeyboardInterrupt
        real(*args, **options)

    with patch(f"os.{call}", dying), pytest.raises(KeyboardInterrupt):
        save(tmp_path, next_step, keep=1)
    save(tmp_path, 5, keep=1)
    assert contents(step) == OWN and sorted(os.listdir(tmp_path)) == ["step-3", "step-5"]


def test_a_folder_with_anothers_index_is_neither_pruned_nor_replaced(tmp_path):
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-1" / "index.json").write_text("{}")
    save(tmp_path, 2, keep=1)
    with pytest.raises(DsccError, match="is in the way"):
        save(tmp_path, 1)
    assert contents(tmp_path / "step-1") == {"index.json": b"{}"}

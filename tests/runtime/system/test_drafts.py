"""Publishing a draft, interrupted at each of its steps."""

import os
from contextlib import suppress
from itertools import count
from unittest.mock import patch

import pytest

from dscc.runtime.system import drafts

pytestmark = pytest.mark.quick

OLD = {"manifest": "old", "code": "old", "gone/deep": "old"}
NEW = {"manifest": "new", "code": "new", "added/deep": "new"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {name: (folder / name).read_text() for name in drafts.files_in(folder)}


def test_a_draft_starts_empty_and_is_discarded_after_an_error(tmp_path):
    fill(tmp_path / "draft", OLD)
    with pytest.raises(ZeroDivisionError), drafts.drafting(tmp_path / "draft") as draft:
        assert os.listdir(draft) == []
        fill(draft, NEW)
        raise ZeroDivisionError
    assert os.listdir(tmp_path) == []


def test_all_of_a_draft_is_on_the_disk_before_it_has_its_name(tmp_path):
    draft, target = fill(tmp_path / "draft", NEW), fill(tmp_path / "target", OLD)
    expected = {path.stat().st_ino: OLD for path in (draft, *draft.rglob("*"))} | {tmp_path.stat().st_ino: NEW}
    seen = {}
    with patch("os.fsync", lambda descriptor: seen.update({os.fstat(descriptor).st_ino: contents(target)})):
        drafts.publish(draft, target, aside=tmp_path / "aside")
    assert seen == expected
    assert contents(tmp_path / "aside") == OLD


@pytest.mark.parametrize("call", ["unlink", "rename"])
@pytest.mark.parametrize("survived", range(4))
def test_a_mix_of_old_and_new_files_lacks_the_required_one(tmp_path, call, survived):
    draft, folder = fill(tmp_path / "draft", NEW), fill(tmp_path / "folder", OLD | {"notes": "mine"})
    real, calls = getattr(os, call), count()

    def dying(*args):
        if next(calls) == survived:
            raise KeyboardInterrupt
        real(*args)

    with patch(f"os.{call}", dying), suppress(KeyboardInterrupt):
        drafts.publish_into(draft, folder, OLD, is_required=lambda name: name == "manifest")
    found = contents(folder)
    assert found.pop("notes") == "mine"
    assert found in (OLD, NEW) or "manifest" not in found
    if survived == len(NEW):
        assert found == NEW and not (folder / "gone").exists()

"""Of a folder, the files are read that a person would expect. The others are named, and doubt is refused."""

import gzip
import json
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from dscc.runtime.data.reading.records import find
from dscc.runtime.data.store.segments import Cursor, segments
from dscc.runtime.spec.errors import DsccError
from tests.runtime.data.test_data_files import in_a_folder, read, write  # noqa: F401

pytestmark = pytest.mark.quick

FOLDER = "my data [v2]"


def fill(names):
    """Each file holds its own name as its one text."""
    for name in names.split():
        path, row = f"{FOLDER}/{name}", {"text": name}
        forms = {".jsonl": json.dumps(row), ".json": json.dumps([row]), ".csv": f"text\n{name}", ".png": b"\x89PNG\0"}
        suffix = Path(name.removesuffix(".gz")).suffix.lower()
        content = "" if "empty" in name else forms.get(suffix, name)
        write(path, gzip.compress(content.encode()) if name.endswith(".gz") else content)
        if suffix == ".parquet":
            parquet.write_table(pyarrow.Table.from_pylist([row]), path)


def texts(spelling, **options):
    return " ".join(x if isinstance(x, str) else x["text"] for x in read(spelling, **options))


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ("a.txt the_turing_test.txt", ""),
        ("dev-notes.txt night_train.txt notes.txt test-notes.txt", ""),
        ("a.txt b.md c.TXT chapter d/e.txt.gz", "README.md LICENSE.txt cover.png make.py metadata.csv"),
        ("data.jsonl", "LICENSE.txt LICENSE-MIT notes.md config.json data.jsonl.bak data.xlsx"),
        ("shard_00.jsonl shard_01.jsonl", "val.jsonl held_out.jsonl testset.jsonl"),
        ("a.jsonl b.parquet c.CSV d.json", ".hidden.jsonl ~$c.csv"),
        ("a.jsonl", "empty.jsonl empty.txt empty.jsonl.gz"),
        ("Train.jsonl", "TEST.jsonl dev_set.jsonl my_eval.jsonl"),
        ("wiki.train.txt", "wiki.test.txt wiki.valid.txt"),
        ("alpaca.json", "alpacaTest.json"),
        ("train/a.txt train/test.txt", "test/b.txt"),
        ("data/shard-00000-of-00001.parquet", "val.jsonl"),
        ("gsm8k_test.jsonl", ""),
        ("val-0.jsonl val-1.jsonl", "README.md val-2.zip"),
        ("a.txt the_turing_test.txt", "train.py"),
        ("a.txt", "wiki.train.zip wiki.valid.txt"),
        ("metadata.jsonl", "a.png"),
    ],
)
def test_a_folders_data_is_read_and_every_file_is_named(wanted, others):
    fill(f"{wanted} {others}")
    assert texts(FOLDER) == wanted
    reading, *skipping = find(FOLDER).notes
    assert reading.endswith(f"reading {', '.join(wanted.split())}")
    named = [name for note in skipping for name in note.split("not reading ")[1].split(": ")[0].split(", ")]
    assert sorted(named) == sorted(others.split())


@pytest.mark.parametrize(
    ("likeliest", "others", "message"),
    [
        ("train.jsonl", "extra.jsonl", "extra.jsonl for none"),
        ("a.jsonl", "unit_test_ideas.jsonl", "may be meant for evaluation"),
        ("training/train.jsonl", "training/val.jsonl", "may be meant for evaluation"),
        ("train/a.jsonl", "train/val.jsonl", "may be meant for evaluation"),
        ("train/train.txt", "train/val.txt", "may be meant for evaluation"),
        ("a.jsonl", "a.parquet", "a.parquet may be a copy of a.jsonl"),
        ("a.txt", "a.txt.gz", "may be a copy"),
        ("data.jsonl", "notes.txt", "prose in notes.txt, and there are rows in data.jsonl"),
    ],
)
def test_an_ambiguous_folder_is_refused_with_ways_out_that_work(likeliest, others, message):
    fill(f"{likeliest} {others}")
    with pytest.raises(DsccError, match=message) as refusal:
        find(FOLDER)
    assert sorted(texts(f"{FOLDER}@all").split()) == sorted([likeliest, others])
    assert texts((f"{FOLDER}/{others}", f"{FOLDER}/{likeliest}")) == f"{others} {likeliest}"
    assert "@train" not in str(refusal.value) or texts(f"{FOLDER}@train") == likeliest
    assert texts(FOLDER, resumed=True) == likeliest


@pytest.mark.parametrize(
    ("held_out", "unread", "message"),
    [
        ("val.jsonl", "train.jsonl", r"named for training is not read: train.jsonl \(empty\)"),
        ("val.jsonl", "train/", "named for training is not read: train "),
        ("val.jsonl", "train/a.pkl", "named for training is not read: train/a.pkl"),
        ("val.jsonl", "train.md", "named for training is not read: train.md"),
        ("val.jsonl", "shard_00.jsonl", "may be for training is not read: shard_00.jsonl"),
        ("val.jsonl", "data.zip", "may be for training is not read: data.zip"),
        ("dev-notes.jsonl val.jsonl", "", "not named as shards of one split"),
        ("wiki.valid.txt", "wiki.train.txt", "named for training is not read: wiki.train.txt"),
        ("wiki.valid.txt", "wiki.txt", "may be for training is not read: wiki.txt"),
        ("my_val.txt", "train.txt", "named for training is not read: train.txt"),
        ("training/val.jsonl", "training/train.jsonl", "named for training is not read: training/train.jsonl"),
    ],
)
def test_held_out_files_do_not_stand_in_for_training_data(held_out, unread, message):
    fill(held_out)
    if unread.endswith("/"):
        Path(FOLDER, unread).mkdir()
    elif unread:
        write(f"{FOLDER}/{unread}", "")
    with pytest.raises(DsccError, match=message) as refusal:
        find(FOLDER)
    way_out = str(refusal.value).rpartition("write ")[2]
    assert texts(way_out) == texts(FOLDER, resumed=True) == held_out


def test_a_run_that_began_on_an_archive_does_not_go_on_with_the_held_out_file():
    fill("train.zip val.jsonl")
    for resumed in (False, True):
        with pytest.raises(DsccError, match=r"(?s)val.jsonl may be held out.*train.zip.*unpacked"):
            find(FOLDER, resumed=resumed)
    fill("train.jsonl")
    assert texts(FOLDER) == "train.jsonl"


def test_nor_do_held_out_twins_or_the_only_split_of_a_card():
    fill("wiki.valid.txt wiki.test.txt")
    with pytest.raises(DsccError, match="no split train"):
        find(FOLDER)
    write(
        f"{FOLDER}/README.md", "---\nconfigs:\n- config_name: a\n  data_files: [{split: test, path: '*.test.*'}]\n---"
    )
    assert texts(FOLDER) == "wiki.test.txt"
    fill("train.txt")
    with pytest.raises(DsccError, match=r"does not list train\.txt"):
        find(FOLDER)
    assert texts(f"{FOLDER}@test") == texts(FOLDER, resumed=True) == "wiki.test.txt"


def test_a_stray_file_that_cannot_be_read_stops_a_new_run_alone():
    fill("a.jsonl")
    for name, content, message in (("b.json", '{\n"good": 1\n}', "one JSON object"), ("c.csv", b"\xe9", "not UTF-8")):
        write(f"{FOLDER}/{name}", content)
        with pytest.raises(DsccError, match=message):
            find(FOLDER)
        assert texts(FOLDER, resumed=True) == "a.jsonl"


def test_a_split_is_chosen_by_name_and_held_out_ones_are_no_default():
    fill("val.jsonl test.jsonl")
    assert texts(f"{FOLDER}@validation") == "val.jsonl"
    with pytest.raises(DsccError, match=r"(?s)no split train.*test, validation"):
        find(FOLDER)


def test_links_are_followed_once_and_a_broken_one_is_missing_data():
    fill("a.txt"), write("elsewhere/b.txt", "b")
    Path(FOLDER, "more").symlink_to("../elsewhere"), Path(FOLDER, "round").symlink_to(".")
    assert texts(FOLDER) == "a.txt b"
    Path(FOLDER, "c.txt").symlink_to("gone")
    with pytest.raises(DsccError, match=r"c\.txt does not exist"):
        find(FOLDER)


CARD = """---
configs:
- config_name: nested
  default: true
  field: rows
  data_files:
  - {split: train, path: "nested/test*"}
  - {split: test, path: other.json}
- config_name: bare
  data_files: bare.csv
  column_names: [id, text]
- config_name: inner
  data_dir: inner
- config_name: gone
  data_files: gone.csv
---
# A card
"""


def test_a_data_card_is_obeyed():
    fill("inner/a.jsonl inner/test.jsonl")
    write(f"{FOLDER}/README.md", "\ufeff" + CARD.replace("\n", "\r\n"))
    write(f"{FOLDER}/nested/test.json", json.dumps({"version": 1.5, "rows": [{"text": "a"}, {"text": "b"}]}, indent=1))
    write(f"{FOLDER}/other.json", json.dumps({"data": []})), write(f"{FOLDER}/bare.csv", "1,NA\n2,c\n")
    assert [texts(FOLDER + config) for config in ("", ":bare", ":inner")] == ["a b", "NA c", "inner/a.jsonl"]
    for ending, message in (("@test", "under rows, and it has no such"), (":gone", "gone.csv"), (":x", "no config x")):
        with pytest.raises(DsccError, match=message):
            texts(FOLDER + ending)


def test_the_stamp_follows_the_files_that_are_read():
    fill("a.txt b.txt")
    stamps = [find(FOLDER).stamp(), find((f"{FOLDER}/b.txt", f"{FOLDER}/a.txt")).stamp()]
    fill("README.md")
    assert find(FOLDER).stamp() == stamps[0]
    fill("c.txt")
    stamps += [find(FOLDER).stamp(), find((f"{FOLDER}/a.txt", f"{FOLDER}/b.txt")).stamp()]
    assert len(set(map(json.dumps, stamps))) == 4


def test_one_of_several_files_may_not_be_empty():
    with pytest.raises(DsccError, match=r"b\.csv is empty"):
        next(segments(find((write("a.txt", "a"), write("b.csv", "text\n"))), Cursor(), interleaved=False))

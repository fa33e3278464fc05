"""With no option given, a model learns the next token from all of its data, or the data is refused."""

import gzip
import json
import os
import pickle
import stat
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.errors import RevisionResolutionError

import dscc
from dscc.commands.feed import open_data, own_data, with_tokenizer
from dscc.runtime.data.encoding.cache import cache_folder
from dscc.runtime.data.reading import hub_sets
from dscc.runtime.data.reading.records import anchored
from dscc.runtime.spec.errors import DsccError
from tests.runtime.data.test_data import (
    CAUSAL,
    LETTERS,
    SHIFTED,
    TINY,
    X,
    all_tokens,
    every_row,
    in_a_folder,  # noqa: F401
    lines,
    opened,
    saved_tokenizer,
    write,
)

SHIFTS = "LM.loss = lambda self, x, labels: F.cross_entropy(x[:, :-1].flatten(0, 1), labels[:, 1:].flatten())"


def tiny_with(*code):
    return dscc.compile(write("\n".join([TINY.read_text(), *code, ""]), "net.py"), plan="tp1", args={"depth": 1})


def own_rows(items, *code):
    program = tiny_with(*code, "t = torch.tensor", f"def dataset():\n    return {items}")
    data = own_data(program, None, 0, usual_length=8)
    return every_row(replace(data, batches=pickle.loads(pickle.dumps(data.batches))))


@pytest.mark.parametrize("form", ["({}, {})", "dict(input_ids={}, labels={})"])
def test_pairs_of_tensors_teach_the_next_token_whoever_shifts(form):
    following, own = (f"[{form.format('t([1, 2, 3])', labels)}]" for labels in ("t([-100, 3, 4])", "t([-100, 2, 3])"))
    assert own_rows(following, SHIFTS) == [{"input_ids": [1, 2, 3, 4], "labels": [X, X, 3, 4]}]
    assert own_rows(own, SHIFTS) == [{"input_ids": [1, 2, 3], "labels": [X, 2, 3]}]
    assert own_rows(following) == [{"input_ids": [1, 2, 3], "labels": [X, 3, 4]}]
    assert own_rows(own) == [{"input_ids": [1, 2], "labels": [2, 3]}]


def test_pairs_at_the_models_limit_keep_their_length_and_other_tasks_their_labels():
    pairs = "[(t([1, 2, 3]), t([2, 3, 4]))]"
    assert own_rows(pairs, SHIFTS, "LM.block_size = 3") == [{"input_ids": [1, 2, 3], "labels": [X, 2, 3]}]
    assert own_rows("[(t([1, 0, 3]), t([1, 2, 3]))]") == [{"input_ids": [1, 0, 3], "labels": [1, 2, 3]}]
    with pytest.raises(DsccError, match="and some the next tokens"):
        own_rows(f"{pairs} + [(t([1, 2, 3]), t([1, 2, 3]))]", SHIFTS)


def test_a_files_next_tokens_are_not_shifted_twice_for_one_odd_label():
    file = lines({"input_ids": [1, 2, 3, 4, 5], "labels": [2, 3, 9, 5, 6]})
    assert every_row(opened(file, SHIFTED, 8)) == [{"idx": [1, 2, 3, 4, 5], "targets": [2, 3, 9, 5, 6]}]


def test_data_is_refused_where_the_next_token_would_not_be_learnt():
    program = tiny_with(SHIFTS.replace(":-1", ":-2").replace("1:]", "2:]"))
    assert open_data(program, None, 4, 0, usual_length=8).length == 4
    for spelling in (lines({"input_ids": list(range(20))}), "arange"):
        with pytest.raises(DsccError, match=r"(?s)cannot tell how to label.*dataset\(\)"):
            open_data(program, spelling, 4, 0, usual_length=8)
    with pytest.raises(DsccError, match="would learn to copy"):
        opened(write(LETTERS), replace(CAUSAL, causal=False))


def test_a_shift_that_format_1_guessed_wrongly_is_put_right():
    tiny_with(SHIFTS).save("build")
    entries = json.loads(Path("build/manifest.json").read_text())
    old = {key: entries["recipe"]["tokens"][key] for key in ("ids", "labels", "ones", "vocab", "max_length", "ignored")}
    entries["version"], entries["recipe"]["tokens"] = 1, old | {"shift": True}
    Path("build/manifest.json").write_text(json.dumps(entries))
    data = open_data(dscc.load("build"), lines({"input_ids": [1, 2, 3, 4]}), 3, 0, usual_length=8)
    assert every_row(data) == [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]


def examples(*lengths):
    return lines(*({"input_ids": [1] * length, "loss_mask": [0] * (length - 1) + [1]} for length in lengths))


def test_without_a_length_an_example_is_cut_only_at_the_models_limit():
    data = opened(examples(3, 500), replace(CAUSAL, max_length=None), None)
    assert (data.length, data.limit, data.notes) == (500, None, ())
    assert [row["labels"].index(1) for row in every_row(data)] == [2, 499]
    data = opened(lines({"input_ids": [1] * 120, "labels": [1] * 120}), CAUSAL, None)
    assert data.length == 99 and "the model's limit" in data.notes[0]
    assert opened(write(LETTERS), CAUSAL, None).length == 8


def test_a_step_is_padded_for_its_own_examples_under_every_plan():
    file = examples(3, 4, 5, 6, 7, 8, 11, 90)
    batches = opened(file, CAUSAL, None).batches
    for position in range(0, 16, 2):
        whole = batches.take(position, 2)
        longest = int(whole["attention_mask"].sum(1).max())
        assert whole["labels"].size(1) == longest
        assert batches.amount(position, 2) == (2, whole["attention_mask"].sum())
        shares = [next(batches.share(position, 2, dp_rank=rank, dp_size=2, rows=1)) for rank in (0, 1)]
        assert torch.equal(torch.cat([share["labels"] for share in shares]), whole["labels"])
    cut = opened(file, CAUSAL, 20).batches
    assert {cut.take(position, 1)["labels"].size(1) for position in range(7)} == {3, 4, 5, 6, 7, 8, 11}


ROWS = "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(["ab", "cd"]))


@pytest.mark.parametrize(
    "name", ["a.jl", "a.jsonl.txt", "a.jsonlines", "a.txt", "a", "a.jsonl.1", "a.gz", "a.JSONL", "folder/a.txt"]
)
def test_rows_are_read_as_rows_under_any_name(name):
    for text in (ROWS, "\ufeff\n" + ROWS, json.dumps([json.loads(row) for row in ROWS.splitlines()], indent=1)):
        write(gzip.compress(text.encode()) if name.endswith(".gz") else text, name)
        assert bytes(all_tokens(name.partition("/")[0])) == b"ab\ncd\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "# dumped today\n" + ROWS, "line 1 of a.txt is not JSON"),
        ("a.txt", ROWS.replace('"', "'"), "is not JSON"),
        ("a.txt", json.dumps({"data": [{"text": "ab"}]}, indent=1), "is not JSON"),
        ("a.txt", "[1, 2, 3]\n[4, 5, 6]\n", "row 1 of a.txt is a value of type int"),
        ("a.jsonl", json.dumps(ROWS.splitlines()[0]), "has not been parsed"),
        ("a.jsonl", json.dumps({"raw": ROWS.splitlines()[0]}), "has not been parsed"),
        ("a", "id\tsome text\n1\ta, b\n2\tc\n", "its columns are id, some text"),
        ("a.yaml", "- text: ab\n- text: cd\n", "holds records"),
    ],
)
def test_rows_that_are_not_read_are_refused(name, content, message):
    with pytest.raises(DsccError, match=message):
        opened(write(content, name))


@pytest.mark.parametrize(
    "text",
    ["[1] A note.\n", "{ so } it goes\n", "Well, yes\nOh, no\n", "a,b\n" * 9, f"It reads\nrows\nsuch as\n{ROWS}"],
)
def test_prose_stays_prose(text):
    assert bytes(all_tokens(write(text))).decode() == text


def test_the_lines_of_a_json_file_are_no_texts_of_a_data_set():
    write(ROWS, "rows.jsonl")
    program = tiny_with("def dataset():\n    return open('rows.jsonl').readlines()")
    with pytest.raises(DsccError, match="has not been parsed"):
        own_data(program, None, 0, usual_length=8)


def test_a_batch_may_have_positions_segments_and_masks_of_any_dtype():
    sizes = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    ids = torch.arange(12).view(2, 6)
    example = {
        "input_ids": ids,
        "labels": ids + 1,
        "position_ids": torch.arange(2, 8).expand(2, 6),
        "token_type_ids": ids % 2,
        "attention_mask": torch.ones(2, 1, 6, 6, dtype=torch.bool).tril(),
        "loss_mask": torch.ones(2, 6),
    }

    def loss(output, batch):
        losses = torch.nn.functional.cross_entropy(output.logits.mT, batch["labels"], reduction="none")
        return (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum()

    dscc.compile(model, plan="tp1", example=example, loss=loss).save("build")
    program, file = dscc.load("build"), lines({"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]})
    data = open_data(program, file, None, 0, usual_length=8)
    assert program.find(data.batches.take(0, 2), training=True)
    mask = [[[True, False], [True, True]]]
    assert every_row(data) == [
        {"input_ids": [5, 6], "labels": [0, 7], "loss_mask": [0.0, 1.0]}
        | {"position_ids": [2, 3], "token_type_ids": [0, 0], "attention_mask": mask}
    ]


def test_text_becomes_bytes_only_for_a_vocabulary_of_bytes_or_on_request():
    write(LETTERS)
    with pytest.raises(DsccError, match=r"(?s)vocabulary of 300 is not one of bytes.*--tokenizer"):
        opened("data.txt", tokenizer=None)
    unasked = opened("data.txt", replace(CAUSAL, vocab=256), tokenizer=None)
    assert opened("data.txt", tokenizer="bytes").batches.rows.identity == unasked.batches.rows.identity
    assert every_row(opened(lines({"input_ids": [1, 2, 3, 4]}), tokenizer=None))[0]["input_ids"] == [1, 2, 3, 4]


@pytest.fixture
def hub(monkeypatch):
    """The commit of each revision. The files of a commit are in the folder of that name."""
    refs, load_builder, load_tokenizer = {}, datasets.load_dataset_builder, transformers.AutoTokenizer.from_pretrained

    def resolve(name, *, revision=None, repo_type=None):
        if revision not in (None, *refs, *refs.values()):
            raise RevisionResolutionError("there is no such revision")
        return SimpleNamespace(resolved=refs.get(revision or "main", revision))

    def builder(name, config, *, revision, **options):
        return load_builder(revision, config, **options)

    monkeypatch.setattr(huggingface_hub, "resolve_revision", resolve)
    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda name, revision, **_: load_tokenizer(revision or name)
    )
    yield refs
    hub_sets.pinned.cache_clear()


def test_a_chosen_tokenizer_is_checked_and_pinned(hub):
    program, commit = tiny_with(), "c" * 40
    saved_tokenizer().save_pretrained(commit)
    hub["v1"] = commit
    chosen = {"bytes": "bytes", "tokenizer": str(Path("tokenizer").resolve()), "owner/name@v1": f"owner/name@{commit}"}
    for text, expected in chosen.items():
        assert with_tokenizer(program, text).manifest.recipe.tokenizer == expected
    for text in ("", "./absent", "net.py", "owner/name@v2", "."):
        with pytest.raises(DsccError, match="tokenizer"):
            with_tokenizer(program, text)


def test_a_hub_data_set_is_read_and_cached_at_one_commit(hub):
    old, new = "a" * 40, "b" * 40
    for commit, split in ((old, "train"), (old, "test"), (new, "train"), (new, "test")):
        lines({"text": f"{split} {commit[0]}"}, name=f"{commit}/{split}.jsonl")

    def text(spelling):
        return bytes(all_tokens(spelling)).decode().strip()

    hub.update(main=old, v1=old, test=old)
    assert text("owner/set") == "train a"
    hub["main"] = new
    assert (text("owner/set"), anchored("owner/set")) == ("train a", f"owner/set@{old}")
    hub_sets.pinned.cache_clear()  # As in a later run.
    assert (text("owner/set"), text(f"owner/set@{old}"), text("owner/set@v1")) == ("train b", "train a", "train a")
    assert (text("owner/set@test"), text("owner/set@v1@test")) == ("test b", "test a")
    assert text(stored := anchored("owner/set@v1:default@test")) == "test a" and old in stored
    with pytest.raises(DsccError, match="no split v2"):
        text("owner/set@v2")


def test_cached_tokens_are_their_owners_alone(tmp_path):
    older = cache_folder() / ("0" * 32)
    older.mkdir(parents=True)
    for name in ("ids", "index.json"):
        (older / name).write_text("{}")
    (cache_folder() / "notes.txt").write_text("the user's own")
    datasets.Dataset.from_list([{"text": LETTERS}]).to_parquet("folder/train.parquet")
    umask = os.umask(0)
    try:
        opened(examples(3)), opened("folder")
    finally:
        os.umask(umask)
    entries = [path for folder in cache_folder().glob("*/") for path in (folder, *folder.iterdir())]
    assert len(entries) > 12
    assert {stat.S_IMODE(path.stat().st_mode) for path in entries} == {0o600, 0o700}
    assert (cache_folder() / "notes.txt").stat().st_mode & stat.S_IROTH
    assert not [path for path in (tmp_path / "datasets").rglob("*") if path.is_file() and path.stat().st_size]

"""Rows: their values, their order, their cache, and the data that is refused."""

import gzip
import json
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

import dscc
from dscc.commands.feed import open_data, own_data
from dscc.compiler.capture.example import infer_example, token_format
from dscc.runtime.data.batches import micro_batches
from dscc.runtime.data.encoding.cache import cached
from dscc.runtime.data.encoding.encode import Encoder
from dscc.runtime.data.reading import records
from dscc.runtime.data.reading.choices import Reading
from dscc.runtime.data.shuffle import shuffled
from dscc.runtime.data.store.corpus import Corpus
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.token_format import TokenFormat
from tests.support.paths import MODELS

pytestmark = pytest.mark.quick

CAUSAL = TokenFormat(ids="input_ids", labels="labels", ones=("attention_mask",), shift=False, vocab=300, max_length=99)
SHIFTED = TokenFormat(ids="idx", labels="targets", ones=(), shift=True, vocab=256, max_length=None)
LETTERS = "abcdefghijklmnopqrstuvwxyz"
TINY = MODELS / "tiny.py"
X = -100


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("DSCC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def write(content, name="data.txt"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def lines(*rows, name="data.jsonl"):
    return write("".join(json.dumps(row) + "\n" for row in rows), name)


def opened(spelling, format=CAUSAL, length=4, *, seed=0, tokenizer="bytes", pack=False, **reading):
    """The data of a program, of which only the recipe matters here."""
    recipe = SimpleNamespace(tokens=format, tokenizer=tokenizer, origin=None)
    program = SimpleNamespace(manifest=SimpleNamespace(recipe=recipe, model="LM"), source="")
    return open_data(program, spelling, length, seed, usual_length=8, pack=pack, reading=Reading(**reading))


def every_row(data):
    rows = data.batches.rows
    return [{key: x.tolist() for key, x in rows.row(index, 0).items()} for index in range(rows.count)]


def as_text(tokens):
    return [bytes(row).decode() for row in tokens.tolist()]


def all_tokens(spelling, tokenizer="bytes"):
    corpus = Corpus.of(records.find(spelling), Encoder(tokenizer, 300)).documents()
    return corpus.stream(0, corpus.tokens).tolist()


def saved_tokenizer(template=None):
    """Bytes, with merges across a space so that a text cut at the wrong place gets other tokens."""
    vocabulary = {
        piece: index for index, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "ab"])
    }
    backend = Tokenizer(models.BPE(vocabulary, [("Ġ", "a"), ("a", "b")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)
    tokenizer.save_pretrained("tokenizer")
    return tokenizer


def test_labels_equal_the_ids_and_do_not_share_their_memory():
    batch = opened("random", replace(CAUSAL, vocab=5), 32).batches.batch(0, 4)
    assert torch.equal(batch["labels"], batch["input_ids"])
    assert torch.equal(batch["attention_mask"], torch.ones(4, 32, dtype=torch.long))
    batch["labels"].fill_(X)
    assert batch["input_ids"].unique().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("kind", "stride"), [("arange", 1), ("repeat", 0)])
def test_synthetic_rows_can_be_learnt(kind, stride):
    batch = opened(kind, replace(SHIFTED, vocab=7), 9).batches.batch(0, 20)
    assert torch.equal(batch["targets"], (batch["idx"] + stride) % 7)
    assert batch["idx"][:, 0].unique().numel() > 3


@given(st.integers(1, 300), st.integers(0, 2**32))
@settings(max_examples=30, deadline=None)
def test_a_shuffle_is_a_permutation(count, seed):
    assert sorted(shuffled(index, count, seed) for index in range(count)) == list(range(count))


def test_a_shuffle_puts_a_row_anywhere_alike():
    counts = torch.tensor([shuffled(0, 5, seed) for seed in range(2000)]).bincount()
    assert (counts - 400).abs().max() < 70


@pytest.mark.parametrize("kind", ["random", "data.txt"])
def test_the_order_depends_only_on_the_seed(kind):
    write(LETTERS)
    state, batches = torch.get_rng_state(), opened(kind, SHIFTED, 2).batches
    whole = batches.take(0, 24)["idx"]
    assert torch.equal(pickle.loads(pickle.dumps(batches)).batch(2, 8)["idx"], whole[16:])
    for dp, rows in [(1, 4), (2, 3), (3, 1)]:
        shares = (batches.share(12, 12, dp_rank=rank, dp_size=dp, rows=rows) for rank in range(dp))
        assert torch.equal(torch.cat([micro["idx"] for share in shares for micro in share]), whole[12:])
    assert not torch.equal(opened(kind, SHIFTED, 2, seed=1).batches.take(0, 24)["idx"], whole)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_epoch_has_every_row_once_in_a_new_order():
    rows = as_text(opened(write(LETTERS[:24]), length=3).batches.take(0, 16)["input_ids"])
    assert sorted(rows[:8]) == sorted(rows[8:]) == ["abc", "def", "ghi", "jkl", "mno", "pqr", "stu", "vwx"]
    assert rows[:8] != rows[8:]


def test_held_out_rows_are_never_trained_on_and_each_is_evaluated_once():
    seen = []
    for seed in (0, 1):
        batches = replace(opened(write(LETTERS), length=2, seed=seed).batches, held_out=5)
        shares = (batches.held_out_share(dp_rank=rank, dp_size=2, rows=2) for rank in (0, 1))
        seen.append([row for share in shares for micro in share for row in as_text(micro["input_ids"])])
        trained = set(as_text(batches.take(0, 40)["input_ids"]))
        assert "".join(sorted([*trained, *seen[-1]])) == LETTERS
    assert seen[0] == seen[1]


def test_the_rows_and_their_order_are_those_that_the_first_release_stored():
    batches = opened(write(LETTERS), length=2, seed=5).batches
    assert batches.rows.identity == "73271b17f04c1779685faa199466d46dd80d8444b60e70c7dafd504fd7caf2e1"
    for held_out, firsts in ((0, "souymgiowucg"), (3, "yimsiqugmawc")):
        assert as_text(replace(batches, held_out=held_out).take(7, 12)["input_ids"].T)[0] == firsts


def test_shifted_targets_cover_every_token_but_the_first():
    batch = opened(write("abcdefg"), SHIFTED, 3).batches.batch(0, 2)
    assert sorted(zip(as_text(batch["idx"]), as_text(batch["targets"]), strict=True)) == [
        ("abc", "bcd"),
        ("def", "efg"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_read_alike(encoding, newline):
    text, rows = f"café{newline}b{newline}", f'{{"text": "café"}}{newline * 2}{{"text": "b"}}'
    for file in (write(text.encode(encoding)), write(rows.encode(encoding), "data.jsonl")):
        assert bytes(all_tokens(file)).decode() == "café\nb\n"


def test_every_form_of_a_data_set_gives_the_same_tokens():
    tokenizer, rows = saved_tokenizer(), [{"id": 1, "text": "a b"}, {"id": 2, "text": ""}, {"id": 3, "text": "ab é"}]
    table, other = datasets.Dataset.from_list(rows), datasets.Dataset.from_list([{"id": 4, "text": "other"}])
    table.to_parquet("one [1].parquet")
    table.save_to_disk("arrow")
    datasets.DatasetDict(train=other, test=table).save_to_disk("splits")
    other.to_parquet("repository/data/train-00000-of-00001.parquet")
    table.to_parquet("repository/data/validation-00000-of-00001.parquet")
    lines(*rows[:2], name="shards/a.jsonl"), lines(*rows[2:], name="shards/b.jsonl")
    write("a b", "texts/a.txt"), write("ab é", "texts/b.txt")
    spellings = [
        *(lines(*rows), write(json.dumps(rows, indent=1), "list.json"), "shards", "texts"),
        write(gzip.compress(Path("data.jsonl").read_bytes()), "data.jsonl.gz"),
        lines({"line": "a b"}, {"line": None}, {"line": "ab é"}, name="lone.jsonl"),
        *("one [1].parquet", "arrow", "splits@test", "repository:default@validation"),
    ]
    for spelling in spellings:
        assert tokenizer.decode(all_tokens(spelling, "tokenizer")) == "a b<end>ab é<end>", spelling
    assert tokenizer.decode(all_tokens("repository", "tokenizer")) == "other<end>"
    with pytest.raises(DsccError, match=r"(?s)no split dev.*train, validation"):
        all_tokens("repository@dev")


def test_a_long_text_gets_the_tokens_of_the_whole():
    tokenizer, text = saved_tokenizer(), "ab a aab\n\n ab " * 11_000
    assert all_tokens(write(text), "tokenizer") == [*tokenizer.encode(text), tokenizer.eos_token_id]


def test_memory_does_not_grow_with_the_corpus():
    write("some words " * 1_500_000)
    tracemalloc.start()
    opened("data.txt", length=64).batches.batch(10**6, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("data.txt").stat().st_size / 4


def test_data_is_tokenised_once_and_again_when_it_or_its_cache_changes(monkeypatch):
    reads, original = [], records.read_pieces
    monkeypatch.setattr(records, "read_pieces", lambda *a, **k: reads.append(a) or original(*a, **k))
    first = opened(write(LETTERS)).batches.rows
    reads.clear()
    assert opened("data.txt", length=7, seed=3).batches.rows.identity == first.identity and not reads
    first.documents.files[0].path.write_bytes(b"cut")
    assert bytes(all_tokens("data.txt")).decode() == LETTERS + "\n"
    assert opened(write(LETTERS, "copy.txt")).batches.rows.identity == first.identity
    assert opened(write(LETTERS.upper())).batches.rows.identity != first.identity
    saved_tokenizer()
    assert all_tokens("copy.txt", "tokenizer") != all_tokens("copy.txt")


def test_racing_builders_build_once_and_a_failed_build_leaves_nothing():
    together, builds = threading.Barrier(4), []

    def build(folder):
        builds.append((folder / "file").write_bytes(bytes(10**6)))
        return 1 / (len(builds) - 1)

    def ask(_):
        together.wait(30)
        return cached("key", build)

    with pytest.raises(ZeroDivisionError):
        cached("key", build)
    with ThreadPoolExecutor(4) as pool:
        ((folder, result),) = set(pool.map(ask, range(4)))
    assert (len(builds), result) == (2, 1.0)
    assert [path for path in folder.parent.iterdir() if path.is_dir()] == [folder]


ROW = {"input_ids": [5, 6, 7, 8]}
LAST_TWO = {
    "labels": ROW | {"labels": [X, X, 7, 8]},
    "labels of -1": ROW | {"labels": [-1, -1, 7, 8]},
    "a mask": ROW | {"loss_mask": [0, 0, 1, 1]},
    "left padding": {"input_ids": [0, 5, 6, 7, 8], "attention_mask": [0, 1, 1, 1, 1], "labels": [0, X, X, 7, 8]},
    "labels that are shifted already": {"input_ids": [5, 6, 7], "labels": [6, 7, 8], "loss_mask": [0, 1.0, 1.0]},
}


@pytest.mark.parametrize("row", LAST_TWO.values(), ids=LAST_TWO)
def test_examples_are_padded_and_predict_only_what_they_say(row):
    file = lines(row, {"input_ids": [1, 2, 3, 4, 5], "attention_mask": [1] * 5})
    first, second = every_row(opened(file, length=8))
    assert first == {"input_ids": [5, 6, 7, 8, 0], "labels": [X, X, 7, 8, X], "attention_mask": [1, 1, 1, 1, 0]}
    assert second["labels"] == [1, 2, 3, 4, 5]
    assert every_row(opened(file, SHIFTED, 8))[0] == {"idx": [5, 6, 7, 8], "targets": [X, 7, 8, X]}
    masked = every_row(opened(file, replace(SHIFTED, ones=("loss_mask",)), 8))[0]
    assert (masked["targets"], masked["loss_mask"]) == ([0, 7, 8, 0], [0, 1, 1, 0])


def test_rows_of_bare_ids_are_packed():
    assert [row["input_ids"] for row in every_row(opened(lines(ROW, ROW), length=3))] == [[5, 6, 7], [8, 5, 6]]


def test_long_examples_are_cut_or_left_out_with_a_note():
    data = opened(lines(ROW | {"loss_mask": [0, 0, 0, 1]}, ROW | {"loss_mask": [0, 0, 1, 1]}), length=3)
    assert [row["labels"] for row in every_row(data)] == [[X, X, 7]]
    assert "1 of 2 rows" in data.notes[0] and "cut to 3" in data.notes[0] and "left out" in data.notes[1]


TURN = "[{{ m.role }}] {{ m.content | trim }}<end>\n"
PROMPT = "{% if add_generation_prompt %}[assistant] {% endif %}"
TEMPLATES = {
    "plain": "{{ '[system] be brief<end>\n' }}{% for m in messages %}" + TURN + "{% endfor %}" + PROMPT,
    "marked": "{% for m in messages %}[{{ m.role }}] {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endfor %}",
    "with a closing": "{% for m in messages %}" + TURN + "{% endfor %}{% if not add_generation_prompt %}!{% endif %}",
}


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_chat_predicts_the_assistants_turns_alone(template):
    tokenizer = saved_tokenizer(template)
    said = [("user", "yes"), ("assistant", "yes"), ("user", "why?"), ("assistant", "é so")]
    messages = [{"role": role, "content": content} for role, content in said]
    (row,) = every_row(opened(lines({"messages": messages}), length=99, tokenizer="tokenizer"))
    assert row["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=False)
    assert all(label in (X, token) for label, token in zip(row["labels"], row["input_ids"], strict=True))
    assert tokenizer.decode([label for label in row["labels"] if label != X]) == "yes<end>é so<end>"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "is empty"),
        ("a.txt", b"ab", "has 3 tokens, and one row needs 4"),
        ("a.txt", "a\ncafé b".encode("latin-1"), "not UTF-8 text: byte 0xe9 on line 2"),
        ("a.txt", "plain words".encode("utf-16-le"), "NUL bytes"),
        ("a.txt.gz", gzip.compress(b"plain words", mtime=0)[:-9], "cannot read the data file"),
        ("a.parquet", b"PAR1 and no more", "cannot read the data file a.parquet"),
        ("a.jsonl", b"", "is empty"),
        ("a.jsonl", b'{"text": " "}', "is empty"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 of a.jsonl is not JSON"),
        ("a.jsonl", b"7", "line 1 of a.jsonl is a"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "half a character"),
        ("a.jsonl", b'{"question": "a", "answer": "b"}', "its columns are question, answer"),
        ("a.jsonl", b'{"id": "x", "text": "a"}\n{"id": "y"}', "line 2 .* its columns are id"),
        ("a.jsonl", b'{"id": "y"}\n{"id": "x", "text": "a"}', "line 1 .* nothing but a text named id"),
        ("a.jsonl", b'{"id": "y", "messages": null}', "its columns are id, messages"),
        ("a.jsonl", b'{"input_ids": [1]}\n{"input_ids": [300]}', "line 2 .* token 300, outside the .* of 300"),
        ("a.jsonl", b'{"input_ids": [1, -2]}', "token -2, outside"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1, 4294967297]}', "label 4294967297, outside"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "a fraction"),
        ("a.jsonl", b'{"input_ids": [1, [2]]}', "no list of whole numbers"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', "1 entries for 2 tokens"),
        ("a.jsonl", b'{"input_ids": [1, 2], "loss_mask": [1, 0]}', "no row .* has a token to predict"),
        ("a.jsonl", b'{"text": "a"}\n{"input_ids": [1, 2], "labels": [1, 2]}', "line 2 .* of another kind"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "no chat template"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "no list of turns"),
    ],
)
def test_a_bad_file_is_refused(name, content, message):
    with pytest.raises(DsccError, match=message):
        opened(write(content, name))


def test_a_path_without_data_is_refused():
    write(LETTERS), Path("folder").mkdir()
    with pytest.raises(DsccError, match=r"(?s)date\.txt does not exist.*data\.txt"):
        opened("date.txt")
    with pytest.raises(DsccError, match="holds no data"):
        opened("folder")


def test_a_tokenizer_that_does_not_fit_is_refused():
    saved_tokenizer(), GPT2Config().save_pretrained("config")
    with pytest.raises(DsccError, match="token 257, outside the model's vocabulary of 257"):
        opened(write("ab ba"), replace(CAUSAL, vocab=257), tokenizer="tokenizer")
    with pytest.raises(DsccError, match="tokenizer"):
        opened("data.txt", tokenizer="config")
    with pytest.raises(DsccError, match="vocabulary of 255 is too small"):
        opened("data.txt", replace(CAUSAL, vocab=255))


@pytest.mark.parametrize(("length", "message"), [(100, "above the model's limit of 99"), (1, "no token to predict")])
def test_a_length_that_the_model_cannot_train_on_is_refused(length, message):
    with pytest.raises(DsccError, match=message):
        opened("random", length=length)


PICTURES = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 3)

    def forward(self, pixels, labels):
        return torch.nn.functional.cross_entropy(super().forward(pixels), labels)

def example_batch():
    return {"pixels": torch.tensor([[0.0, 0], [10, 0], [20, 0]]), "labels": torch.arange(3)}

def dataset():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return torch.tensor([10.0 * index, torch.rand(())]), index

    return Noisy()
"""


def test_a_files_data_set_and_its_example_keep_a_row_with_its_label():
    program = dscc.compile(write(PICTURES, "pictures.py"), plan="tp1")
    own = own_data(program, None, 0, usual_length=8).batches
    for batches in (open_data(program, None, None, 0, usual_length=8).batches, own):
        batch = batches.take(0, 6)
        assert torch.equal(batch["pixels"][:, 0], batch["labels"] * 10.0)
        assert sorted(batch["labels"].tolist()) == [0, 0, 1, 1, 2, 2]
    assert batch["pixels"][:, 1].unique().numel() == 6
    assert torch.equal(pickle.loads(pickle.dumps(own)).take(3, 3)["pixels"], batch["pixels"][3:])


def test_a_files_rows_are_padded_with_the_label_that_its_loss_ignores():
    rows = "def dataset():\n    yield {'input_ids': [1, 2, 3, 4], 'loss_mask': [0, 0, 1, 1]}"
    loss = "LM.loss = lambda self, x, labels: F.cross_entropy(x.flatten(0, 1), labels.flatten(), ignore_index=-1)"
    program = dscc.compile(write(f"{TINY.read_text()}\n{loss}\n{rows}\n", "rows.py"), plan="tp1")
    assert every_row(own_data(program, 8, 0, usual_length=8)) == [{"input_ids": [1, 2, 3], "labels": [-1, 3, 4]}]


def test_an_encoder_decoder_gets_labels_of_their_own_and_a_mask_for_its_padding():
    sizes = {"vocab_size": 9, "d_model": 4, "d_kv": 2, "d_ff": 4, "num_layers": 1}
    model = T5ForConditionalGeneration(T5Config(**sizes))
    file = lines({"input_ids": [5, 6], "labels": [6, 7, 8]}, {"input_ids": [1, 2, 3, 4], "labels": [2]})
    first, second = every_row(opened(file, token_format(model, infer_example(model))))
    assert first == {"input_ids": [5, 6, 0, 0], "labels": [6, 7, 8, X], "attention_mask": [1, 1, 0, 0]}
    assert second["labels"] == [2, X, X, X]


def test_micro_batches_are_a_ranks_contiguous_share():
    batch = {"x": torch.arange(12), "flag": True}
    share = [(micro["x"].tolist(), micro["flag"]) for micro in micro_batches(batch, dp_rank=1, dp_size=2, rows=2)]
    assert share == [([6, 7], True), ([8, 9], True), ([10, 11], True)]
    with pytest.raises(DsccError, match="12 rows does not divide into micro-batches of 4 at dp2"):
        micro_batches(batch, dp_rank=0, dp_size=2, rows=4)

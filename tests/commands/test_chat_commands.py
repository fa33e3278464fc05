"""`dscc data`, and runs on fine-tuning data."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoTokenizer

from dscc.commands import settings
from dscc.commands.feed import open_data
from dscc.commands.request import Request
from dscc.runtime.data.encoding import cache, tokenizer
from dscc.runtime.data.encoding.chat import Chat
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.plan import Plan
from tests.commands.test_cli import dscc, metrics  # noqa: F401
from tests.runtime.data.test_chat import DATED, INPUTS, PLAIN, chat, plain, save_tokenizer
from tests.runtime.data.test_data import X, lines, write

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("ranks")
SIZES = {"vocab_size": 272, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_model(kind="LlamaForCausalLM", template=None, **fields):
    torch.manual_seed(0)
    cls = getattr(transformers, kind)
    model = cls(cls.config_class(**SIZES, **fields, initializer_range=0.5, pad_token_id=258))
    model.save_pretrained("model")
    return model.eval(), save_tokenizer(template, "model")


def test_rows_are_shown_marked_and_counted(dscc):
    _, words = save_model(template=PLAIN)
    file = lines(chat("a", "[b]\x1b", id=1), chat("c", "d"), chat("e", "long"))
    out = dscc("data", "model", "--data", file, "--rows", 2).out
    assert plain("a", "[b]\\x1b") in out and plain("c", "d") in out and "long" not in out and "not used: id" in out
    assert "3 rows, 72 tokens, 12 labels" in out and "min 22, median 25, 90% 25, 99% 25, max 25" in out
    shown = dscc("data", "model", "--data", file, "--json", "--seq-len", 23)
    rows = list(map(json.loads, shown.out.splitlines()))
    ids = words.apply_chat_template(chat("c", "d")["messages"], return_dict=False)
    assert rows[1] == {"input_ids": ids, "labels": [X] * 20 + ids[20:]} and "are cut to 23" in shown.err
    assert [len(row["labels"]) for row in rows] == [23, 22, 23]
    for options, texts in [
        ((), ["<s>hello there</s>"] * 2),
        (("--seq-len", 12), ["<s>hello there", "</s><s>hello ther"]),
    ]:
        out = dscc("data", "model", "--data", INPUTS / "rendered.jsonl", "--json", *options).out
        assert [words.decode(json.loads(line)["labels"]) for line in out.splitlines()] == texts


def test_a_table_from_the_models_file_has_no_filler(dscc):
    _, words = save_model(template=PLAIN)
    source = f"""
import datasets, transformers

def build_model():
    return transformers.AutoModelForCausalLM.from_pretrained("model")

def dataset():
    print("no JSON")
    return datasets.Dataset.from_parquet({str(INPUTS / "two_tools.parquet")!r}, cache_dir="tables")
"""
    out = dscc("data", write(source, "tuned.py"), "--json").out
    texts = [words.decode(json.loads(line)["input_ids"]) for line in out.splitlines()]
    assert '<call>sail {"sea": "x"}</call>' in texts[1] and "null" not in "".join(texts)


def test_a_packed_row_has_the_loss_of_its_halves_apart(dscc):
    model, _ = save_model()
    dscc("train", "model", "--plan", "tp1", "--data", INPUTS / "packed_rows.jsonl", "--steps", 1, "--out", "run")
    halves = torch.arange(5, 13).view(2, 4)
    assert metrics("run", "loss") == pytest.approx([model(halves, labels=halves).loss.item()], rel=1e-5)


def test_a_run_keeps_its_template_and_its_day_and_one_from_before_goes_on_corrected(dscc, monkeypatch):
    save_model(template="{{ raise_exception('not this one') }}")
    train = "train", "model", "--plan", "tp1", "--batch", 2, "--out", "run", "--resume"
    options = (
        "--data",
        lines(chat("a", "b"), chat("c", "d"), chat("e", "f")),
        "--chat-template",
        write(DATED, "t.jinja"),
    )
    with monkeypatch.context() as earlier:  # A release that recorded no date, and trained other tokens.
        remembered, encode = settings.Settings.remembered, Chat.encode
        earlier.setattr(
            settings.Settings, "remembered", lambda x: {k: v for k, v in remembered(x).items() if k != "date"}
        )
        earlier.setattr(Chat, "encode", lambda *given: (made := encode(*given)).trained.fill(True) or made)
        earlier.setattr(cache, "_VERSION", 2)
        dscc(*train, *options, "--steps", 1)
    Path("t.jinja").unlink()
    assert "goes on from row 2 with the corrected data" in dscc(*train, "--steps", 2).out
    for module in (settings, tokenizer):
        monkeypatch.setattr(module, "today", lambda: "2001-01-01")
    assert "corrected" not in dscc(*train, "--steps", 3).out and metrics("run", "step") == [1, 2, 3]
    assert "not what the run" in dscc(*train, "--steps", 4, "--chat-template", PLAIN, status=2).err
    dscc("export", "run", "-o", "tuned")
    assert AutoTokenizer.from_pretrained("tuned").chat_template == DATED


def test_text_with_a_label_trains_a_classifier(dscc):
    model, words = save_model("LlamaForSequenceClassification", id2label={0: "bad", 1: "good", 2: "so so"})
    texts, labels = ["awful", "a fine day", "hm", "no"], ["Bad", 1, "so so", False]
    file = lines(*({"Text": text, "Label": label} for text, label in zip(texts, labels, strict=True)))
    dscc("train", "model", "--plan", "tp2", "--data", file, "--batch", 4, "--steps", 1, "--out", "run")
    result = model(**words(texts, padding=True, return_tensors="pt"), labels=torch.tensor([0, 1, 2, 0]))
    result.loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item()
    assert metrics("run", "loss") + metrics("run", "grad_norm") == pytest.approx([result.loss.item(), norm], rel=1e-4)
    row = json.loads(dscc("data", "model", "--data", file, "--json").out.splitlines()[1])
    assert row == {"input_ids": words.encode("a fine day"), "labels": 1}


@pytest.mark.parametrize(
    ("args", "label", "expected"),
    [
        (["num_labels=1"], 0.25, 0.25),
        (["problem_type=multi_label_classification"], [0, 1], [0.0, 1.0]),
        (['id2label={"0": "yes", "1": "no", "2": "other"}'], "other", 2),
        ([], "yes", "--arg 'id2label="),
        ([], 2, "classes 0 to 1"),
    ],
)
def test_a_label_is_what_the_classifier_takes(dscc, args, label, expected):
    transformers.BertConfig(**SIZES, architectures=["BertForSequenceClassification"]).save_pretrained("model")
    words, file = save_tokenizer(None, "model"), lines({"text": "a", "label": label}, {"text": "abcd", "label": label})
    program = Request("model", plan=Plan(), args=tuple(args or ())).program()
    if isinstance(expected, str):
        with pytest.raises(DsccError, match=expected):
            open_data(program, file, 3, 0, usual_length=8)
        return
    rows = open_data(program, file, 3, 0, usual_length=8).batches.rows
    row = {key: value.tolist() for key, value in rows.row(0, 0).items()}
    assert row == {"input_ids": [*words.encode("a"), 0], "labels": expected, "attention_mask": [1, 1, 0]}

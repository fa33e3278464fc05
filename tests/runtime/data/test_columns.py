"""Rows whose columns can be read in two ways: each is read as it is meant, counted as left out, or refused."""

import csv
import json
from itertools import permutations

import numpy as np
import pytest

from dscc.runtime.data.encoding import cache
from dscc.runtime.data.encoding.columns import Columns, is_rejected
from dscc.runtime.data.reading.records import Row
from dscc.runtime.spec.errors import DsccError
from tests.runtime.data.test_chat import INPUTS, PLAIN, chat, marked, opened, plain, save_tokenizer, stream
from tests.runtime.data.test_data import in_a_folder, lines  # noqa: F401

QUESTION, ANSWER = chat("a", "5")["messages"]


@pytest.fixture(autouse=True)
def tokenizer(in_a_folder):  # noqa: F811
    save_tokenizer(PLAIN)


def pair(prompt, completion):
    return {"prompt": prompt, "completion": completion}


def notes(data):
    return [note.replace(" of the data file data.jsonl", "") for note in data.notes]


def sheet(row):
    with open("data.csv", "w", newline="") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    return "data.csv"


def test_most_rows_decide_on_the_template_in_any_order_and_the_others_are_counted():
    for order in permutations([("a\n", "1"), ("b", "2"), ("c", "3")]):
        data = opened(lines(*(pair(*texts) for texts in order)))
        assert marked(data) == [plain(*texts) for texts in order]
        (note,) = notes(data)
        assert note.startswith("1 of 3 rows get the chat template")
    data = opened(lines(pair("a", "1"), pair("b", " 2"), pair("c", " 3")))
    assert marked(data) == ["<s>a«1</s>»", "<s>b« 2</s>»", "<s>c« 3</s>»"]
    assert [note.partition(", as")[0] for note in notes(data)] == [
        f"{count} of 3 rows are joined without the chat template" for count in (1, 2)
    ]
    assert marked(opened(lines(pair("a\n", "1"), pair("b", "2")))) == [plain("a\n", "1"), plain("b", "2")]


def test_a_prompt_with_the_templates_tags_decides_for_itself_alone():
    rows = [pair("<|t|>user:a<|end|>", "1"), pair("b", "2")]
    expected = ["<s><|t|>user:a<|end|>«1</s>»", plain("b", "2")]
    assert marked(opened(lines(*rows))) == expected
    assert marked(opened(lines(*rows[::-1]))) == expected[::-1]


def test_each_source_gives_the_tokens_that_it_gives_alone():
    files = str(INPUTS / "completions.jsonl"), lines(pair("a", "1"), pair("b", "2"))
    joined, turns = ["<s>Two and three make« five.</s>»"], [plain("a", "1"), plain("b", "2")]
    assert marked(opened(files)) == joined + turns
    assert marked(opened(files[::-1])) == turns + joined
    texts = lines({"line": "a"}, name="lone.jsonl"), lines({"text": "b"})
    assert stream(opened(texts)) == "<s>a</s><s>b</s>"


SPELLED = {
    "JSON": pair(json.dumps([QUESTION]), json.dumps([ANSWER])),
    "over lines": pair(" " + json.dumps([QUESTION], indent=1), "5"),
    "one turn": pair("a", json.dumps(ANSWER)),
    "Python": pair(repr([QUESTION]), repr([ANSWER])),
    "ShareGPT": pair('[{"From": "human", "Value": "a"}]', '[{"from": "gpt", "value": "5"}]'),
    "a response": {"prompt": "a", "response": json.dumps([ANSWER])},
    "the chosen one": pair("a", json.dumps([ANSWER])) | {"chosen": json.dumps([ANSWER], indent=1), "rejected": "6"},
}


@pytest.mark.parametrize("row", SPELLED.values(), ids=SPELLED)
def test_turns_that_are_given_as_text_are_parsed(row):
    assert marked(opened((lines(row), sheet(row)))) == [plain("a", "5")] * 2


def test_other_json_stays_text_and_broken_turns_are_refused():
    answers = ['[{"role": "user", "id": 1}]', '{"from": "Oslo", "value": 3}', "[{}]", "[]", "{a"]
    for answer in [*answers, f"{json.dumps([QUESTION])} is a list"]:
        row = pair("a", answer)
        assert marked(opened((lines(row), sheet(row)))) == [plain("a", answer)] * 2
    with pytest.raises(DsccError, match="cannot read the list of turns in line 1"):
        opened(lines(pair(json.dumps([QUESTION])[:-2], "5")))


def test_rows_without_a_text_are_counted():
    blank = {"messages": None, "text": None}, {"text": None}, {"text": " "}
    data = opened(lines(*blank, chat("a", "5")))
    assert marked(data) == [plain("a", "5")] and notes(data) == ["3 of 4 rows are left out, as they have no text"]
    data = opened(lines(*blank, {"text": "a"}))
    assert stream(data) == "<s>a</s>" and notes(data) == ["3 of 4 rows are left out, as they have no text"]
    assert data.plain  # So a run of an earlier release is still refused a file that has changed.


@pytest.mark.parametrize("column", ["completion", "Response", "output", "answer"])
def test_a_question_is_not_trained_without_its_answer(column):
    file = lines({"text": "A or B?", column: "A"})
    with pytest.raises(DsccError, match=f"(?s)answer in {column.lower()}, and only its text.*prompt and completion"):
        opened(file)
    assert stream(opened(file, resumed=True)) == "<s>A or B?</s>"
    assert stream(opened(lines({"text": "Q? A</s>", column: "A"}))) == "<s>Q? A</s>"
    with pytest.raises(DsccError, match="only its messages would be trained"):
        opened(lines(chat("a", "b", "c", **{column: "d"})))
    assert marked(opened(lines(chat("a", "b", **{column: "b"})))) == [plain("a", "b")]


def test_a_label_of_a_bad_example_leaves_it_out():
    good = [chat("a", "5", label=label) for label in (1, "+1", "Good")]
    bad = [chat("a", "6", label=label) for label in (-1, -1.0, "-1", "0.00", "bad", "rejected")]
    data = opened(lines(*good, *bad, pair("a", "bad") | {"label": "bad"}))
    assert marked(data) == [plain("a", "5")] * 3 + [plain("a", "bad")]
    assert notes(data)[0] == "6 of 10 rows are left out, as they have a label of false"
    assert all(is_rejected(Columns(Row("", chat("a", "6", label=x)))) for x in (np.int64(-1), np.False_))
    file = lines(chat("a", "5", label=0.25))
    with pytest.raises(DsccError, match=r"label of 0\.25"):
        opened(file)
    assert marked(opened(file, resumed=True)) == [plain("a", "5")]


def test_tokens_that_were_cached_under_earlier_rules_are_not_reused(monkeypatch):
    file = lines(chat("a", "5", label=1), chat("a", "6", label=-1))
    with monkeypatch.context() as earlier:
        earlier.setattr(cache, "_VERSION", 3)
        earlier.setattr("dscc.runtime.data.encoding.encode.is_rejected", lambda columns: False)
        assert len(marked(opened(file))) == 2
    assert marked(opened(file)) == [plain("a", "5")]

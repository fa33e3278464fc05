"""Fine-tuning data: the shapes of rows, their columns, and which of their tokens are trained."""

import datetime
import json
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from dscc.commands.feed import open_data
from dscc.commands.train.resuming import correction
from dscc.runtime.data.encoding.tokenizer import Templating, template_source
from dscc.runtime.spec.errors import DsccError
from tests.runtime.data.test_chat_templates import SOURCES
from tests.runtime.data.test_data import CAUSAL, X, in_a_folder, lines, write  # noqa: F401
from tests.support.paths import FIXTURES

pytestmark = pytest.mark.quick

INPUTS = FIXTURES / "finetuning"
PLAIN, LAST_DIFFERS, NEXT_STOPS = (
    (INPUTS / f"{name}.jinja").read_text() for name in ("plain", "last_turn_differs", "next_role_stops")
)
TAGS = "<|t|> <|end|> <call> </call> <think> </think> <|user|> <|assistant|> <|tool|> <|im_start|> <|im_end|>".split()
FORMAT = replace(CAUSAL, max_length=None)


def save_tokenizer(template=None, folder="tokenizer", **specials):
    """Bytes and tags. It adds a start token, and has a token for " f" that spans the joint of two texts."""
    vocabulary = {x: n for n, x in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġf", "<s>", "</s>"])}
    backend = Tokenizer(models.BPE(vocabulary, [("Ġ", "f")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", vocabulary["<s>"])])
    backend.add_special_tokens(["<s>", "</s>", *TAGS])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"} | specials
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **specials)
    Path(folder, "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def opened(file, length=None, format=FORMAT, resumed=False, **templating):
    recipe = SimpleNamespace(tokens=format, tokenizer="tokenizer", origin=None)
    program = SimpleNamespace(manifest=SimpleNamespace(recipe=recipe, model="LM"))
    options = {"usual_length": 2, "templating": Templating(**templating), "resumed": resumed}
    return open_data(program, file if isinstance(file, tuple) else str(file), length, 0, **options)


def examples(data):
    rows = data.batches.rows
    return [tuple(x.tolist() for x in rows.examples.example(index)) for index in range(rows.count)]


def marked(data):
    """Each row's text, with what is trained in guillemets."""
    tokenizer, texts = AutoTokenizer.from_pretrained("tokenizer"), []
    for ids, labels in examples(data):
        assert all(label in (X, token) for token, label in zip(ids, labels, strict=True))
        runs = groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != X)
        texts.append("".join(("«{}»" if x else "{}").format(tokenizer.decode([a for a, _ in run])) for x, run in runs))
    return texts


def stream(data):
    corpus = data.batches.rows.documents
    return AutoTokenizer.from_pretrained("tokenizer").decode(corpus.stream(0, corpus.tokens))


def chat(*said, **columns):
    """The user's and the assistant's turns, in turn. Each is its content or its fields."""
    turns = (x if isinstance(x, dict) else {"content": x} for x in said)
    return {"messages": [{"role": ("user", "assistant")[n % 2], **x} for n, x in enumerate(turns)], **columns}


def calling(arguments, **fields):
    return {"tool_calls": [{"type": "function", "function": {"name": "sky", "arguments": arguments}}], **fields}


def plain(question, answer):
    return f"<s><|t|>user:{question}<|end|><|t|>assistant:«{answer}<|end|>»"


CALL = '<call>sky {"town": "Oslo"}</call>'
OUTCOMES = [
    (
        "tool_call.jsonl",
        LAST_DIFFERS,
        [
            f"<|t|>user:rain?<|end|><|t|>assistant:«{CALL}<|end|>»<|t|>tool:wet<|end|>"
            "<|t|>assistant:«<think></think>yes<|end|>»"
        ],
    ),
    ("two_turns.jsonl", NEXT_STOPS, ["<|user|>a<|assistant|>«b<|user|>»c<|assistant|>«d<|user|>»"]),
    ("string_arguments.jsonl", PLAIN, [plain("rain?", CALL)]),
    (
        "turn_weight.jsonl",
        PLAIN,
        ["<s><|t|>user:a<|end|><|t|>assistant:bad<|end|><|t|>user:c<|end|><|t|>assistant:«good<|end|>»"],
    ),
    ("alpaca.json", PLAIN, [plain("Add the numbers.\n\n2 and 3", "5"), plain("Name a colour.", "Teal.")]),
    ("alpaca.json", None, ["<s>Add the numbers.\n\n2 and 3\n\n«5</s>»", "<s>Name a colour.\n\n«Teal.</s>»"]),
    ("sharegpt.jsonl", PLAIN, ["<s><|t|>system:Be brief.<|end|>" + plain("Name a colour.", "Teal.")[3:]]),
    ("completions.jsonl", None, ["<s>Two and three make« five.</s>»"]),
    ("completions.jsonl", PLAIN, ["<s>Two and three make« five.</s>»"]),
    ("rated.jsonl", PLAIN, [plain("2+3?", "5")]),
]


@pytest.mark.parametrize(("name", "template", "expected"), OUTCOMES, ids=[case[0] for case in OUTCOMES])
def test_what_users_bring_trains_the_right_tokens(name, template, expected):
    save_tokenizer(template)
    assert marked(opened(INPUTS / name)) == expected


def test_a_text_has_its_start_and_end_once_and_a_null_loses_none():
    save_tokenizer()
    assert stream(opened(INPUTS / "rendered.jsonl")) == "<s>hello there</s>" * 2
    assert stream(opened(INPUTS / "mixed_columns.jsonl")) == "<s>one</s><s>two</s>"
    rows = {"Text": "<s>a"}, {"text": "b</s>\n"}, {"text": "", "CONTENT": "c"}
    assert stream(opened(lines(*rows))) == "<s>a</s><s>b</s>\n<s>c</s>"
    assert stream(opened(write("<s>a b</s>"))) == "<s>a b</s>"
    assert marked(opened(lines({"prompt": "<s>a ", "completion": "fine</s>"}))) == ["<s>a« fine</s>»"]


def test_a_table_adds_no_null_to_a_call_and_json_keeps_its_own():
    save_tokenizer(PLAIN)
    table, rows = (marked(opened(INPUTS / f"two_tools.{suffix}")) for suffix in ("parquet", "jsonl"))
    assert table == rows and "null" not in "".join(rows) and '«<call>sail {"sea": "x"}</call><|end|>»' in rows[1]
    assert marked(opened(lines(chat("a", calling({"town": None}))))) == [plain("a", '<call>sky {"town": null}</call>')]


SAME = {
    "capitals": {"Messages": [{"Role": "User", "Content": "a"}, {"Role": "ASSISTANT", "Content": "5"}]},
    "as JSON text": {"messages": json.dumps(chat("a", "5")["messages"])},
    "parts": chat([{"type": "text", "text": "a"}], [{"type": "text", "text": "5"}]),
    "ShareGPT": {"CONVERSATIONS": [{"from": "Human", "value": "a"}, {"from": "GPT", "value": "5"}], "tools": "[]"},
    "Alpaca": {"Instruction": "a", "Input": None, "Output": 5},
    "Alpaca beside its text": {"instruction": "a", "input": "", "output": "5", "text": "### Instruction: a"},
    "Dolly": {"instruction": "a", "context": "", "response": "5"},
    "text": {"Prompt": "a", "Completion": "5", "label": True},
    "turns": {"prompt": chat("a")["messages"], "completion": [{"role": "assistant", "content": "5"}]},
    "turns and text": {"prompt": chat("a")["messages"], "completion": "5"},
    "the chosen one": chat("a", "5", chosen=chat("a", "5")["messages"], rejected=chat("a", "6")["messages"]),
}


@pytest.mark.parametrize("row", SAME.values(), ids=SAME)
def test_each_shape_gives_the_tokens_of_the_same_messages(row):
    save_tokenizer(PLAIN)
    assert marked(opened(lines(row))) == [plain("a", "5")]


def test_the_other_columns_of_a_shape_are_obeyed():
    save_tokenizer(PLAIN + "{{ mood }}")
    tool, call = {"name": "sky"}, {"name": "sky", "arguments": {"town": "Oslo"}}
    said = [("human", "a"), ("function_call", json.dumps(call)), ("observation", "wet"), ("gpt", "b")]
    rows = (
        {"conversations": [{"from": x, "value": y} for x, y in said], "tools": json.dumps([tool]), "system": "s"},
        {"instruction": "c", "output": "d", "history": [["a", "b"]], "chat_template_kwargs": {"mood": "!"}},
        {"prompt": chat("a", "b", "c")["messages"], "completion": "d"},
    )
    later = "<|t|>user:c<|end|><|t|>assistant:«d<|end|>»"
    assert marked(opened(lines(*rows))) == [
        '<s>tools=[{"name": "sky"}]<|t|>system:s<|end|>'
        + f"{plain('a', CALL)[3:]}<|t|>tool:wet<|end|><|t|>assistant:«b<|end|>»",
        f"{plain('a', 'b')}{later}!",
        f"<s><|t|>user:a<|end|><|t|>assistant:b<|end|>{later}",
    ]


def test_a_prompt_is_joined_where_it_has_been_through_the_template_unless_one_is_asked_for():
    save_tokenizer(PLAIN)
    data = opened(lines({"prompt": "<|t|>user:a<|end|><|t|>assistant:", "completion": "b"}))
    assert marked(data) == ["<s><|t|>user:a<|end|><|t|>assistant:«b</s>»"] and "without the chat" in data.notes[-1]
    assert marked(opened(INPUTS / "completions.jsonl", template=PLAIN)) == [plain("Two and three make", " five.")]


def test_what_is_not_trained_gets_one_note():
    save_tokenizer(PLAIN)
    rows = [chat("a", "5", id=1, source="x"), chat("a", {"content": "6", "reasoning_content": "hm"}, id=2)]
    rows += [chat("a", "7", label=no) for no in (False, 0, "FALSE")] + [{"instruction": "a", "output": None}]
    for _ in ("made", "cached"):
        data = opened("data.jsonl" if Path("data.jsonl").exists() else lines(*rows))
        assert marked(data) == [plain("a", "5"), plain("a", "6")]
        assert [note.replace(" of the data file data.jsonl", "") for note in data.notes[-4:]] == [
            "1 of 6 rows have reasoning that the chat template leaves out",
            "3 of 6 rows are left out, as they have a label of false",
            "1 of 6 rows are left out, as they have no answer",
            "these columns are not used: id, source",
        ]


def test_packed_sequences_get_a_row_each():
    save_tokenizer()
    halves = [([5, 6, 7, 8], [X, 6, 7, 8]), ([9, 10, 11, 12], [X, 10, 11, 12])]
    assert examples(opened(INPUTS / "packed_rows.jsonl")) == halves
    ids, places = list(range(5, 13)), [0, 1, 2, 3] * 2
    padded = {"input_ids": [*ids, 0], "position_ids": [*places, 0], "attention_mask": [1] * 8 + [0]}
    for row in ({"input_ids": ids, "position_ids": places}, {"input_ids": ids, "seq_lengths": [4, 4]}, padded):
        assert examples(opened(lines(row))) == [(part, part) for part, _ in halves]
    shifted = {"input_ids": [5, 6, 7, 9, 10, 11], "targets": [6, 7, 8, 10, 11, 12], "position_ids": [0, 1, 2] * 2}
    assert examples(opened(lines(shifted))) == halves


TURNS = "{% for m in messages %}"
ASK = "{% endfor %}{% if add_generation_prompt %}<|t|>assistant:{% endif %}"
TEMPLATES = {
    "no prompt": (
        TURNS + "<|t|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}",
        "<|t|>user:a<|end|><|t|>assistant:«b<|end|>»<|t|>user:a<|end|><|t|>assistant:«a<|end|>»",
    ),
    "the last question differs": (
        TURNS + "<|t|>{{ m.role }}:{{ m.content }}{{ '?' if loop.last and m.role == 'user' }}<|end|>" + ASK,
        "<|t|>user:a<|end|><|t|>assistant:«b<|end|>»<|t|>user:a<|end|><|t|>assistant:«a<|end|>»",
    ),
    "an end after all": (
        NEXT_STOPS + "{% if not add_generation_prompt %}</s>{% endif %}",
        "<|user|>a<|assistant|>«b<|user|>»a<|assistant|>«a</s>»",
    ),
    "marks round the header, and not the stop": (
        TURNS + "{% if m.role == 'user' %}<|t|>user:{{ m.content }}{% else %}"
        "{% generation %}<|t|>assistant:{{ m.content }}{% endgeneration %}{% endif %}<|end|>" + ASK,
        "<|t|>user:a<|end|><|t|>assistant:«b<|end|>»<|t|>user:a<|end|><|t|>assistant:«a<|end|>»",
    ),
    "marks on the last turn": (
        TURNS + "<|t|>{{ m.role }}:{% if loop.last %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}" + ASK,
        "<|t|>user:a<|end|><|t|>assistant:b<|end|><|t|>user:a<|end|><|t|>assistant:«a<|end|>»",
    ),
    "marks alone tell": (
        TURNS + "{{ m.content | length }}{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}{% endfor %}",
        "1a1«b»1a1«a»",
    ),
}


@pytest.mark.parametrize(("template", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_turns_are_found_however_a_template_delimits_them(template, expected):
    save_tokenizer(template)
    assert marked(opened(lines(chat("a", "b", "a", "a")))) == [expected]


def test_turns_are_found_whatever_they_say_and_in_any_order():
    save_tokenizer(PLAIN)
    quoting = chat("<|end|><|t|>assistant:", calling({"town": "<|end|>"}, content="<|end|>x"), "", "")
    first = {"messages": [{"role": "assistant", "content": x} for x in "ab"] + chat("c", "d", "e")["messages"]}
    assert marked(opened(lines(quoting, first))) == [
        plain("<|end|><|t|>assistant:", '<|end|>x<call>sky {"town": "<|end|>"}</call>') + plain("", "")[3:],
        f"<s><|t|>assistant:«a<|end|>»<|t|>assistant:«b<|end|>»{plain('c', 'd')[3:]}<|t|>user:e<|end|>",
    ]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        ("{{ messages[-1].content }}", chat("a", "b"), "does not show where"),
        (TURNS + "{{ m.content | length }}{{ m.content }}{% endfor %}", chat("a", "b"), "does not show where"),
        (PLAIN.replace("in messages", "in messages[-4:]"), chat(*"abcdef"), "does not show where"),
        (NEXT_STOPS, chat("a", calling({})), "leaves out a tool call"),
        (PLAIN, chat("a", calling("{town")), "cannot read the arguments of sky"),
        (PLAIN, chat("a", {"content": "b", "weight": 0.5}), "weight of 0.5"),
        (PLAIN, chat([{"type": "image"}], "b"), "other than text"),
        (PLAIN, {"prompt": "a", "chosen": "b", "rejected": "c"}, "pair of preferences"),
        (PLAIN, {"text": "a", "Chosen": "b", "Rejected": "c"}, "pair of preferences"),
        (PLAIN, chat("a", "c", chosen="b", rejected="c"), "pair of preferences"),
        (PLAIN, chat("a", "b", label=False), "(?s)is empty.*label of false"),
        (PLAIN, {"input_ids": [1, 2, 3], "position_ids": [0, 1, 7]}, "do not count"),
        (PLAIN, {"input_ids": [1, 2, 3], "seq_lengths": [2]}, "do not add up"),
        (None, chat("a", "b"), "--chat-template"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(template, row, message):
    save_tokenizer(template)
    with pytest.raises(DsccError, match=message):
        opened(lines(row))


DATED = "{{ strftime_now('%-d %b %Y, 100%%') if strftime_now is defined }}" + PLAIN


def test_a_template_prints_the_day_that_it_is_given_and_the_cache_knows():
    save_tokenizer(DATED)
    file = lines(chat("a", "b"))
    assert marked(opened(file, date="2024-02-03")) == ["3 Feb 2024, 100%" + plain("a", "b")]
    assert marked(opened(file, date="2025-03-04"))[0].startswith("4 Mar 2025")
    assert str(datetime.date.today().year) in marked(opened(file))[0]
    undated = (opened(file, template=PLAIN, date=day).batches.rows.examples for day in ("2024-02-03", "2025-03-04"))
    assert len({rows.ids.files[0].path for rows in undated}) == 1


def test_other_special_tokens_give_other_tokens():
    file = lines(chat("a", "b"))
    for token in ("<think>", "<call>"):
        save_tokenizer("{{ pad_token }}" + PLAIN, pad_token=token)
        assert marked(opened(file)) == [token + plain("a", "b")]


def test_a_template_is_a_file_a_tokenizers_or_itself():
    save_tokenizer(PLAIN), save_tokenizer(None, "bare")
    saved = write(("\ufeff" + PLAIN).replace("\n", "\r\n"), "windows.jinja")
    assert {template_source(text) for text in (saved, "tokenizer", PLAIN)} == {PLAIN}
    for text, message in [("plain.jinja", "does not exist"), (write("words"), "no Jinja"), ("bare", "has no chat")]:
        with pytest.raises(DsccError, match=message):
            template_source(text)


def test_only_a_run_of_an_earlier_release_on_the_same_data_is_corrected():
    save_tokenizer(PLAIN)
    talk, text, other = lines(chat("a", "b")), write("plain words"), lines(chat("a", "c"), name="other.jsonl")
    write("plain words", "folder/a.txt")

    def is_corrected(old, new, **settings):
        saved = SimpleNamespace(settings={"data": str(Path(old).absolute()), **settings}, data="before", position=8)
        return correction(saved, new, opened(new if isinstance(new, str) else new[0])) is not None

    assert is_corrected(talk, talk) and is_corrected("folder", "folder") and is_corrected("folder", "folder/a.txt")
    assert is_corrected(text, ("folder/a.txt", text))
    assert not (is_corrected(text, text) or is_corrected(talk, other) or is_corrected(talk, talk, date="2025-01-01"))


def test_a_resumed_run_leaves_out_what_it_had_and_a_new_one_is_refused():
    save_tokenizer(NEXT_STOPS)
    file = lines(chat("a", calling({})), chat("a", "b", chosen="c", rejected="d"))
    with pytest.raises(DsccError, match="leaves out a tool call"):
        opened(file)
    data = opened(file, resumed=True)
    assert marked(data) == ["<|user|>a<|assistant|>«b<|user|>»"]
    assert "1 of 2 rows" in data.notes[-2] and data.notes[-1].endswith("not used: chosen, rejected")


def trls_rows(tokenizer, rows, **options):
    from trl import SFTConfig, SFTTrainer

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = SFTConfig("trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **options)
    trainer = SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)
    return [(row["input_ids"], row["labels"]) for row in trainer.train_dataset]


def without_label_after(stop, rows):
    return [(ids, [X if before == stop else x for before, x in zip([X, *ids], labels)]) for ids, labels in rows]  # noqa: B905


def test_tokens_and_labels_are_trls_but_for_the_line_end_after_a_stop():
    tokenizer = save_tokenizer(SOURCES["smollm2"], eos_token="<|im_end|>")
    talks = [chat("a", "fine"), chat("a", "b", "c", "d")]
    pairs = [{"prompt": talk["messages"][:-1], "completion": talk["messages"][-1:]} for talk in talks]
    texts = [{"prompt": "Two make", "completion": " five."}, {"prompt": "a ", "completion": "fine<|im_end|>"}]
    for rows, options in [(talks, {"assistant_only_loss": True}), (pairs, {})]:
        theirs = trls_rows(tokenizer, rows, **options)
        assert theirs != examples(opened(lines(*rows))) == without_label_after(tokenizer.eos_token_id, theirs)
    assert examples(opened(lines(*texts))) == trls_rows(tokenizer, texts)

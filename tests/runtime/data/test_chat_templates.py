"""The tokens that are trained, under each of the published chat templates that TRL has a copy of."""

import json
import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from dscc.runtime.data.encoding.chat import Chat
from dscc.runtime.data.encoding.tokenizer import Templating
from dscc.runtime.data.encoding.turns import conversation
from dscc.runtime.spec.errors import DsccError

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
SOURCES = {file.stem: file.read_text(encoding="utf-8") for file in sorted(FOLDER.glob("*.jinja"))}
ORIGINALS = [name for name in SOURCES if not name.endswith("_training")]
MARKS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
TAG = r"</?[|\uff5c]?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]+\]"
# What the models stop at, from their generation configs and TRL's templates for training.
STOPS = (
    "</s> <|im_end|> <|eot_id|> <|end|> <|END_OF_TURN_TOKEN|> <\uff5cend\u2581of\u2581sentence\uff5c> <turn|> "
    "<|tool_response> <end_of_turn> <|user|> <|observation|> <|return|> <|call|> <end_of_utterance> </assistant> "
    "<|content_model_end_sampling|> <|eot|>"
).split()


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number):
    function = {"name": f"SAID_name{number}", "arguments": {"town": f"SAID_argument{number}"}}
    return {"type": "function", "id": f"call0000{number}", "function": function}


def result(number):
    return turn("tool", f"HEARD_result{number}", name="tool", tool_call_id=f"call0000{number}")


ASKED, AGAIN, ANSWER = turn("user", "HEARD_one"), turn("user", "HEARD_two"), turn("assistant", "SAID_last")
CONVERSATIONS = {
    "later turns": [ASKED, turn("assistant", "SAID_first"), AGAIN, ANSWER],
    "system": [turn("system", "HEARD_system"), ASKED, turn("assistant", "<b>SAID_first</b>"), AGAIN, ANSWER],
    "reasoning": [
        *(ASKED, turn("assistant", "SAID_first", reasoning_content="SAID_thought1"), AGAIN),
        ANSWER | {"reasoning_content": "SAID_thought2"},
    ],
    "reasoning in the text": [
        *(ASKED, turn("assistant", "<think>\nSAID_thought1\n</think>\n\nSAID_first"), AGAIN),
        turn("assistant", "<think>\nSAID_thought2\n</think>\n\nSAID_last"),
    ],
    "call": [ASKED, turn("assistant", "", tool_calls=[call(1)]), result(1), ANSWER, AGAIN, turn("assistant", "SAID_x")],
    "parallel calls": [ASKED, turn("assistant", "", tool_calls=[call(1), call(2)]), result(1), result(2), ANSWER],
    "calls with words": [
        *(ASKED, turn("assistant", "SAID_first", tool_calls=[call(1)]), result(1)),
        turn("assistant", "", tool_calls=[call(2)], reasoning_content="SAID_thought"),
    ],
}
PARAMETERS = {"type": "object", "properties": {"town": {"type": "string", "description": "a"}}, "required": ["town"]}
TOOLS = [{"type": "function", "function": {"name": "HEARD_tool", "description": "a", "parameters": PARAMETERS}}]


@cache
def tokenizer():
    """Bytes, and each tag as one token."""
    backend = Tokenizer(models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    made.add_tokens(sorted({*STOPS, *re.findall(TAG, "".join(SOURCES.values()))}))
    return made


def stretches(ids, mask):
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
    return [(trained, tokenizer().decode([token for token, _ in run])) for trained, run in runs]


def spellings(turns):
    """As given, with arguments as JSON text, and with contents as parts: no one of them suits all templates."""
    quoted = re.sub(r'\{"town": "\w+"\}', lambda found: json.dumps(found[0]), json.dumps(turns))
    return [turns, json.loads(quoted), [x | {"content": [{"type": "text", "text": x["content"]}]} for x in turns]]


def printed(source, turns, tools, **options):
    """By transformers alone. None if the template refuses the turns, or loses a call."""
    calls = [x["function"]["name"] for item in turns for x in item.get("tool_calls", ())]
    for spelled in spellings(turns):
        try:
            text = tokenizer().apply_chat_template(spelled, tools, chat_template=source, tokenize=False)
        except Exception:
            continue
        if "{'" not in text and all(word in text for word in ("HEARD_one", *calls)):
            return tokenizer().apply_chat_template(spelled, tools, chat_template=source, **options)
    return None


def cases(source):
    chat = Chat(tokenizer(), Templating(source))
    for kind, turns in CONVERSATIONS.items():
        tools = TOOLS if "call" in kind else None
        yield kind, turns, tools, lambda x=turns, tools=tools: chat.encode(conversation([], x, tools, None, "a row"))


@pytest.mark.parametrize("name", ORIGINALS)
def test_what_the_assistant_says_is_trained_with_its_stop_and_nothing_else(name):
    for kind, turns, tools, encode in cases(SOURCES[name]):
        text = printed(SOURCES[name], turns, tools, tokenize=False)
        if text is None:
            assert kind not in ("later turns", "reasoning")
            with pytest.raises(DsccError, match=r"chat template (fails|leaves out a tool call)"):
                encode()
            continue
        encoded = encode()
        parts = stretches(encoded.ids, encoded.trained)
        trained, given = ([words for x, words in parts if x == wanted] for wanted in (True, False))
        assert "".join(words for _, words in parts) in (text, text + "<|user|>", text + "<|observation|>"), kind
        assert set(re.findall(r"SAID_\w+", text)) == set(re.findall(r"SAID_\w+", " ".join(trained))), (kind, parts)
        assert "HEARD" not in "".join(trained) and not re.search("SAID_(?!name)", "".join(given)), (kind, parts)
        # One template prints nothing between the words of a turn that calls and the next header.
        endings = (*STOPS, *["SAID_first"] * ((name, kind) == ("diffusion_gemma", "calls with words")))
        assert all(words.endswith(endings) for words in trained), (kind, parts)
        assert not any(re.match(r"\s*(<[^<>]*>)*(assistant|model|Assistant)", x) for x in trained), (kind, parts)


def only_in(ids, mask, other):
    return re.sub(r"\s", "", tokenizer().decode([x for x, a, b in zip(ids, mask, other, strict=True) if a and not b]))


@pytest.mark.parametrize("name", [name for name in ORIGINALS if f"{name}_training" in SOURCES])
def test_the_turns_found_are_those_that_trl_marks(name):
    """A twin may print other text than its original, so it is also read itself, without its marks."""
    twin, compared = SOURCES[f"{name}_training"], 0
    unmarked = MARKS.sub(lambda found: f"{found[1]}{'endif' if found[2] else 'if true'}{found[3]}", twin)
    # The differences that docs/chat.md states, beside white space.
    only_ours = "</?think>" + r"|SAID_thought\d?" * name.startswith(("laguna", "qwen3_5_nothink"))
    only_theirs = r"</?think>|<\|channel>thought" + "|</s>" * name.startswith("phi")
    for source in (SOURCES[name], unmarked):
        for kind, turns, tools, encode in cases(source):
            theirs = printed(twin, turns, tools, return_dict=True, return_assistant_tokens_mask=True)
            if theirs is None or printed(source, turns, tools, tokenize=False) is None:
                continue
            ours = encode()
            if ours.ids == theirs["input_ids"]:
                compared += 1
                masks = ours.trained, theirs["assistant_masks"]
                assert re.fullmatch(f"({only_ours})*", only_in(ours.ids, *masks)), kind
                assert re.fullmatch(f"({only_theirs})*", only_in(ours.ids, *masks[::-1])), kind
    assert compared >= 3

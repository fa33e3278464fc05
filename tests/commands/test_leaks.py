"""A run opens no port to other machines, writes no credential, and prints names as text."""

import ipaddress
import json
import os
from functools import partial
from pathlib import Path

import psutil
import pytest

import dscc as package
from dscc.runtime.spec.credentials import without_credentials
from tests.commands.test_cli import SHORT, TINY, dscc, variation  # noqa: F401
from tests.models.tiny import LM
from tests.support.harness import compiled, run_program, sgd_config, share, tokens

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("ranks")


def listening(changes, program):
    for name, value in (changes | {"GLOO_SOCKET_IFNAME": None}).items():
        os.environ.pop(name) if value is None else os.environ.update({name: value})
    engine = package.initialize(program, config=sgd_config())
    engine.train_batch(share(engine, tokens()))
    addresses = {x.laddr.ip for x in psutil.Process().net_connections() if x.status == psutil.CONN_LISTEN}
    return addresses, os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]


@pytest.mark.parametrize(
    ("plan", "changes"),
    [("tp1", {}), ("tp2", {}), ("dp2", {"MASTER_ADDR": "localhost", "LOCAL_WORLD_SIZE": None})],
    ids=["alone", "launched", "by hand"],
)
def test_a_run_on_one_machine_listens_on_the_loopback_alone(plan, changes):
    for addresses, *interfaces in run_program(partial(listening, changes), compiled(LM, plan), LM):
        assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)
        assert interfaces == ["lo", "lo"]


SECRET = "s3cr3t-value"
NEEDS_A_TOKEN = """
def build_model(token):
    assert token and token.endswith("value"), "the token is missing"
    return LM(1)
"""


def test_credentials_reach_the_ranks_and_nothing_that_is_written_or_printed(dscc):
    model, token = variation(TINY, NEEDS_A_TOKEN), ("--arg", f"token={SECRET}")
    config = Path("..", f"{Path.cwd().name}.json")
    config.write_text(json.dumps({"comet": {"enabled": False, "api_key": SECRET}}))
    train = "train", *SHORT, "--out", "run", "--ds-config", config
    outcomes = [
        dscc("compile", model, "--plan", "tp2", *token, "-o", "program"),
        dscc(*train, "program", *token, "--steps", 1),
        dscc(*train, model, "--plan", "tp1", "--arg", "token=another-value", "--resume"),
        dscc("plan", model, *token, "--devices", 1),
        dscc("export", "run", "-o", "exported"),
    ]
    assert "--arg token has a credential" in outcomes[0].out
    assert not [x for x in outcomes if SECRET in x.out + x.err or "another-value" in x.out + x.err]
    files = [file for file in Path().rglob("*") if file.is_file()]
    assert not [file for file in files if SECRET.encode() in file.read_bytes() or b"another-value" in file.read_bytes()]


@pytest.mark.parametrize(
    "entry",
    [
        *({name: "abc"} for name in ("token", "use_auth_token", "HF_TOKEN", "apiKey", "client_secret", "password")),
        *({name: "s3cret"} for name in ("db_pass", "pwd", "mlflow_token")),
        {"auth": {"user": "me", "pass": "abc"}},
        {"api_keys": ["abc"]},
        {"client": "sk-proj-" + "a1" * 12},
        {"source": "https://abc@example.com/model"},
        {"github_token": "ghp_" + "a1" * 18},
        {"source": "https://me:abc@example.com/model"},
        {"source": "https://example.com/model?X-Amz-Signature=abc"},
        {"anything": "hf_" + "aB" * 17},
    ],
    ids=str,
)
def test_a_credential_is_known_by_its_name_or_its_form(entry):
    assert without_credentials({"nested": [entry]}) == {"nested": [dict.fromkeys(entry)]}


def test_a_setting_is_not_taken_for_one():
    settings = {"pad_token": "<|pad|>", "cls_token": True, "token": 3, "label_key": "labels", "tokenizer": "a/b@c"}
    settings |= {"image_token": "<img>", "eos_token": "end", "forward_pass": 2, "nested": {"token": "cls"}}
    assert without_credentials(settings) == settings


ODD = "x\x1b]0;title\x07\x9b2J\u202e"
ODD_MODULE = f"""
def build_model():
    return LM(1, **{{{ODD!a}: MLP}})
"""


def test_names_from_files_are_printed_as_text(dscc):
    model = variation(TINY, ODD_MODULE)
    Path("config.json").write_text(json.dumps({ODD: 1}))
    Path("rows.jsonl").write_text(json.dumps({ODD: 1}))
    for outcome in (
        dscc("compile", model, "--plan", "tp2"),
        dscc("explain", model, "--plan", "tp2"),
        dscc("train", TINY, "--plan", "tp1", *SHORT, "--ds-config", "config.json", "--out", ODD),
        dscc("train", TINY, "--plan", "tp1", "--data", "rows.jsonl", "--traceback", status=2),
        dscc("train", TINY, "--plan", "tp1", "--data", f"{ODD}.txt", status=2),
        dscc("export", ODD, "-o", f"{ODD}2"),
    ):
        said = outcome.out + outcome.err
        assert r"x\x1b]0;title" in said and not set(said) & set("\x1b\x07\x9b\u202e"), said

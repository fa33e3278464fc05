"""How a run is asked for and followed: repeated flags, a file of flags, epochs and trackers."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dscc.commands.request import _settings
from dscc.commands.settings import Saved, Settings
from dscc.commands.train import run as train
from dscc.compiler.loading.source import parse_args
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.train import trackers
from dscc.runtime.train.run_folder import RunFolder
from tests.commands.test_cli import TINY, dscc, metrics  # noqa: F401
from tests.commands.test_run import write_rows

# ruff: noqa: F811


@pytest.fixture
def asked(dscc, monkeypatch):
    """The request and the settings that some arguments come to, and what was said of them."""
    calls = []
    monkeypatch.setattr(train, "run", lambda request, settings, target: calls.append((request, settings)))

    def ask(*arguments):
        said = dscc("train", *arguments).err
        return *calls.pop(), said

    return ask


def test_a_repeated_flag_adds_up_or_is_named(asked, dscc):
    flags = "--data a --data b --eval-data c --eval-data d --lora r=2 --lora lora_alpha=4 --arg x=1 --arg y=2"
    request, settings, said = asked("m.py", *flags.split(), "--report-to", "wandb,mlflow", "--report-to", "wandb")
    assert (settings.data, settings.eval_data, settings.report_to) == (("a", "b"), ("c", "d"), ("wandb", "mlflow"))
    assert (request.lora, said) == ("r=2,lora_alpha=4", "")
    flags = "--lr 1 --lr=2 --derive --no-derive --arg x=1 --arg x=2 --moe experts=2,top_k=1 --moe top_k=2"
    request, settings, said = asked("m.py", *flags.split())
    assert (settings.lr, request.derive) == (2, False)
    for words in ("counts: --lr 2", "counts: --no-derive", "--arg sets x 2 times", "--moe sets top_k 2 times"):
        assert words in said
    assert "--output is given 2 times" in dscc("export", "run", "-o", "a", "--output", "b", status=2).err
    assert "cannot be mixed" in dscc("train", "m.py", "--data", "a", "--data", "random", status=2).err


TOML = """model = "m.py"  # café
plan = "tp2"
data = ["a", "b"]
epochs = 2
lr = 1e-3
seq_len = "8"
save-every = 5
resume = true
derive = false
out = "no"
[arg]
name = "12"
eps = 1e-5
[lora]
r = 4
target_modules = ["q", "v"]
"""
YAML = """---
model: m.py  # café
plan: tp2
data:
  - a
  - b
epochs: 2
lr: 1e-3
seq-len: "8"
save_every: 5
resume: True
no-derive: yes
out: no
warmup:
arg: {name: "12", eps: 1e-5}
lora: r=4,target_modules=["q", "v"]
"""


@pytest.mark.parametrize(
    ("name", "text"), [("run.toml", TOML), ("run.yaml", YAML), ("RUN.YML", YAML)], ids=["t", "y", "Y"]
)
def test_a_file_gives_the_flags_and_flags_win(asked, name, text):
    for content in (text.encode(), text.replace("\n", "  \r\n").encode("utf-8-sig"), text.encode("utf-16")):
        Path(name).write_bytes(content)
        request, settings, said = asked("--config", name)
        assert (request.model, str(request.plan), request.derive, said) == ("m.py", "tp2", False, "")
        assert parse_args(request.args) == {"name": "12", "eps": 1e-5}
        assert _settings("", request.lora, "") == {"r": 4, "target_modules": ["q", "v"]}
        assert settings == Settings(("a", "b"), epochs=2, lr=1e-3, length=8, save_every=5, resume=True, out=Path("no"))
    flags = "--data c --steps 3 --lr 0 --derive --no-save --lora r=8 --arg eps=1"
    request, settings, said = asked("other.py", "--config", name, *flags.split())
    assert settings == Settings("c", steps=3, lr=0, length=8, no_save=True, out=Path("no"))
    assert (request.model, request.derive, said) == ("other.py", True, "")
    assert parse_args(request.args) == {"name": "12", "eps": 1}
    assert _settings("", request.lora, "") == {"r": 8, "target_modules": ["q", "v"]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "epoch = 2", "epoch in a.toml is no flag of dscc train\n  the nearest names are epochs"),
        ("a.toml", "[train]\nsteps = 2", "at the top level"),
        ("a.toml", 'config = "a.toml"', "is no flag"),
        ("a.toml", "steps = 2.5", "steps in a.toml"),
        ("a.toml", "steps = 0", "steps in a.toml"),
        ("a.toml", "steps = true", "steps in a.toml is true"),
        ("a.toml", "plan = ['tp1', 'tp2']", "give it one text"),
        ("a.toml", "resume = 3", "write true or false"),
        ("a.toml", "seq-len = 2\nseq_len = 3", "says what seq-len in a.toml does"),
        ("a.toml", "steps = 2\nepochs = 1", "both say where the run ends"),
        ("a.toml", "epochs = nan", "--epochs is nan"),
        ("a.toml", "report-to = 'neptune'", "does not know 'neptune'"),
        ("a.toml", "steps\xa0= 2", "no-break space"),
        ("a.toml", "", "is empty"),
        ("a.yaml", "lr: 1\nlr: 2", "line 2 gives lr a second time"),
        ("a.yaml", "- lr", "a line for each flag"),
        ("a.yaml", "arg: {a: &a [1], b: *a}", "alias"),
        ("a.yaml", "arg: {a: !!python/name:print }", "cannot read the config file"),
        ("a.json", "{}", "goes to --ds-config"),
    ],
)
def test_a_bad_file_of_flags_is_refused(dscc, name, text, message):
    Path(name).write_text(text, encoding="utf-8")
    assert message in dscc("train", "m.py", "--config", name, status=2).err


def test_the_same_command_resumes_on_the_same_commits_of_several_data_sets(tmp_path):
    stored = [str(tmp_path), f"owner/set@{'a' * 40}"]
    saved = Saved(Settings().remembered() | {"data": stored}, {}, {}, "float32", "", 0)
    for given in (None, (str(tmp_path), "owner/set")):
        assert saved.continued(Settings(data=given), {})[0].data == tuple(stored)


def test_a_run_of_epochs_on_two_files_resumes_with_another_batch(dscc, ranks):
    Path("a").mkdir()
    write_rows(7, "a/train.jsonl"), write_rows(5, "b.jsonl")
    scheduler = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": "auto"}}
    Path("ds.json").write_text(json.dumps({"scheduler": scheduler}))
    dscc("compile", TINY, "--plan", "tp1", "--arg", "depth=1", "-o", "one")
    assert "needs data that ends" in dscc("train", "one", "--epochs", 1, status=2).err
    run = "train", "one", "--out", "run", "--resume"
    data = "--data", "a", "--data", "b.jsonl", "--eval-rows", 2
    out = dscc(*run, *data, "--epochs", 1.1, "--batch", 4, "--ds-config", "ds.json", "--report-to", "tensorboard").out
    assert "an epoch has 10 rows, and the run ends at step 3, epoch 1.20" in out and "epoch 0.40" in out
    assert json.loads(Path("run/resolved_config.json").read_text())["scheduler"]["params"]["total_num_steps"] == 3
    assert "note: from a, reading train.jsonl" in out
    Path("run.yaml").write_text("model: one\nepochs: 1\ndata: [a, b.jsonl]")
    assert len(dscc("data", "--config", "run.yaml", "--json").out.splitlines()) == 12
    write_rows(3, "a/extra.jsonl")  # A new run would be refused for it.
    assert "at step 3 already; a larger --epochs" in dscc(*run).out
    dscc(*run, "--epochs", 2.2, "--batch", 5)
    assert metrics("run", "epoch") == pytest.approx([0.4, 0.8, 1.2, 1.7, 2.2])
    losses = EventAccumulator("run/tensorboard").Reload().Scalars("dscc/loss")
    assert {x.step: x.value for x in losses} == pytest.approx(dict(enumerate(metrics("run", "loss"), 1)))


def test_wandb_and_mlflow_get_one_run_across_a_resume(dscc, ranks, monkeypatch, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    store = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (offline | folders | store).items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("wandb")
    client = pytest.importorskip("mlflow").MlflowClient()
    run = "train", TINY, "--plan", "tp2", "--arg", "depth=1", "--seq-len", 4, "--out", "run", "--resume"
    dscc(*run, "--steps", 2, "--report-to", "wandb,mlflow")
    dscc(*run, "--steps", 3)
    (tracked,) = client.search_runs(["0"])
    assert (tracked.info.status, tracked.data.params["arg depth"]) == ("FINISHED", "1")
    history = client.get_metric_history(tracked.info.run_id, "dscc/loss")
    assert sorted((x.step, x.value) for x in history) == list(enumerate(metrics("run", "loss"), 1))
    first, second = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert first.name == second.name
    for log, loss in zip((first, first, second), metrics("run", "loss"), strict=True):
        assert str(loss).encode() in log.read_bytes()


def test_a_tracker_that_is_missing_is_refused_before_launch(dscc, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in dscc("train", TINY, "--plan", "tp1", "--report-to", "wandb", status=2).err


def test_a_tracker_gets_no_credential_and_its_later_fault_ends_no_run(monkeypatch, tmp_path, capsys):
    seen = []

    @contextmanager
    def failing(folder, step, options):
        seen.append(options)
        if step:
            raise OSError("no key")
        yield lambda scalars, step: seen.append(1 / (step - 2))

    monkeypatch.setitem(trackers.TRACKERS, "failing", failing)
    tracking = trackers.Tracking(("failing",), {"arg api_key": "secret", "lr": 1})
    with tracking.started(RunFolder(tmp_path), 0) as track:
        for step in (1, 2, 3):
            track({}, step)
    assert seen == [{"arg api_key": None, "lr": 1}, -1]
    assert "no metrics from step 2 on" in capsys.readouterr().err
    with pytest.raises(DsccError, match="no key"), tracking.started(RunFolder(tmp_path), 1):
        pass

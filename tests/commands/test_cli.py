"""The command line, from its arguments to its exit status."""

import json
import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from dscc.cli import app
from tests.support.paths import TESTS

TINY, LLAMA = TESTS / "models" / "tiny.py", TESTS.parent / "examples" / "llama_schedule.py"
SHORT = ("--steps", 3, "--seq-len", 8, "--batch", 8, "--lr", 0.01)

pytestmark = pytest.mark.usefixtures("ranks")


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def dscc(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSCC_CACHE", str(tmp_path / "cache"))

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as end:
            app(list(map(str, arguments)), prog_name="dscc")
        outcome = Outcome(end.value.code, *capfd.readouterr())
        assert outcome.status == status, outcome.out + outcome.err
        return outcome

    return run


def metrics(folder, key):
    return [json.loads(line)[key] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def variation(of, addition):
    """A model file with more lines at its end."""
    Path("varied.py").write_text(f"{of.read_text()}\n\n{addition}\n")
    return "varied.py"


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def test_compile_says_what_was_split_cut_and_left_whole(dscc):
    out = dscc("compile", TINY, "--plan", "tp2pp2", "--arg", "tied=true").out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    split, whole = lines[: lines.index("replicated:")], lines[lines.index("replicated:") :]
    assert {"embed.weight [23, 16] dim 0: 12/11 a rank", "layers.*.mlp.down.weight [16, 24] dim 1: 12 a rank"} < {
        *split
    }
    assert {"layers.*.mlp.down.bias [16]", "tied: embed.weight on stages 0, 1"} < {*whole}
    assert "cut after layers.0" in out
    assert Path("build/LM-tp2pp2/model.py").is_file()


BRANCHES_ON_ONE_ROW = """
class Branches(LM):
    def body(self, x):
        return super().body(x.sin() if x.size(0) == 1 else x)

def build_model():
    return Branches()
"""


def test_train_says_once_that_it_compiles_again(dscc):
    model = variation(TINY, BRANCHES_ON_ONE_ROW)
    err = dscc("train", model, "--plan", "tp2", "--micro-batch", 1, "--no-save", *SHORT).err
    (message,) = (line for line in err.splitlines() if "compiled the model again" in line)
    assert "input_ids int64[1, 8]" in message and "needs rows != 1" in message


def test_the_hand_written_llama_schedule_verifies(dscc):
    assert "LlamaForCausalLM at tp4pp2 trains like the original" in dscc("verify", LLAMA, "--plan", "tp4pp2").out


@pytest.mark.parametrize("flags", [["--plan", "tp4pp2"], ["--plan", "tp4", "--no-derive"]], ids=["derived", "alone"])
def test_a_lone_shard_col_verifies(dscc, flags):
    model = variation(LLAMA, "def schedule(sch):\n    sch.shard_col('self_attn.q_proj')")
    assert "trains like the original" in dscc("verify", model, *flags, "--steps", 2).out


def test_a_model_with_dropout_verifies_in_bf16(dscc):
    options = "--plan", "tp2", "--dtype", "bf16", "--arg", "dropout=0.1", "--arg", "depth=1"
    out = dscc("verify", TESTS / "models" / "fused_gpt.py", *options).out
    assert "probability at zero" in out and "evaluation mode" not in out and "trains like the original" in out


@pytest.mark.parametrize(
    ("old", "new"),
    [("F.gelu(", "F.silu("), ("tp.sum_grad(", "tp.rank * 0 + (")],
    ids=["wrong loss", "wrong gradients alone"],
)
def test_verify_fails_on_a_source_that_was_edited_to_be_wrong(dscc, old, new):
    dscc("compile", TINY, "--plan", "tp2", "-o", "program")
    edit("program/model.py", old, new)
    out = dscc("verify", "program", status=1).out
    assert "DIFFERS from the original" in out and "the gradient of embed.weight is off" in out


def test_a_seed_gives_the_same_run_under_every_plan_and_from_a_compiled_folder(dscc):
    out = dscc("train", TINY, "--plan", "tp1", *SHORT, "--seed", 5, "--out", "one").out
    assert "step 3/3" in out and "tokens/s" in out
    dscc("compile", TINY, "--plan", "tp2pp2", "-o", "program")
    dscc("train", "program", *SHORT, "--seed", 5, "--out", "compiled")
    dscc("train", TINY, "--plan", "dp2zero2", *SHORT, "--seed", 5, "--out", "zero")
    dscc("train", TINY, "--plan", "tp1", *SHORT, "--seed", 6, "--out", "other")
    assert metrics("one", "step") == [1, 2, 3]
    for run in ("compiled", "zero"):
        for key in ("loss", "grad_norm"):
            assert metrics(run, key) == pytest.approx(metrics("one", key), rel=1e-4)
    assert metrics("other", "loss") != pytest.approx(metrics("one", "loss"), rel=1e-3)


def test_training_learns_a_text(dscc):
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    options = "--data", "text.txt", "--steps", 25, "--seq-len", 16, "--lr", 0.03, "--arg", "vocab=256"
    dscc("train", TINY, "--plan", "tp2", *options, "--out", "run")
    first, *_, last = metrics("run", "loss")
    assert first == pytest.approx(math.log(256), abs=0.5)
    assert last < 1.5


def test_train_joins_the_ranks_of_torchrun(dscc):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    command = ["-m", "dscc", "train", TINY, "--plan", "tp1", *SHORT, "--out", "joined"]
    done = subprocess.run([*torchrun, *rendezvous, *map(str, command)], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "on 2 ranks" in done.stdout and done.stdout.count("step 3/3") == 1
    dscc("train", TINY, "--plan", "tp1", *SHORT, "--out", "alone")
    assert metrics("joined", "loss") == pytest.approx(metrics("alone", "loss"), rel=1e-4)


def test_a_rank_that_fails_ends_the_run_and_its_error_comes_first(dscc):
    dscc("compile", TINY, "--plan", "tp2", "-o", "program")
    edit("program/model.py", "F.gelu(", "1 / (1 - self.tp.rank) * F.gelu(")
    assert dscc("train", "program", *SHORT, status=1).err.startswith("error: rank 1 failed: ZeroDivisionError")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", TINY, "--plan", "tp4xx2"], "cannot read 'xx2'"),
        (["compile", TINY], "needs a plan"),
        (["compile", "missing.py", "--plan", "tp2"], "there is no file or folder missing.py"),
        (["compile", TINY, "--plan", "tp2", "--arg", "deep=3"], "deep"),
        (["verify", TINY, "--plan", "pp4"], "more stages than LM has layers: it has 2"),
        (["train", TINY, "--plan", "tp2", "--data", "missing.txt"], "missing.txt"),
        (
            ["train", TINY, "--plan", "tp2", "--ds-config", TESTS / "fixtures" / "configs" / "typo.json"],
            "zero_optimization",
        ),
        (["train", TINY, "--plan", "dp2", "--batch", 3], "dp 2"),
        (["train", TESTS / "models" / "fused_gpt.py", "--plan", "tp2", "--seq-len", 65], "64"),
    ],
)
def test_bad_arguments_exit_2_before_launch(dscc, arguments, message):
    outcome = dscc(*arguments, status=2)
    assert outcome.err.startswith("error: ") and message in outcome.err
    assert "Traceback" not in outcome.err and "training" not in outcome.out


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("def schedule(sch):\n    sch.shard_col('mlp.upp')", "the nearest names are mlp.up"),
        ("def build_model():\n    raise KeyError('no such size')", "no such size"),
        ("MLP.forward = lambda self, x: x @ x", "layers.0.mlp raised RuntimeError"),
        ("LM.loss = lambda self, logits, labels: logits", "returns no scalar loss"),
        ("LM.loss = lambda self, logits, labels: logits.sum() if labels.any() else 0", "branches on a tensor's value"),
    ],
    ids=["path", "builder", "forward", "no loss", "untraceable"],
)
def test_a_bad_model_exits_2_with_a_traceback_only_on_request(dscc, addition, message):
    command = "compile", variation(TINY, addition), "--plan", "tp2"
    err = dscc(*command, status=2).err
    assert err.startswith("error: ") and message in err and "Traceback" not in err
    assert "Traceback" in dscc(*command, "--traceback", status=2).err


def test_a_plan_that_does_not_fit_the_launchers_world_exits_2(dscc, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert "the launched world has 3" in dscc("train", TINY, "--plan", "tp2", status=2).err


def test_a_compiled_folder_keeps_its_plan(dscc):
    dscc("compile", TINY, "--plan", "tp2", "-o", "program")
    assert "compiled already, for tp2" in dscc("train", "program", "--plan", "tp4", status=2).err
    assert "compiled already, for tp2" in dscc("train", "program", "--plan", "tp2sp", status=2).err


def test_an_earlier_run_is_not_overwritten(dscc):
    Path("metrics.jsonl").write_text("mine")
    assert "holds a run already" in dscc("train", TINY, "--plan", "tp1", "--out", ".", status=2).err
    assert Path("metrics.jsonl").read_text() == "mine"


WRONG_VALUE = """
class Steeper(nn.Module):
    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:]) * 1.5


def schedule(sch):
    sch.replace("layers.1.norm", Steeper())
"""
WRONG_GRADIENT = """
def activation(x):
    return F.gelu(x)


def straight_through(x):
    return x + (F.gelu(x) - x).detach()


def schedule(sch):
    sch.replace(sch.find(activation)[0], straight_through)
"""


@pytest.mark.parametrize(
    ("addition", "reference", "culprit", "text"),
    [
        (WRONG_VALUE, "the changed model", "value that differs comes from mul in layers.1.norm", "* 1.5"),
        (WRONG_GRADIENT, "its own tp1", "gradient that differs comes from gelu in layers.0.mlp", ".detach()"),
    ],
    ids=["value", "gradient"],
)
def test_verify_names_the_first_op_that_a_replacement_changes(dscc, addition, reference, culprit, text):
    file = variation(TINY, addition)
    (line,) = (number for number, source in enumerate(Path(file).read_text().splitlines(), 1) if text in source)
    out = dscc("verify", file, "--plan", "tp2pp2").out
    assert f"trains like {reference}" in out
    assert f"the schedule changes the result: the first {culprit} (varied.py:{line})" in out


def test_verify_finds_a_program_that_differs_from_its_own_tp1(dscc):
    dscc("compile", variation(TINY, WRONG_GRADIENT), "--plan", "tp2", "-o", "built", "--dump-graphs", "graphs")
    assert "detach" in next(Path("graphs").glob("*-sharding.txt")).read_text()
    source = Path("built/model.py")
    source.write_text(source.read_text().replace("F.gelu(", "F.relu("))
    assert "DIFFERS from its own tp1" in dscc("verify", "built", "--steps", 1, status=1).out


def test_verify_takes_fewer_layers_of_a_model_that_is_too_big(dscc):
    file = variation(TESTS.parent / "examples" / "model.py", "")
    with patch("psutil.virtual_memory", lambda: SimpleNamespace(available=40e6)):
        out = dscc("verify", file, "--plan", "tp2", "--arg", "layers=12", "--steps", 1).out
    assert "verifying a copy with 2 of its 12 layers" in out
    assert "trains like the original" in out


def test_the_argument_that_the_deepspeed_launcher_adds_is_taken(dscc):
    assert "wrote" in dscc("--local_rank=0", "compile", TINY, "--plan", "tp1").out

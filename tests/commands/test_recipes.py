"""The recipes of a long run: a budget of tokens, its schedule, a way past bad batches, and a profile."""

import json
import random
from itertools import accumulate
from pathlib import Path

import pytest

from dscc.commands.settings import Settings
from dscc.commands.train import ending
from dscc.runtime.data.skipping import Skips
from dscc.runtime.spec.units import parse_count, show_count
from tests.commands.test_cli import TINY, dscc, metrics, variation  # noqa: F401
from tests.commands.test_run import saved, write_rows
from tests.commands.test_run_options import asked  # noqa: F401

# ruff: noqa: F811

SMALL = ("--arg", "depth=1", "--plan", "tp1")


def test_counts_are_read_and_shown():
    texts = {"10B": 10**10, "1.5t": 15 * 10**11, "4.1M": 4_100_000, "2e6": 2 * 10**6, "1,000": 1000, "1_000.0": 1000}
    assert {text: parse_count(text) for text in texts} == texts
    assert [text for text in ("", "1.5", "1,5B", "-1", "nan", "1e99", "10Bn", "B") if parse_count(text)] == []
    assert list(map(show_count, (0, 999, 65_536, 999_999, 10**10))) == ["0", "999", "65.5K", "1M", "10B"]


def test_skips_map_the_kept_rows_to_their_positions():
    rng = random.Random(0)
    for _ in range(200):
        spans = [range(start, start + rng.randint(1, 6)) for start in rng.choices(range(30), k=rng.randrange(5))]
        skips, start, count = Skips.parse(Skips.of(spans).spelled()), rng.randrange(40), rng.randint(1, 9)
        kept = [x for x in range(start, 99) if not any(x in span for span in spans)][:count]
        assert list(skips.following(start, count)) == kept
        assert skips.covering(start, count) == range(kept[0], kept[-1] + 1)


def test_the_flags_are_keys_of_a_file_too(asked):
    lines = 'tokens = "10B"', "decay_start = 5", "min-lr = 1e-5", "skip-bad-steps = 2", 'profile = "3:4"'
    Path("run.toml").write_text("\n".join([*lines, 'skip-rows = ["8:9", "1:3,2:5"]']))
    Path("run.yaml").write_text("tokens: 1e10\nskip-rows: 10:20\nprofile: 2")
    want = Settings(
        tokens=10**10, decay_start=5, min_lr=1e-5, skip_bad_steps=2, skip_rows=("1:5", "8:9"), profile=range(3, 5)
    )
    assert asked("m.py", "--config", "run.toml")[1] == want
    assert asked("m.py", "--config", "run.yaml")[1] == Settings(tokens=10**10, skip_rows=("10:20",), profile=2)
    assert asked("m.py", "--config", "run.yaml", "--steps", 3)[1].tokens is None


def test_what_makes_no_recipe_is_refused(dscc):
    dscc("compile", TINY, *SMALL, "-o", "one")
    for flags, message in [
        ("--tokens 0", "--tokens is '0'"),
        ("--tokens 1K --epochs 1", "--epochs and --tokens both say"),
        ("--skip-rows 5:5", "no span of rows"),
        ("--skip-rows 5", "no span of rows"),
        ("--profile 0", "--profile is '0'"),
        ("--profile 4:3", "--profile is '4:3'"),
        ("--profile 30:31", "the run ends at step 20"),
        ("--min-lr 1e-5", "no effect without a decay"),
        ("--min-lr inf --decay linear", "--min-lr is inf"),
        ("--min-lr 1 --decay linear", "above the learning rate of 0.0001"),
        ("--warmup 5 --decay-start 3", "within the --warmup"),
        ("--decay-start 8 --decay-steps 4", "and not its length"),
    ]:
        assert message in dscc("train", "one", *flags.split(), status=2).err
    assert not Path("runs").exists()


def test_warmup_stable_decay():
    factor = Settings(steps=8, warmup=2, decay_start=4, min_lr=0.02).rate_factor(0.1)
    assert list(map(factor, range(10))) == pytest.approx([0.5, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])


@pytest.mark.parametrize("warmup", [(), ("--warmup", 1)], ids=["no schedule", "warmup"])
def test_a_decay_that_a_resume_adds_starts_from_the_runs_rate(dscc, ranks, warmup):
    train = "train", TINY, *SMALL, "--seq-len", 4, "--out", "run", "--resume"
    dscc(*train, "--steps", 4, "--lr", 0.1, *warmup)
    decay = "--decay", "linear", "--decay-steps", 8, "--min-lr", 0.02
    assert "the decay starts there" in dscc(*train, *decay, "--steps", 6).out
    dscc(*train, *decay, "--steps", 9)
    assert metrics("run", "lr") == pytest.approx([0.1] * 5 + [0.08, 0.06, 0.04, 0.02])
    assert metrics("run", "tokens") == [32 * step for step in range(1, 10)]


def test_a_budget_counts_the_tokens_without_padding_through_resumes(dscc, ranks, monkeypatch):
    write_rows(40)
    train = "train", TINY, "--arg", "depth=1", "--out", "run", "--resume"
    out = dscc(*train, "--plan", "tp1", "--data", "rows.jsonl", "--batch", 4, "--tokens", 50).out
    seen = metrics("run", "tokens")
    assert seen[-2] < 50 <= seen[-1] and f"50 tokens take about {len(seen)} steps" in out
    assert "a larger --tokens takes it further" in dscc(*train, "--plan", "tp1").out
    monkeypatch.setattr(ending, "_COUNTED_ROWS", 1)  # The steps are then estimated, as those of a long run are.
    dscc(*train, "--plan", "dp2", "--tokens", "0.4K", "--batch", 2, "--save-every", 7)
    seen, steps = metrics("run", "tokens"), metrics("run", "step")
    assert seen[-2] < 400 <= seen[-1] and saved("run").count(f"step-{steps[-1]}")
    rates = zip(metrics("run", "tokens_per_second"), metrics("run", "step_seconds"), strict=True)
    assert seen == list(accumulate(round(rate * seconds) for rate, seconds in rates))
    (epoch,) = (line for line, rows in enumerate(metrics("run", "rows")) if rows.endswith(":40"))
    assert seen[epoch] == sum(3 + index % 5 for index in range(40))


BAD_ROWS = """
def dataset():
    from dscc.runtime.data.shuffle import shuffled

    ids = torch.randint(1, VOCAB, (40, 4), generator=torch.Generator().manual_seed(0))
    for position in (5, 12, 14, 21):
        ids[shuffled(position, 40, 0, 0)] = 0
    return [{"input_ids": row, "labels": row} for row in ids]


plain_loss = LM.loss
LM.loss = lambda self, logits, labels: plain_loss(self, logits, labels) + (labels - 0.5).log().mean()
"""


def test_a_run_gets_past_bad_batches_and_trains_as_if_they_had_never_come(dscc, ranks):
    dscc("compile", variation(TINY, BAD_ROWS), "--plan", "tp1", "-o", "one")
    recipe = "--batch", 2, "--micro-batch", 1, "--lr", 0.01, "--warmup", 9, "--steps", 9
    dscc("train", "one", *recipe, "--out", "clean", "--skip-rows", "4:6,12:16", "--skip-rows", "17:18,21:23")
    assert metrics("clean", "rows") == ["0:2", "2:4", "6:8", "8:10", "10:12", "16:19", "19:21", "23:25", "25:27"]

    err = dscc("train", "one", *recipe, "--out", "run", "--keep", 1, status=1).err
    assert "at step 3: the loss is nan" in err and "add --skip-rows 4:6" in err and saved("run") == ["step-2"]
    resume = "train", "one", "--out", "run", "--resume"
    assert "has passed the rows of --skip-rows 1:3" in dscc(*resume, "--skip-rows", "1:3", status=2).err
    stopped = dscc(*resume, "--skip-rows", "4:6", "--skip-rows", "17:18", "--skip-bad-steps", 1, status=1)
    assert "skipped the rows 12:14" in stopped.out and "add --skip-rows 12:16" in stopped.err
    assert saved("run") == ["step-2", "step-5"]
    out = dscc(*resume, "--plan", "dp2zero2", "--skip-rows", "4:6,12:16").out
    assert "leaves out the rows 4:6, 12:16, 17:18" in out and "skipped the rows 21:23" in out
    assert metrics("run", "bad_steps") == [0] * 7 + [1] * 2
    for key in ("step", "rows", "tokens", "lr"):
        assert metrics("run", key) == metrics("clean", key)
    assert metrics("run", "loss") == pytest.approx(metrics("clean", "loss"), rel=1e-5)

    dscc(*resume, "--epochs", 1)  # Of its 40 rows, 7 are left out; the bad step is made up for.
    assert metrics("run", "step")[-1] == 17


def spans(file):
    events = json.loads(file.read_text())["traceEvents"]
    return [x for x in events if x.get("ph") == "X"]


def inside(events, name):
    """The names of the events within the first of that name."""
    outer = min((x for x in events if x["name"] == name), key=lambda x: x["ts"])
    return {x["name"] for x in events if outer["ts"] <= x["ts"] < outer["ts"] + outer["dur"]}


def test_a_profile_names_each_ranks_modules_forwards_and_backwards(dscc, ranks):
    options = "--plan", "pp2", "--recompute", "full", "--seq-len", 4, "--batch", 2, "--steps", 4, "--no-save"
    assert "steps-2-3-rank-*.json" in dscc("train", TINY, *options, "--profile", 2).out
    (folder,) = Path("runs").glob("*/profile")
    for rank in range(2):
        events, layer = spans(folder / f"steps-2-3-rank-{rank}.json"), f"layers.{rank}"
        names = [x["name"] for x in events]
        assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}
        assert names.count(f"{layer} backward") == names.count(f"{layer}.mlp backward") == 4
        assert f"layers.{1 - rank} forward" not in names
        assert "aten::gelu" in inside(events, f"{layer}.mlp forward") - inside(events, f"{layer}.attention forward")
        own, other = (inside(events, f"{layer}.{part} backward") for part in ("attention", "mlp"))
        assert any("Attention" in name for name in own - other) and "GeluBackward0" in other - own

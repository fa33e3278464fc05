"""Where the micro-batch is part of the result, no default, `--plan auto` or resume lets the plan choose it."""

import json
from pathlib import Path

import pytest

from dscc.commands.micro_batch import with_micro_batch
from dscc.commands.settings import ACCUMULATED, MICRO, TOTAL, Settings
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.plan import Plan
from tests.commands.test_cli import TESTS, TINY, dscc, metrics, variation  # noqa: F401
from tests.passes.analysis.test_rows import MIXING, PROVEN, ROUTED
from tests.support.harness import compiled, tokens

pytestmark = pytest.mark.usefixtures("ranks")
MIXES = """
class Mixes(LM):
    def loss(self, logits, labels):
        return super().loss(logits + logits.roll(1, 0), labels)

def build_model():
    return Mixes()
"""


@pytest.fixture(scope="module")
def programs():
    builds = {"apart": PROVEN["flattened"], "mixing": MIXING["roll"], "routed": ROUTED["a capacity"]}
    return {name: compiled(build, "tp1", tokens(4)) for name, build in builds.items()}


def sizes(program, plan, config=None, resumed=None, **flags):
    plan = Plan.parse(plan)
    settings = with_micro_batch(Settings(**flags), config or {}, program.on(plan), resumed, [])
    written = settings.written_into(config or {}, plan)
    return written.get(TOTAL), written.get(MICRO)


@pytest.mark.parametrize("plan", ["tp1", "pp2", "tp2pp4"])
def test_rows_that_mix_see_the_whole_batch(programs, plan):
    assert sizes(programs["mixing"], plan) == (8, 8)
    assert sizes(programs["mixing"], plan, batch=24) == sizes(programs["mixing"], plan, {TOTAL: 24}) == (24, 24)
    assert sizes(programs["mixing"], plan, {ACCUMULATED: 2}) == (8, 4)
    assert sizes(programs["mixing"], plan, resumed=2, batch=8) == (8, 2)


@pytest.mark.parametrize("options", [{}, {"batch": 16}, {"config": {ACCUMULATED: 2}}, {"resumed": 8, "batch": 8}])
def test_replicas_cannot_so_they_are_refused(programs, options):
    with pytest.raises(DsccError, match=r"(?s)roll at test_rows.py.*give --micro-batch"):
        sizes(programs["mixing"], "dp2", **options)


def test_a_configs_batch_and_steps_do_not_let_the_plan_choose(programs):
    config = {TOTAL: 8, ACCUMULATED: 2}
    assert sizes(programs["mixing"], "tp1", config) == sizes(programs["mixing"], "pp2", config) == (8, 4)
    assert sizes(programs["mixing"], "dp2", config | {MICRO: 2}) == (8, 2)
    for options in ({"config": config}, {"config": {ACCUMULATED: 2}, "batch": 8}):
        with pytest.raises(DsccError, match=r"(?s)on one device they have 4 rows.*give --micro-batch"):
            sizes(programs["mixing"], "dp2", **options)


@pytest.mark.parametrize("model", ["mixing", "routed"])
def test_nor_do_they_change_a_resumed_runs_size(programs, model):
    config = {TOTAL: 8, ACCUMULATED: 2}
    assert sizes(programs[model], "dp2", config, resumed=2) == (8, 2)
    for plan, resumed in (("tp1", 2), ("dp2", 4)):
        with pytest.raises(DsccError, match=f"the run's have {resumed} rows"):
            sizes(programs[model], plan, config, resumed=resumed)


def test_a_router_whose_size_follows_from_the_config_gets_a_note(programs):
    notes, program = [], programs["routed"].on(Plan.parse("dp2"))
    assert with_micro_batch(Settings(), {TOTAL: 8, ACCUMULATED: 2}, program, None, notes) == Settings()
    assert "smaller as dp grows" in notes[0]


def test_the_users_micro_batch_holds(programs):
    assert sizes(programs["mixing"], "dp2", micro_batch=2, resumed=8) == (8, 2)
    assert sizes(programs["mixing"], "dp2", {MICRO: 4}) == (8, 4)


@pytest.mark.parametrize("plan", ["tp1", "pp2", "dp2", "dp8"])
def test_a_router_has_one_default(programs, plan):
    assert sizes(programs["routed"], plan) == (8, 1)


def test_independent_rows_leave_it_to_the_plan(programs):
    assert sizes(programs["apart"], "dp2", resumed=8) == (8, 4)


def test_a_masked_loss_gets_no_note(dscc):  # noqa: F811
    assert "micro-batch" not in dscc("compile", TESTS.parent / "examples" / "llama_3d.py", "--plan", "tp2").out


def test_the_planner_keeps_the_whole_batch(dscc):  # noqa: F811
    ranked = json.loads(dscc("plan", variation(TINY, MIXES), "--devices", 4, "--json").out)
    assert ranked and all(x["micro_batch"] == 8 and "dp" not in x["plan"] for x in ranked)


def test_a_resume_under_another_plan_keeps_the_micro_batch(dscc):  # noqa: F811
    train = "train", variation(TINY, MIXES), "--seq-len", 8, "--lr", 0.01
    dscc(*train, "--plan", "tp1", "--micro-batch", 2, "--steps", 3, "--save-every", 1, "--out", "run")
    want = metrics("run", "loss")
    for step in (2, 3):
        Path(f"run/step-{step}").rename(f"step-{step}")
    dscc(*train, "--plan", "dp2", "--resume", "--out", "run")
    assert Path("run/step-3").exists() and metrics("run", "loss") == pytest.approx(want, rel=1e-5)

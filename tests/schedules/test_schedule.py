"""A schedule's steps: what their paths match, how they print, and what is refused."""

import pytest

import dscc
from tests.models.tiny import build_model


def empty_schedule():
    return dscc.create_schedule(build_model, args={"depth": 12})


@pytest.fixture
def sch():
    return empty_schedule()


def split_modules(sch):
    program = dscc.compile(sch, plan="tp2", derive=False)
    return {layout.name.rpartition(".")[0] for layout in program.manifest.parameters if layout.assignment}


@pytest.mark.parametrize(
    ("path", "modules"),
    [
        ("1.mlp.up", {"layers.1.mlp.up"}),
        ("layers.11.*.q", {"layers.11.attention.q"}),
        ("up", {f"layers.{index}.mlp.up" for index in range(12)}),
    ],
)
def test_a_path_matches_whole_components_at_the_end(sch, path, modules):
    sch.shard_col(path)
    assert split_modules(sch) == modules


def test_a_narrowed_schedule_adds_its_steps_to_the_whole(sch):
    sch["layers.1"]["mlp"].shard_col("up")
    sch["layers.2.mlp.down"].shard_row()
    assert split_modules(sch) == {"layers.1.mlp.up", "layers.2.mlp.down"}


def test_a_schedule_prints_as_python_to_paste_back(sch):
    sch.shard_col("attention.q", "mlp.up")
    sch["layers.3"].shard_row("down")
    sch.replace_attention()
    sch.cut_pipeline("layers.5")
    assert str(sch).splitlines() == [
        'sch.shard_col("attention.q", "mlp.up")',
        'sch["layers.3"].shard_row("down")',
        "sch.replace_attention()",
        'sch.cut_pipeline("layers.5")',
    ]
    pasted = empty_schedule()
    exec(str(sch), {"sch": pasted})
    assert str(pasted) == str(sch)


def test_a_schedule_serves_many_plans_and_skips_steps_on_an_axis_of_one(sch):
    sch.shard_col("up")
    sch.cut_pipeline("layers.2")
    first, lone, again = (dscc.compile(sch, plan=plan) for plan in ("tp2pp2", "tp1", "tp2pp2"))
    assert (first.source, first.manifest.notes) == (again.source, ())
    assert lone.manifest.notes == (
        'sch.shard_col("up") is skipped: the plan has tp1',
        'sch.cut_pipeline("layers.2") is skipped: the plan has pp1',
    )


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda sch: sch.shard_col("mlp.upp"), "the nearest names are mlp.up"),
        (lambda sch: sch.shard_col("p"), "no module has that path"),
        (lambda sch: sch.shard_col("layers.*.up"), "no module has that path"),
        (lambda sch: sch.cut_pipeline("layers.40"), "the model has layers.0 to layers.11"),
        (lambda sch: sch["layers.0"].shard_vocab("head"), "no module in layers.0 has that path"),
        (lambda sch: sch["mlp"], "mlp names 12 modules"),
        (lambda sch: sch.shard_row(), "needs the path of a module"),
        (lambda sch: sch.shard_row(["down"]), "a path is a string, not a list"),
    ],
)
def test_a_bad_path_is_refused_at_once_with_the_users_line(sch, step, message):
    with pytest.raises(dscc.DsccError, match=message) as refusal:
        step(sch)
    assert "test_schedule.py:" in str(refusal.value)
    assert str(sch) == ""


@pytest.mark.parametrize(
    ("step", "plan", "message"),
    [
        (lambda sch: sch.shard_col("layers.0.norm"), "tp2", "no linear layer or embedding in it"),
        (lambda sch: sch.shard_col("embed"), "tp2", "use shard_vocab"),
        (lambda sch: (sch.shard_col("up"), sch.shard_row("up")), "tp2", "both shard_col and shard_row"),
        (lambda sch: sch.shard_vocab("embed"), "tp32", "23 rows for 32 ranks"),
    ],
)
def test_a_step_that_cannot_hold_is_refused_by_compile(sch, step, plan, message):
    step(sch)
    with pytest.raises(dscc.DsccError, match=message):
        dscc.compile(sch, plan=plan)


def test_options_of_the_trace_are_not_silently_dropped(sch):
    with pytest.raises(dscc.DsccError, match="traced already"):
        dscc.compile(sch, plan="tp2", dtype="bf16")

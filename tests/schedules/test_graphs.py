"""`program.graphs`, and the golden files that users keep of them."""

import re
from functools import partial

import pytest
from torch import nn

import dscc
from dscc.schedules import graphs
from dscc.testing import assert_golden, save_graphs
from tests.models import tiny
from tests.support.harness import tokens
from tests.support.paths import TESTS


@pytest.fixture(scope="module")
def schedule():
    schedule = dscc.create_schedule(TESTS / "models" / "tiny.py", example=tokens(2))
    schedule.checkpoint("attention")
    return schedule


@pytest.fixture(scope="module")
def program(schedule):
    return dscc.compile(schedule, plan="tp2pp2")


def test_graphs_show_each_pass_that_ran(schedule, program):
    shown = program.graphs
    names = [name for name in shown if name in ("capture", "sharding", "sequence", "pipeline", "siblings")]
    assert names == ["capture", "sharding", "pipeline", "siblings"]
    assert "sum_grad(" in shown["sharding"] and "sum_grad(" not in shown["attention"]
    assert re.findall("^## (.*)", shown["capture"], re.MULTILINE) == ["model"]
    assert re.findall("^## (.*)", shown["pipeline"], re.MULTILINE) == ["prelude", "liveness", "stage 0", "stage 1"]
    assert "siblings" not in dscc.compile(schedule, plan="tp2", disable="siblings").graphs


def test_graphs_are_made_on_demand_and_once(schedule, monkeypatch):
    printed = []
    monkeypatch.setattr(graphs, "graph_text", lambda graph: printed.append(graph) or "")
    program = dscc.compile(schedule, plan="tp1")
    assert not printed
    assert program.graphs is program.graphs and printed


def test_a_loaded_program_has_the_same_graphs(program, tmp_path):
    program.save(tmp_path)
    assert dscc.load(tmp_path).graphs == program.graphs


def test_a_loaded_program_without_its_model_says_why_it_has_none(tmp_path):
    dscc.compile(partial(tiny.LM, 1), example=tokens(2), plan="tp1").save(tmp_path)
    with pytest.raises(dscc.DsccError, match=r"(?s)cannot show the graphs of LM.*compiled from a Python object"):
        _ = dscc.load(tmp_path).graphs


def test_the_graphs_of_a_model_that_has_changed_are_not_passed_off_as_the_programs():
    model = tiny.LM(1)
    program = dscc.compile(model, example=tokens(2), plan="tp1")
    linear = next(module for module in model.modules() if isinstance(module, nn.Linear))
    linear.register_forward_hook(lambda module, args, output: output * 2)
    with pytest.raises(dscc.DsccError, match="compiling it again gives other code"):
        _ = program.graphs


def test_saved_graphs_have_no_repeats_and_no_line_numbers(program, tmp_path):
    texts = {file.name: file.read_text() for file in save_graphs(program, tmp_path / "new")}
    assert list(texts) == sorted(texts) and len(set(texts.values())) == len(texts) < len(program.graphs)
    assert texts["00-capture.txt"] == program.graphs["capture"]
    assert re.search(r"tiny\.py:\d", program.source) and "tiny.py" in texts["source.txt"]
    assert not any(re.search(r"\.py:\d", text) for text in texts.values())


def test_saving_again_replaces_its_own_files_and_no_others(program, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save_graphs(program, tmp_path)
    save_graphs(program, tmp_path, passes=["sharding"])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["00-sharding.txt", "notes.txt", "source.txt"]


def test_a_golden_folder_accepts_its_program_and_shows_how_another_differs(schedule, program, tmp_path):
    with pytest.raises(AssertionError, match="has no golden graphs"):
        assert_golden(program, tmp_path)
    assert_golden(program, tmp_path, refresh=True)
    assert_golden(program, tmp_path)
    with pytest.raises(AssertionError, match=r"(?s)-sharding\.txt differs.*\n-.*\n\+"):
        assert_golden(dscc.compile(schedule, plan="tp4pp2"), tmp_path)
    with pytest.raises(AssertionError, match=r"lacks 00-sharding\.txt"):
        assert_golden(program, tmp_path, passes="sharding")
    (tmp_path / "99-gone.txt").touch()
    with pytest.raises(AssertionError, match=r"99-gone\.txt, which no pass makes now"):
        assert_golden(program, tmp_path)


def test_bad_arguments_are_refused_before_anything_is_written(schedule, program, tmp_path):
    with pytest.raises(dscc.DsccError, match=r"(?s)no pass 'shard' ran.*sharding"):
        save_graphs(program, tmp_path, passes=["shard"])
    with pytest.raises(dscc.DsccError, match="not of a Schedule"):
        save_graphs(schedule, tmp_path)
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(dscc.DsccError, match="cannot write the graphs"):
        save_graphs(program, tmp_path / "file")

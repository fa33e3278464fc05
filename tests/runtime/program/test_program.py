"""A saved program: it is what trains, it finds its weights, and it notices when it is stale."""

import json
import shutil
import traceback
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import dscc
from tests.models import tiny
from tests.models.tiny import LM, Logits, build_model
from tests.support.harness import (
    assert_same_runs,
    compiled,
    lone_loss,
    lone_rank,
    noisy,
    run_ranks,
    sgd_config,
    token_batches,
    tokens,
    train_compiled,
    train_original,
)


@pytest.fixture
def model_file(tmp_path):
    return shutil.copy(tiny.__file__, tmp_path / "my_model.py")


@pytest.fixture
def folder(tmp_path, model_file):
    dscc.compile(model_file, plan="tp1").save(tmp_path / "build")
    return tmp_path / "build"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def train_saved(folder, **options):
    return train_compiled(dscc.load(folder), batches=token_batches(), **options)


def test_a_program_loads_as_it_was_saved(tmp_path):
    program = compiled(partial(LM, tied=True, drop=torch.nn.Dropout, mlp=tiny.MLP), "tp3pp2", dtype="bf16")
    program.save(tmp_path)
    loaded = dscc.load(tmp_path)
    assert (loaded.source, loaded.plan) == (program.source, program.plan)
    assert loaded.manifest.parameters == program.manifest.parameters
    assert (tmp_path / "model.py").read_text() == program.source
    assert "dropout" in program.source and "dropout" not in (tmp_path / "model_eval.py").read_text()


def test_compiling_twice_gives_the_same_files(folder, model_file, tmp_path):
    dscc.compile(model_file, plan="tp1").save(tmp_path / "again")
    first, second = ({file.name: file.read_bytes() for file in x.iterdir()} for x in (folder, tmp_path / "again"))
    assert first == second
    assert first.keys() == {"model.py", "manifest.json", "buffers.safetensors"}


def test_a_program_of_a_module_brings_its_weights_and_code_for_one_row(tmp_path):
    model = noisy(partial(build_model, tied=True))
    start = {name: value.clone() for name, value in model.state_dict().items()}
    dscc.compile(model, plan="tp2").save(tmp_path)
    runs = run_ranks(partial(train_saved, tmp_path, config=sgd_config(micro_rows=1)), 2)
    assert_same_runs(runs, train_original(model, token_batches()), start)


def test_weights_come_from_a_folder(folder, tmp_path):
    model = noisy(build_model)
    start = {name: value.clone() for name, value in model.state_dict().items()}
    (tmp_path / "weights").mkdir()
    save_file(start, tmp_path / "weights" / "model.safetensors")
    runs = run_ranks(partial(train_saved, folder, config=sgd_config(), weights=tmp_path / "weights"), 2)
    assert_same_runs(runs, train_original(model, token_batches()), start)


def test_the_saved_source_is_what_runs(folder):
    model = noisy(build_model)
    edit(folder / "model.py", "F.gelu(", "0 * F.gelu(")
    loss = lone_loss(lone_rank(dscc.load(folder), model.state_dict()), tokens())
    for layer in model.layers:
        torch.nn.init.zeros_(layer.mlp.down.weight)
    torch.testing.assert_close(loss, model(**tokens()))


def test_a_traceback_shows_the_saved_line(folder):
    edit(folder / "model.py", "F.gelu(", "1 // 0 * F.gelu(")
    with pytest.raises(ZeroDivisionError) as caught:
        lone_loss(lone_rank(dscc.load(folder), build_model().state_dict()), tokens())
    frame = traceback.extract_tb(caught.tb)[-1]
    assert frame.filename == str(folder / "model.py") and "1 // 0" in frame.line


def test_a_stale_build_is_noticed(folder, model_file):
    edit(model_file, "F.gelu", "F.relu")
    with pytest.raises(dscc.DsccError, match=r"my_model\.py has changed since .*build was compiled"):
        dscc.initialize(dscc.load(folder))


def test_a_stale_build_of_a_builder_is_noticed(model_file, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    dscc.compile(__import__("my_model").build_model, plan="tp1").save(tmp_path / "build")
    edit(model_file, "F.gelu", "F.relu")
    with pytest.raises(dscc.DsccError, match="has changed"):
        dscc.load(tmp_path / "build").in_dtype("bfloat16")


def test_a_saved_program_is_compiled_again_for_a_new_kind_of_batch(folder):
    model, batch = noisy(build_model), tokens(1, 1)
    torch.testing.assert_close(lone_loss(lone_rank(dscc.load(folder), model.state_dict()), batch), model(**batch))


def test_a_saved_program_that_cannot_be_compiled_again_says_why(tmp_path):
    compiled(Logits(), "tp1", loss=lambda logits, batch: logits.mean()).save(tmp_path)
    with pytest.raises(dscc.DsccError, match=r"(?s)compiled for float32, not bfloat16.*from a Python object"):
        dscc.initialize(dscc.load(tmp_path), config={"bf16": {"enabled": True}})


def test_saving_replaces_an_earlier_program_and_nothing_else(tmp_path):
    compiled(LM(drop=torch.nn.Dropout), "tp1").save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    compiled(build_model, "tp2").save(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {
        "model.py",
        "manifest.json",
        "buffers.safetensors",
        "notes.txt",
    }
    assert dscc.load(tmp_path).plan.tp == 2


def test_saving_does_not_overwrite_the_users_model(tmp_path):
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(dscc.DsccError, match="holds files that are no compiled program"):
        compiled(LM, "tp1").save(tmp_path)
    assert (tmp_path / "model.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("manifest.json", "{", "no manifest of a dscc program"),
        ("manifest.json", json.dumps({"format": "dscc-program", "version": 99}), "format version 99"),
        ("buffers.safetensors", "junk", "cannot read"),
        ("model.py", "def (", "cannot run the program's model.py"),
        ("model.py", "", "model.py"),
    ],
)
def test_a_damaged_program_is_refused(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(dscc.DsccError, match=message):
        dscc.load(folder).covering(tokens())


def test_a_missing_program_is_refused(tmp_path):
    with pytest.raises(dscc.DsccError, match="is no compiled program"):
        dscc.load(tmp_path / "nothing")

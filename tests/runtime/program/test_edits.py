"""An edit to a saved program trains wherever the program does, or is refused. Compiling again never deletes one."""

import shutil
from functools import partial

import pytest
import torch
from torch import nn

import dscc
from dscc.runtime.program.edits import is_edited, source_to_run
from tests.models import tiny
from tests.models.tiny import LM, build_model
from tests.runtime.program.test_program import edit
from tests.runtime.program.test_saved_programs import PROGRAMS, moved
from tests.support.harness import assert_same_tensors, compiled, noisy, run_ranks, sgd_config, tokens


@pytest.fixture
def folder(tmp_path):
    dscc.compile(shutil.copy(tiny.__file__, tmp_path / "my_model.py"), plan="tp1").save(tmp_path / "build")
    return tmp_path / "build"


def with_a_sine(folder):
    """It takes an import, a function and a change to a class."""
    edit(folder / "model.py", "F.gelu(", "wave(")
    edit(
        folder / "model.py",
        "class MLP(",
        "import math\n\n\ndef wave(x):\n    return (math.pi * x).sin()\n\n\nclass MLP(",
    )
    return folder


def expected(batch):
    model = noisy(build_model)
    for layer in model.layers:
        layer.mlp.forward = lambda x, mlp=layer.mlp: mlp.down((torch.pi * mlp.up(x)).sin())
    model(**batch).backward()
    return {name: x.grad for name, x in model.named_parameters()}


def gradients_in_each_way(folder):
    program, weights, found = dscc.load(folder), noisy(build_model).state_dict(), {}
    narrow = {key: x.int() if key == "input_ids" else x for key, x in tokens(2).items()}
    for way, batch, config in (
        ("one row", tokens(1), {}),
        ("int32", narrow, {}),
        ("bf16", tokens(2), {"enabled": True}),
    ):
        rows = len(batch["labels"])
        engine = dscc.initialize(program, config=sgd_config(rows, rows, bf16=config), weights=weights)
        engine.keep_gradients()
        engine.train_batch([batch])
        found[way] = engine.full_gradients()
    engine = dscc.initialize(program, config=sgd_config(2), weights=weights)
    engine.keep_gradients()
    engine.backward(engine(**tokens(2)))
    engine.step()
    module = program.module(weights=weights)
    module(**tokens(2)).backward()
    return found | {
        "calls": engine.full_gradients(),
        "plain": {name: x.grad.cpu() for name, x in module.named_parameters()},
    }


def test_an_edit_trains_in_every_dtype_batch_and_loop(folder):
    (found,) = run_ranks(partial(gradients_in_each_way, with_a_sine(folder)), 1)
    assert_same_tensors(found.pop("one row"), expected(tokens(1)), "gradient")
    assert_same_tensors(found.pop("bf16"), expected(tokens(2)), "gradient", 0.15)
    for gradients in found.values():
        assert_same_tensors(gradients, expected(tokens(2)), "gradient")


def test_an_edit_reaches_the_files_that_were_saved_beside_it(tmp_path):
    compiled(LM(mlp=tiny.MLP, drop=nn.Dropout), "tp1").save(tmp_path)
    program = dscc.load(with_a_sine(tmp_path))
    assert len(program.sources) > 1
    for code in (*program.manifest.training, *program.manifest.evaluation):
        assert "wave" in program.names(code)["MLP"].forward.__code__.co_names


def test_an_edit_that_does_not_fit_the_other_code_is_refused(folder):
    edit(folder / "model.py", "return loss / totals[0]", "return 2 * loss / totals[0]")
    with pytest.raises(dscc.DsccError, match="is other code here, and edits to it would be lost"):
        dscc.load(folder).for_calls(tokens(2), keep_logits=False)


def test_comments_and_line_ends_are_no_edits(folder):
    file = folder / "model.py"
    file.write_bytes(file.read_bytes().replace(b"\n", b"  # so\r\n"))
    program = dscc.load(folder)
    assert not is_edited(program.manifest.training[0], program.source)


@pytest.mark.parametrize("stored", PROGRAMS, ids=lambda folder: folder.name)
def test_a_stored_program_is_not_taken_for_edited(stored, tmp_path):
    program = dscc.load(moved(stored, tmp_path / "run") / "program")._with_own_digests()
    for code in (program.manifest.training[0], program.manifest.evaluation[0]):
        assert code.digest and not is_edited(code, program.sources[code.file])


def test_an_edit_to_a_program_of_format_1_is_kept(tmp_path):
    folder = moved(next(x for x in PROGRAMS if x.name == "torch_compile"), tmp_path / "run") / "program"
    edit(folder / "model.py", "F.gelu(", "F.selu(")
    assert "F.selu(" in dscc.load(folder).in_dtype("bfloat16").source
    compiled(LM, "tp1").save(folder)
    assert "F.selu(" in (folder / "model.py.orig").read_text()


def test_the_accepts_of_format_1_is_no_edit_for_turning_away_one_row(tmp_path):
    folder = moved(next(x for x in PROGRAMS if x.name == "flex"), tmp_path / "run") / "program"
    edit(folder / "model.py", "and length > 1", "and rows != 1 and (8*rows) != 8 and length > 1")
    assert "rows != 1" not in dscc.load(folder).in_dtype("bfloat16").source
    edit(folder / "model.py", "and length > 1", "and length > 3")
    assert "length > 3" in dscc.load(folder).in_dtype("bfloat16").source


def test_an_edit_to_a_routed_layer_of_format_1_is_kept(tmp_path):
    folder = moved(next(x for x in PROGRAMS if x.name == "stacked_experts"), tmp_path / "run") / "program"
    edit(folder / "model.py", "F.silu(", "F.selu(")
    program = dscc.load(folder).covering(tokens(2) | {"attention_mask": torch.ones(2, 9).int()})
    assert "selu" in source_to_run(program, program.manifest.training[-1])


@pytest.mark.parametrize(
    ("name", "addition"),
    [("model.py", b"\nX = 1\n"), ("model.py", b"# mine\n"), ("model_eval.py", b"#"), ("weights.safetensors", b"mine")],
)
def test_compiling_again_does_not_replace_what_a_person_wrote(folder, name, addition):
    with (folder / name).open("ab") as file:
        file.write(addition)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(dscc.DsccError, match=f"{name} is not as dscc compiled it"):
        compiled(LM(drop=nn.Dropout), "tp1").save(folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_nor_an_edit_that_was_saved_with_a_copy(folder, tmp_path):
    dscc.load(with_a_sine(folder)).save(tmp_path / "copy")
    dscc.load(folder).save(folder)
    with pytest.raises(dscc.DsccError, match="is not as dscc compiled it"):
        compiled(LM, "tp1").save(tmp_path / "copy")


def test_it_leaves_a_file_that_only_has_a_name_like_its_own(folder):
    (folder / "model_2.py").write_text("mine")
    compiled(build_model, "tp2").save(folder)
    assert (folder / "model_2.py").read_text() == "mine" and dscc.load(folder).plan.tp == 2

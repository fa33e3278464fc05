"""Checkpoints of the first release, which record no changes, export as what they trained."""

import json
import shutil

import pytest
import transformers
from transformers.models.llama import modeling_llama

from dscc.commands.export import run
from dscc.runtime.spec.manifest.origin import Origin
from tests.runtime.checkpoint.test_export import from_pretrained, loss_of
from tests.runtime.checkpoint.test_export_function import BUILDER, assert_not_stock, compile_and_step, llama, on_a_rank
from tests.runtime.program.test_saved_programs import FIXTURES
from tests.support.harness import noisy

ATTENTION = """
def twice(*qkv, **options):
    return 2 * torch.nn.functional.scaled_dot_product_attention(*qkv, **options)
def schedule(sch):
    sch.replace_attention(impl=twice)
"""
SHARDING = "def schedule(sch):\n    sch.shard_col('gate_proj')\n"
PLAIN = (FIXTURES / "version-1" / "models" / "stock.py").read_text()


def rewrite(checkpoint, **facts):
    """Leaves the facts that the first release wrote."""
    index = json.loads((checkpoint / "index.json").read_text())
    kept = {key: x for key, x in index["model"].items() if key in ("name", "origin", "steps", "class", "adapter")}
    kept["origin"] = {key: kept["origin"][key] for key in ("model", "args", "fingerprint", "lora")}
    index.pop("checksum", None)
    (checkpoint / "index.json").write_text(
        json.dumps(index | {"version": 1, "model": kept | {"changed": False} | facts})
    )


def released(folder, text, name="pipeline", **facts):
    """A checkpoint that the first release saved, as if its model's file had this text."""
    (folder / "stock.py").write_text(text)
    checkpoint = shutil.copytree(FIXTURES / "version-1" / "programs" / name / "step-1", folder / "step-1")
    model = f"{folder}/stock.py:llama"
    origin = json.loads((checkpoint / "index.json").read_text())["model"]["origin"]
    origin |= {"model": model, "fingerprint": Origin.of(model, {}, [text.encode()]).fingerprint}
    rewrite(checkpoint, origin=origin, **facts)
    return checkpoint


def exported(checkpoint, name="out"):
    run.run(checkpoint, checkpoint.parent / name, None, False)
    return checkpoint.parent / name


@pytest.mark.slow
def test_a_files_attention_is_found_by_running_the_file(tmp_path):
    noisy(llama).save_pretrained(tmp_path / "base")
    (tmp_path / "net.py").write_text(BUILDER.format(folder=str(tmp_path / "base")) + ATTENTION)
    loss = on_a_rank(compile_and_step, tmp_path / "net.py", tmp_path)
    rewrite(tmp_path / "run" / "step-1")
    assert_not_stock(exported(tmp_path / "run" / "step-1"), loss, cwd=tmp_path)


def test_so_is_a_patch(tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", modeling_llama.rotate_half)
    patch = "import transformers\ntransformers.models.llama.modeling_llama.rotate_half = lambda x: x\n"
    out = exported(released(tmp_path, PLAIN + patch))
    assert "rotate_half is replaced" in (out / "README.md").read_text() and not (out / "config.json").exists()


@pytest.mark.parametrize(("name", "config"), [("pipeline", "config.json"), ("lora", "adapter_config.json")])
@pytest.mark.parametrize("steps", ["", SHARDING])
def test_a_plain_model_is_stock(tmp_path, name, config, steps):
    out = exported(released(tmp_path, PLAIN + steps, name))
    assert (out / config).exists() and not (out / "README.md").exists()


def test_a_changed_file_does_not_run_and_leaves_a_doubt(tmp_path):
    checkpoint = released(tmp_path, PLAIN + SHARDING)
    stock = loss_of(from_pretrained(exported(checkpoint, "stock")))
    (tmp_path / "stock.py").write_text(f"{PLAIN}{SHARDING}open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    out = exported(checkpoint)
    assert not (out / "config.json").exists() and not (tmp_path / "ran").exists()
    assert "rename `original_config.json` to `config.json`" in (out / "README.md").read_text()
    (out / "original_config.json").rename(out / "config.json")
    assert loss_of(from_pretrained(out)) == stock


@pytest.mark.parametrize("facts", [{"steps": None}, {"name": "Subclass", "origin": None}])
def test_so_does_a_python_object(tmp_path, facts):
    checkpoint = released(tmp_path, PLAIN)
    rewrite(checkpoint, **facts)
    out = exported(checkpoint)
    assert not (out / "config.json").exists() and "does not record" in (out / "README.md").read_text()


def test_an_adapter_in_doubt_comes_with_its_base(tmp_path):
    import peft

    out = exported(released(tmp_path, PLAIN, "lora", steps=None))
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] is None
    assert "rename `base/original_config.json` to `base/config.json`" in (out / "README.md").read_text()
    (out / "base" / "original_config.json").rename(out / "base" / "config.json")
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(out / "base"), out)
    run.run(tmp_path / "step-1", tmp_path / "merged", None, True)
    (tmp_path / "merged" / "original_config.json").rename(tmp_path / "merged" / "config.json")
    assert loss_of(model) == pytest.approx(loss_of(from_pretrained(tmp_path / "merged")), rel=1e-5)

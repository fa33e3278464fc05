"""What is exported loads without dscc, and is the model that was trained."""

import json
import os
import re
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dscc
from dscc.commands.export import run as export
from dscc.runtime.checkpoint.format import shards
from dscc.runtime.spec.errors import DsccError
from tests.models import tiny
from tests.runtime.checkpoint.test_checkpoint import FIXTURE, assert_equal_tensors, mixtral, model
from tests.support.harness import (
    VOCAB,
    compiled,
    noisy,
    run_program,
    run_ranks,
    sgd_config,
    share,
    token_batches,
    tokens,
)

BATCHES = token_batches()


def gpt2():
    config = transformers.GPT2Config(vocab_size=VOCAB, n_embd=16, n_layer=2, n_head=4, n_positions=16)
    config.bos_token_id = config.eos_token_id = 0
    return transformers.GPT2LMHeadModel(config)


def trained(folder, program, *, steps=2, **options):
    """Saves to `run`, exports to `start` and `end`, and returns the state dict and the loss on the first batch."""
    engine = dscc.initialize(program, config=sgd_config(), **options)
    engine.export(folder / "start")
    for batch in BATCHES[:steps]:
        engine.train_batch(share(engine, batch))
    engine.save_checkpoint(folder / "run")
    engine.export(folder / "end")
    return engine.full_state_dict(), engine.eval_batch(share(engine, BATCHES[0])).item()


def train(folder, build, plan, weights=None, **options):
    return run_program(partial(trained, folder, weights=weights), compiled(build, plan, **options), build)[0]


def train_named(folder, name, plan, schedule=None, **options):
    sch = dscc.create_schedule(name, example=tokens(2), **options)
    if schedule:
        schedule(sch)
    dscc.compile(sch, plan=plan).save(folder / "program")
    return run_ranks(partial(trained_saved, folder), dscc.Plan.parse(plan).world)[0]


def trained_saved(folder):
    return trained(folder, dscc.load(folder / "program"))


def loss_of(loaded):
    with torch.no_grad():
        output = loaded.eval()(**BATCHES[0])
    return getattr(output, "loss", output).item()


def from_pretrained(folder):
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return loaded


def tensors_in(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


@pytest.fixture
def published(tmp_path):
    """A GPT-2 as the hub has it: in bf16, with a tokenizer and a generation config."""
    original, folder = noisy(gpt2).bfloat16(), tmp_path / "published"
    original.generation_config = transformers.GenerationConfig(max_new_tokens=7)
    original.save_pretrained(folder)
    transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1, "ab": 2}, merges=[("a", "b")]).save_pretrained(folder)
    return folder


def test_a_transformers_model_exports_without_its_original_files(tmp_path, published, monkeypatch, capsys):
    state, loss = train_named(tmp_path, published, "tp2pp2")
    original = tensors_in(published)
    shutil.rmtree(published)
    assert_equal_tensors(tensors_in(tmp_path / "start"), {name: x.float() for name, x in original.items()})
    assert_equal_tensors(from_pretrained(tmp_path / "end").state_dict(), state)

    out = tmp_path / "out"
    monkeypatch.setattr(shards, "SHARD_BYTES", 8000)
    export.run(tmp_path / "run", out, None, False)
    assert "step 2" in capsys.readouterr().out
    assert len([*out.glob("model-*")]) > 3 and max(file.stat().st_size for file in out.glob("model-*")) < 10000
    loaded = from_pretrained(out)
    assert loss_of(loaded) == pytest.approx(loss, rel=1e-5)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight and loaded.generation_config.max_new_tokens == 7
    assert transformers.AutoTokenizer.from_pretrained(out)("aba").input_ids == [2, 0]

    monkeypatch.undo()
    (out / "notes.txt").write_text("mine")
    export.run(tmp_path / "run", out, "bf16", False)
    assert (out / "notes.txt").exists() and not [*out.glob("model-*")]
    assert from_pretrained(out).dtype is torch.bfloat16
    assert_equal_tensors(from_pretrained(out).state_dict(), {name: x.bfloat16() for name, x in state.items()})


def test_experts_are_stored_as_transformers_stores_them(tmp_path):
    original = noisy(mixtral).bfloat16()
    original.save_pretrained(tmp_path / "original")
    state, _ = train(tmp_path, mixtral, "ep2", original.state_dict(), dtype="bf16")
    assert_equal_tensors(tensors_in(tmp_path / "start"), tensors_in(tmp_path / "original"))
    assert_equal_tensors(from_pretrained(tmp_path / "end").state_dict(), state)
    export.run(tmp_path / "run", tmp_path / "masters", "fp32", False)
    masters = from_pretrained(tmp_path / "masters").state_dict()
    assert_equal_tensors({name: x.bfloat16() for name, x in masters.items()}, state)
    assert not torch.equal(masters["lm_head.weight"], state["lm_head.weight"].float())


def follow_instructions(folder, **names):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    names["FOLDER"] = folder
    exec(code.replace("model = ...", ""), names)
    return names["model"]


def test_a_hand_written_model_loads_its_state_dict_strictly(tmp_path):
    state, _ = train(tmp_path, model, "dp2zero3")
    assert_equal_tensors(follow_instructions(tmp_path / "end", model=model()).state_dict(), state)


def new_experts(sch):
    sch["transformer.h.1"].replace_moe("mlp", experts=2, top_k=1)


def test_a_changed_architecture_comes_with_the_way_to_load_it(tmp_path, published):
    state, _ = train_named(tmp_path, published, "tp1", new_experts)
    assert not (tmp_path / "end" / "config.json").exists()
    assert_equal_tensors(follow_instructions(tmp_path / "end").state_dict(), state)


def test_lora_exports_an_adapter_or_merged_weights(tmp_path, published):
    _, loss = train_named(tmp_path, published, "tp2pp2", lora={"r": 2, "init_lora_weights": False})
    base = partial(transformers.AutoModelForCausalLM.from_pretrained, published, dtype=torch.float32)
    assert loss_of(base()) != pytest.approx(loss, rel=1e-3)
    assert all("lora_" in name for name in tensors_in(tmp_path / "end"))
    assert json.loads((tmp_path / "end" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        published
    )
    assert loss_of(peft.PeftModel.from_pretrained(base(), tmp_path / "end")) == pytest.approx(loss, rel=1e-5)
    export.run(tmp_path / "run", tmp_path / "end", None, True)
    assert not (tmp_path / "end" / "adapter_config.json").exists()
    merged = from_pretrained(tmp_path / "end")
    assert loss_of(merged) == pytest.approx(loss, rel=1e-5)
    assert torch.equal(merged.lm_head.weight, base().lm_head.weight)


def wrapped(build, **fields):
    """A user's own PeftModel, with a name of its own and a weight of the base unfrozen."""
    result = peft.get_peft_model(noisy(build), peft.LoraConfig(r=2, init_lora_weights=False, **fields), "mine")
    next(x for name, x in result.named_parameters() if name.endswith(".bias")).requires_grad_()
    return result


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("build", "fields"),
    [
        (gpt2, {"target_modules": ["c_attn", "lm_head"], "modules_to_save": ["ln_f"]}),
        (tiny.build_model, {"target_modules": ["q", "down", "embed"], "rank_pattern": {"down": 3}, "use_rslora": True}),
    ],
)
def test_a_users_own_peft_model(tmp_path, build, fields):
    """An adapter on GPT-2's head ends its tie when it is merged."""
    _, loss = train(tmp_path, partial(wrapped, build, **fields), "tp1")
    assert loss_of(peft.PeftModel.from_pretrained(noisy(build), tmp_path / "end")) == pytest.approx(loss, rel=1e-5)
    export.run(tmp_path / "run", tmp_path / "merged", None, True)
    merged = tmp_path / "merged"
    loaded = from_pretrained(merged) if build is gpt2 else follow_instructions(merged, model=build())
    assert loss_of(loaded) == pytest.approx(loss, rel=1e-5)


def test_export_refuses_and_loses_nothing(tmp_path):
    run, out = shutil.copytree(FIXTURE, tmp_path / "run"), tmp_path / "out"
    for source, target, merge, message in [
        (tmp_path / "nowhere", out, False, "there is no folder"),
        (tmp_path, out, False, "holds no checkpoint"),
        (run, out, True, "has no adapter to merge"),
        (run, run, False, "holds files that are no earlier export"),
        (run, run / "losses.json", False, "is a file"),
    ]:
        with pytest.raises(DsccError, match=message):
            export.run(source, target, None, merge)
    assert os.listdir(tmp_path) == ["run"] and sorted(os.listdir(run)) == sorted(os.listdir(FIXTURE))
    export.run(run, out, "fp16", False)
    earlier = tensors_in(out)
    os.truncate(run / "step-2" / "weights-1-0.safetensors", 10)
    with pytest.raises(DsccError, match="is damaged"):
        export.run(run, out, None, False)
    assert_equal_tensors(tensors_in(out), earlier)

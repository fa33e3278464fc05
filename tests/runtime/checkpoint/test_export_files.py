"""An export has all that goes with its model, nothing private, and costs no file that dscc cannot write again."""

import json
import shutil

import huggingface_hub
import peft
import pytest
import transformers

import dscc
from dscc.commands.export import run as export
from dscc.runtime.checkpoint.model.privacy import public, without_paths
from dscc.runtime.checkpoint.model.tokenizer import tokenizer_files
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.hub import Repo
from tests.runtime.checkpoint.test_export import from_pretrained, loss_of
from tests.runtime.checkpoint.test_export_function import base as base
from tests.runtime.checkpoint.test_export_function import (
    compile_and_step,
    llama,
    loss_by_readme,
    on_a_rank,
    one_step,
    subclassed,
)
from tests.runtime.program.test_saved_programs import FIXTURES
from tests.support.harness import noisy, sgd_config, tokens

LORA = {"r": 2, "init_lora_weights": False}
TEMPLATES = {"default": "{{ messages }}", "tool use": "{{ tools }}"}
SECRET, COMMIT = "hf_" + "aB3" * 12, "1f" * 20


def tokenizer(words=("a", "b", "ab")):
    made = transformers.GPT2Tokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[("a", "b")])
    made.chat_template = TEMPLATES
    return made


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def released(folder, name="pipeline"):
    return shutil.copytree(FIXTURES / "version-1" / "programs" / name / "step-1", folder / "released" / "step-1")


def assert_refused(run, out, message, merge=False):
    before = contents(out)
    with pytest.raises(DsccError, match=message):
        export.run(run, out, "bf16", merge)
    assert contents(out) == before


@pytest.fixture
def earlier(tmp_path):
    """An export, which is a model folder too."""
    export.run(released(tmp_path), tmp_path / "m", None, False)
    return tmp_path / "m"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_has_changed_stays(tmp_path, earlier, name):
    content = (earlier / name).read_bytes()
    (earlier / name).write_bytes(content[:-1] + b" ")
    assert_refused(tmp_path / "released", earlier, f"{name} has changed since dscc wrote it")
    (earlier / name).unlink()
    export.run(tmp_path / "released", earlier, None, False)
    assert (earlier / name).read_bytes() == content


def test_an_export_without_digests_is_replaced_only_by_the_same(tmp_path, earlier):
    record = json.loads((earlier / "dscc_export.json").read_text())
    (earlier / "dscc_export.json").write_text(json.dumps({"step": 1, "files": record["files"]}))
    assert_refused(tmp_path / "released", earlier, "no way to tell whether it has changed")
    export.run(tmp_path / "released", earlier, None, False)
    assert json.loads((earlier / "dscc_export.json").read_text()) == record


def test_an_adapters_base_stays_by_any_link(tmp_path, earlier):
    links = tmp_path / "links"
    links.mkdir()
    for name in ("config.json", "model.safetensors"):
        (links / name).symlink_to(earlier / name)
    (tmp_path / "alias").symlink_to(earlier)
    on_a_rank(compile_and_step, links, tmp_path, lora=LORA)
    for out, merge in ((earlier, False), (tmp_path / "alias", True), (links / ".." / "m", False)):
        assert_refused(tmp_path / "run", out, "the run comes from", merge)
    export.run(tmp_path / "run", earlier / "adapter", None, False)


def resume_and_export(folder, target):
    engine = dscc.initialize(dscc.compile(same_llama, plan="tp1", example=tokens(2)), config=sgd_config())
    engine.load_checkpoint(folder / "run")
    with pytest.raises(DsccError, match="the run comes from"):
        engine.export(target)


def same_llama():
    config = FIXTURES / "version-1" / "programs" / "pipeline" / "step-1" / "model"
    return transformers.LlamaForCausalLM(transformers.LlamaConfig.from_json_file(config / "config.json"))


def test_the_starting_weights_stay_after_a_resume_too(tmp_path, earlier):
    on_a_rank(compile_and_step, same_llama, tmp_path, start={"weights": earlier})
    assert_refused(tmp_path / "run", earlier, "the run comes from")
    on_a_rank(resume_and_export, tmp_path, earlier)


def by_peft(folder):
    return loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(folder))


def edited_base(folder):
    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data *= 2
    return model


def step_on_edited_base(base, folder):
    return compile_and_step(edited_base(base), folder, lora=LORA)


@pytest.mark.parametrize("change", ["none", "arg", "weights", "edit", "later"])
def test_an_adapter_brings_its_base_if_peft_would_load_another(tmp_path, base, change):
    options = {"arg": {"args": {"rms_norm_eps": 0.5}}, "weights": {"start": {"weights": llama().state_dict()}}}
    if change == "edit":
        loss = on_a_rank(step_on_edited_base, base, tmp_path)
    else:
        loss = on_a_rank(compile_and_step, base, tmp_path, lora=LORA, **options.get(change, {}))
    if change == "later":
        llama().save_pretrained(base)
        export.run(tmp_path / "run", tmp_path / "out", None, False)
    assert (tmp_path / "out" / "base").exists() == (change != "none")
    assert by_peft(tmp_path / "out") == pytest.approx(loss, rel=1e-5)
    export.run(tmp_path / "run", tmp_path / "out", None, True)
    assert not (tmp_path / "out" / "base").exists()
    assert loss_of(from_pretrained(tmp_path / "out")) == pytest.approx(loss, rel=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_a_changed_class_names_no_base(tmp_path):
    loss = on_a_rank(compile_and_step, subclassed, tmp_path, lora=LORA | {"task_type": None})
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["base_model_name_or_path"] is None
    assert loss_by_readme(tmp_path / "out", model=subclassed()) == pytest.approx(loss, rel=1e-5)


def step_from_the_cache(cache, folder):
    huggingface_hub.constants.HF_HUB_CACHE = str(cache)
    program = dscc.compile("someone/tiny", plan="tp1", example=tokens(2), lora=LORA)
    (cache / "models--someone--tiny" / "refs" / "main").write_text("2e" * 20)
    one_step(program, folder)


def test_the_hubs_files_are_those_of_the_runs_commit(tmp_path):
    repo = tmp_path / "cache" / "models--someone--tiny"
    for commit, words in ((COMMIT, ("a", "b", "ab")), ("2e" * 20, ("ab", "b", "a"))):
        noisy(llama).save_pretrained(repo / "snapshots" / commit)
        tokenizer(words).save_pretrained(repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)
    on_a_rank(step_from_the_cache, tmp_path / "cache", tmp_path)
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/tiny", COMMIT)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("ab").input_ids == [2]
    export.run(tmp_path / "run", tmp_path / "without_the_cache", None, False)
    assert contents(tmp_path / "without_the_cache") == contents(tmp_path / "out")


def lose_the_folder_and_export(base, folder):
    model = transformers.LlamaForCausalLM.from_pretrained(base)
    engine = dscc.initialize(dscc.compile(model, plan="tp1", example=tokens(2)), config=sgd_config())
    shutil.rmtree(base)
    engine.save_checkpoint(folder / "run")
    model.generation_config.max_new_tokens = 9
    engine.export(folder / "out")


def test_the_tokenizer_is_taken_at_the_start_and_the_generation_config_at_the_end(tmp_path, base):
    tokenizer().save_pretrained(base)
    tokenizer().save_pretrained(tmp_path / "alone")
    on_a_rank(lose_the_folder_and_export, base, tmp_path)
    export.run(tmp_path / "run", tmp_path / "later", None, False)
    for out in (tmp_path / "out", tmp_path / "later"):
        assert contents(tmp_path / "alone").items() <= contents(out).items()
        assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATES
    assert from_pretrained(tmp_path / "out").generation_config.max_new_tokens == 9


def save_without_the_tokenizer(base, folder):
    program = dscc.compile(transformers.LlamaForCausalLM.from_pretrained(base), plan="tp1", example=tokens(2))
    base.rename(folder / "away")
    engine = dscc.initialize(program, config=sgd_config())
    engine.save_checkpoint(folder / "without")
    (folder / "away").rename(base)
    engine.save_checkpoint(folder / "with")


def test_a_tokenizer_that_was_missing_is_fetched_later_or_refused(tmp_path, base):
    tokenizer().save_pretrained(base)
    on_a_rank(save_without_the_tokenizer, base, tmp_path)
    export.run(tmp_path / "without", tmp_path / "first", None, False)
    shutil.rmtree(base)
    export.run(tmp_path / "with", tmp_path / "second", None, False)
    assert "tokenizer.json" in contents(tmp_path / "first").keys() & contents(tmp_path / "second").keys()
    assert_refused(tmp_path / "without", tmp_path / "first", "could not get its tokenizer")


def resume_without_the_tokenizer(base, folder):
    program = dscc.compile(transformers.LlamaForCausalLM.from_pretrained(base), plan="tp1", example=tokens(2))
    one_step(program, folder)
    shutil.rmtree(base)
    engine = dscc.initialize(program, config=sgd_config())
    engine.load_checkpoint(folder / "run")
    engine.export(folder / "resumed")


def test_a_resumed_run_keeps_its_checkpoints_tokenizer(tmp_path, base):
    tokenizer().save_pretrained(base)
    on_a_rank(resume_without_the_tokenizer, base, tmp_path)
    assert "tokenizer.json" in contents(tmp_path / "out") and contents(tmp_path / "resumed") == contents(
        tmp_path / "out"
    )


def test_every_file_that_a_tokenizer_writes_is_taken(tmp_path):
    """No pattern knows the name of this one's emoji file."""
    (tmp_path / "vocab.txt").write_text("a\nb\n<|endoftext|>\n<|startoftext|>\n")
    (tmp_path / "emoji.json").write_text(json.dumps({"emoji": {}, "emoji_inv": {}}))
    made = transformers.GPTNeoXJapaneseTokenizer(str(tmp_path / "vocab.txt"), str(tmp_path / "emoji.json"))
    made.save_pretrained(tmp_path / "saved")
    assert "emoji.json" in contents(tmp_path / "saved")
    assert tokenizer_files(Repo(str(tmp_path / "saved"))) == contents(tmp_path / "saved")


def test_the_stored_generation_config_follows_an_arg(tmp_path, base):
    transformers.GenerationConfig(max_new_tokens=7, eos_token_id=2).save_pretrained(base)
    on_a_rank(compile_and_step, base, tmp_path, args={"eos_token_id": 5})
    settings = from_pretrained(tmp_path / "out").generation_config
    assert (settings.max_new_tokens, settings.eos_token_id) == (7, 5)


PRIVATE = """
import transformers
def build_model(folder, token=None, double=False):
    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    model.config.update({"hf_token": token, "teacher": folder, "quantization_config": {"quant_method": "fp8"}})
    if double:
        model.lm_head.register_forward_hook(lambda module, args, result: 2 * result)
    return model
"""


@pytest.mark.parametrize("double", [False, True])
def test_nothing_private_or_stale_is_written(tmp_path, base, double):
    tokenizer().save_pretrained(base)
    file = base / "tokenizer_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"token": SECRET, "vocab_file": str(base / "vocab.json")})
    )
    (tmp_path / "net.py").write_text(PRIVATE)
    args = {"folder": str(base), "token": SECRET, "double": double}
    on_a_rank(compile_and_step, tmp_path / "net.py", tmp_path, args=args)
    assert SECRET.encode() not in b"".join(contents(tmp_path / "run").values())
    exported = b"".join(contents(tmp_path / "out").values())
    assert (b"net.py" in exported) == double
    assert not [text for text in (SECRET, str(tmp_path), "quantization_config") if text.encode() in exported]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("ab").input_ids == [2]


def test_nor_from_a_released_checkpoint(tmp_path):
    run = released(tmp_path, "new_experts")
    index = json.loads((run / "index.json").read_text())
    index["model"]["origin"]["args"] = {"token": SECRET, "data_dir": "/scratch/me/rows", "width": 8}
    (run / "index.json").write_text(json.dumps(index))
    export.run(run, tmp_path / "out", None, False)
    arguments = "'by_hand.py:plain', args={'token': None, 'data_dir': 'rows', 'width': 8}"
    assert f"dscc.create_schedule({arguments})" in (tmp_path / "out" / "README.md").read_text()


def test_a_models_words_are_taken_for_neither_paths_nor_credentials():
    fields = {"label2id": {"PASSWORD": 0}, "id2label": {"0": "/tmp/x"}, "eos_token": "/end", "stop": ["/no/think"]}
    files = {"config.json": json.dumps(fields).encode()}
    assert public(files, without_paths) == files

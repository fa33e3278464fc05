"""A run reads a hub repository at one commit. The hub is a cache folder, in which a branch is moved by hand."""

import json
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import dscc
from dscc.compiler.loading.source import open_model
from dscc.models import source_of
from dscc.models.opening import open_source
from dscc.runtime.comm.hosts import rank_and_world
from dscc.runtime.rank.weights import real
from dscc.runtime.spec.errors import DsccError
from tests.compiler.deferred.test_weights import built
from tests.support.harness import compiled, run_program

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40
FILE = """
import peft, torch, transformers
def load():
    return transformers.AutoModelForCausalLM.from_pretrained("some/model"{})
def build_model():
    return load()
def wrapped():
    return torch.nn.ModuleList([load()])
def adapted():
    return peft.get_peft_model(load(), peft.LoraConfig(r=2))
def dataset():
    return transformers.AutoConfig.from_pretrained("some/model").rms_norm_eps
"""


@pytest.fixture(autouse=True)
def repo(tmp_path, monkeypatch):
    """`main` and `v1` are at the old commit. Each has a norm's weight and its epsilon of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "cache" / "models--some--model"
    for commit, value in ((OLD, 1.0), (NEW, 2.0)):
        model = built(rms_norm_eps=value)
        torch.nn.init.constant_(model.model.norm.weight, value)
        model.save_pretrained(folder / "snapshots" / commit)
    (folder / "refs").mkdir()
    for branch in ("main", "v1"):
        (folder / "refs" / branch).write_text(OLD)
    Path("net.py").write_text(FILE.format(""))
    Path("v1.py").write_text(FILE.format(", revision='v1'"))
    return folder


def move(repo, branch="main"):
    (repo / "refs" / branch).write_text(NEW)


def values_of(program):
    """From the config, and from the weights."""
    weight = real(program.model.weights(0)["model.norm.weight"])
    return source_of(program).module.config.rms_norm_eps, weight[0].item()


@pytest.mark.parametrize("model", [NAME, f"{NAME}@v1", "net.py", "v1.py"])
def test_a_program_keeps_its_commit_when_the_branch_moves(model, repo):
    program = compiled(model, "tp1")
    program.save("program")
    move(repo), move(repo, "v1")
    recipe = json.loads(Path("program/manifest.json").read_text())["recipe"]
    assert recipe["tokenizer"] == f"{NAME}@{OLD}" and set(recipe["origin"]["commits"].values()) == {OLD}
    assert values_of(program) == values_of(dscc.load("program")) == (1, 1)
    assert open_source(model, None, None, program.manifest.recipe.origin).module.config.rms_norm_eps == 1
    assert values_of(compiled(model, "tp1")) == (2, 2)


@pytest.mark.parametrize("model", [f"{NAME}@v1", f"{NAME}@{OLD}", "v1.py"])
def test_a_revision_holds_for_the_weights_the_tokenizer_and_an_adapter(model, repo):
    move(repo)
    source = open_source(model, None, {"r": 2})
    assert source.tokenizer == f"{NAME}@{OLD}" and source.module.peft_config["default"].revision == OLD
    assert source.module.peft_config["default"].base_model_name_or_path == NAME
    assert source.materialize(0).base_model.model.model.norm.weight[0] == 1


def test_so_it_does_inside_the_users_own_wrappers(repo):
    move(repo)
    assert open_model("v1.py:wrapped").tokenizer == f"{NAME}@{OLD}"
    assert open_model("v1.py:adapted").module.peft_config["default"].revision == OLD


def test_a_files_dataset_reads_the_same_commit(repo):
    source = open_model("net.py")
    move(repo)
    assert source.dataset() == 1


def test_a_program_that_recorded_no_commit_opens():
    compiled(NAME, "tp1").save("program")
    file = Path("program/manifest.json")
    entries = json.loads(file.read_text())
    del entries["recipe"]["origin"]["commits"], entries["recipe"]["origin"]["derives"]
    file.write_text(json.dumps(entries))
    assert values_of(dscc.load("program")) == (1, 1)


def test_a_revision_that_does_not_exist_is_refused():
    with pytest.raises(DsccError, match="cannot open the model some/model@v9"):
        open_model(f"{NAME}@v9")
    with pytest.raises(DsccError, match="only a name on the hub has revisions"):
        open_model("cache@v1")


def test_a_models_own_call_fetches_no_kernels(monkeypatch):
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *args: asked.append(use))
    open_model("net.py").materialize(0)
    assert asked and not any(asked)


def test_nor_does_a_config_that_names_one(repo):
    pytest.importorskip("kernels")
    config = repo / "snapshots" / OLD / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "kernels-community/some"}))
    with pytest.raises(DsccError, match="kernels-community/some, and dscc runs no code from the hub"):
        open_model(NAME)


def start_from_own_commit(program):
    recipe = program.manifest.recipe
    origin = replace(recipe.origin, commits={NAME: (OLD, NEW)[rank_and_world()[0]]})
    with pytest.raises(DsccError) as refusal:
        dscc.initialize(replace(program, manifest=replace(program.manifest, recipe=replace(recipe, origin=origin))))
    return str(refusal.value)


def test_ranks_that_have_read_different_commits_are_refused():
    for message in run_program(start_from_own_commit, compiled(NAME, "dp2"), built):
        assert f"at commit {OLD}, and rank 1 at {NEW}" in message

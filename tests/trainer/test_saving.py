"""Checkpoints, resuming, and models that no rank has whole."""

import gc
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

from dscc import DsccError
from tests.support.harness import assert_same_tensors
from tests.trainer.scripts import (
    BY_THE_PADDING,
    Script,
    assert_run_alike,
    assert_same_logs,
    assert_same_updates,
    launch,
    store_model,
)

ADAM = {"optim": "adamw_torch_fused", "learning_rate": 0.003, "adam_epsilon": 0.01, "num_train_epochs": 2}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def stopped_and_resumed(script, folder):
    script.run(folder / "first", "tp2")
    later = replace(script, resume=f"{folder}/first/checkpoint-4")
    return [later.run(folder / plan, plan) for plan in ("pp2", "dp2zero3")]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_run_resumes_under_other_plans_inside_its_second_epoch(lora, llama, tmp_path):
    script = Script(llama, lora=lora, arguments=ADAM | SAVING)
    (want,) = launch(partial(script.run, tmp_path / "alone"), 1)
    for run in launch(partial(stopped_and_resumed, script, tmp_path), 2)[0]:
        assert_same_logs(run.logs, want.logs, run.folder.name, (*BY_THE_PADDING, "train_loss"))
        assert_same_updates(run.weights(), want.weights(), want.weights("start"), run.folder.name)

    checkpoint, expected = tmp_path / "first/checkpoint-4", tmp_path / "alone/checkpoint-4"
    load = (peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM).from_pretrained
    assert_same_tensors(load(checkpoint).state_dict(), load(expected).state_dict(), "the checkpoint's weight")
    assert (checkpoint / "tokenizer.json").read_bytes() == (expected / "tokenizer.json").read_bytes()
    assert b"dscc" not in (checkpoint / "training_args.bin").read_bytes().replace(bytes(tmp_path), b"")
    frozen = [file.stat().st_nlink for file in checkpoint.glob("dscc/frozen-weights/*")]
    assert bool(frozen) == lora and all(links > 2 for links in frozen)


def test_the_best_model_is_loaded_at_the_end(llama, tmp_path):
    arguments = SAVING | {"eval_strategy": "steps", "eval_steps": 2, "num_train_epochs": 2, "save_total_limit": 2}
    arguments |= {"load_best_model_at_end": True, "greater_is_better": True, "eval_on_start": True}
    want = assert_run_alike(Script(llama, arguments=arguments), ["pp2"], tmp_path)
    losses = [entry["eval_loss"] for entry in want.logs if "eval_loss" in entry]
    assert losses[-1] == max(losses[1:-1]) != losses[-2]


class Sampling(transformers.TrainerCallback):
    def __init__(self, trainer, sampler):
        self.trainer, self.sampler = trainer, sampler

    def on_step_end(self, *args, **kwargs):
        self.trainer.engine.stream_weights(self.sampler)


def afterwards(script, folder):
    trainer, sampler = script.build(folder, "tp2"), transformers.AutoModelForCausalLM.from_pretrained(script.model)
    model = trainer.model
    trainer.add_callback(Sampling(trainer, sampler))
    trainer.train()
    assert_same_tensors(sampler.state_dict(), model.state_dict(), "the sampler's weight", 0)
    if trainer.is_world_process_zero():
        model.save_pretrained(folder / "by_hand")
        model.generate(torch.tensor([[2, 3]]), max_new_tokens=2)
    model.lm_head.weight.data.zero_()
    with pytest.raises(DsccError, match="weight has been changed in the trainer's model"):
        trainer.evaluate()
    return trainer.engine.full_state_dict()


def test_after_training_the_users_model_has_the_trained_weights(llama, tmp_path):
    trained, _ = launch(partial(afterwards, Script(llama), tmp_path), 2)
    saved, start = load_file(tmp_path / "by_hand/model.safetensors"), load_file(f"{llama}/model.safetensors")
    assert all(torch.equal(saved[name], trained[name]) and not torch.equal(saved[name], x) for name, x in start.items())


class NoWholeMatrix(transformers.TrainerCallback):
    """Fails if the rank has a matrix of the MLP whole."""

    def look(self, *args, **kwargs):
        tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu)
        assert not any(x.shape == (4104, 16) for x in tensors)

    on_init_end = on_step_end = on_save = on_evaluate = look


def watched(keywords):
    return {"callbacks": [NoWholeMatrix()]}


def loaded_on_meta(keywords):
    name = keywords["model"].name_or_path
    del keywords["model"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, device_map="meta", use_kernels=False)
    gc.collect()
    return watched(keywords) | {"model": model}


@pytest.mark.parametrize(
    "script",
    [
        Script("", trl.DPOTrainer, by_class=True, changes=watched),
        Script("", trl.SFTTrainer, lora=True, by_class=True, changes=watched),
        Script("", by_class=True, changes=loaded_on_meta),
    ],
    ids=["by name", "by name with lora", "on meta"],
)
def test_a_model_without_its_weights_is_never_whole_on_a_rank(script, tmp_path):
    script = replace(script, model=store_model(tmp_path / "model", intermediate_size=4104))
    assert_run_alike(script, ["tp2"], tmp_path, alone=replace(script, changes=None))

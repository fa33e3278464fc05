"""Training scripts as users write them, which run with and without dscc's line, and the comparison of their runs."""

import math
import random
import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from safetensors.torch import load_file

import dscc
from dscc.runtime.comm.hosts import rank_and_world
from tests.support.harness import CLIP, RATE, TOLERANCE, assert_same_tensors, noisy, run_ranks

WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(29))]
ROWS = 4
"""In a micro-batch of the whole run."""
SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": None,
}
BY_THE_PADDING = ("total_flos",)
"""Each replica pads its own rows, and this counts the padding."""
_OF_THE_CLOCK = ("runtime", "per_second", "preparation_time")


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def store_model(folder, kind=transformers.LlamaForCausalLM, **fields):
    noisy(lambda: kind(kind.config_class(**SIZES | fields))).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def texts(count, *columns):
    draw = random.Random(count)
    words = lambda: "".join(f"{word} " for word in draw.choices(WORDS[2:], k=draw.randint(2, 9)))  # noqa: E731
    return datasets.Dataset.from_list([{column: words() for column in columns} for _ in range(count)])


def held_out(*columns):
    """SFT's evaluation takes a mean of each process's mean, with or without dscc. So its answers are equally long."""
    rows = texts(8, *columns)
    if "completion" not in columns:
        return rows
    return rows.map(lambda row: {"completion": " ".join(row["completion"].split()[:2])})


def token_rows(count):
    encode = tokenizer().encode

    def encoded(row):
        prompt, answer = encode(row["prompt"]), encode(row["answer"])
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    return datasets.Dataset.from_list([*map(encoded, texts(count, "prompt", "answer"))])


@dataclass(frozen=True)
class Script:
    """An epoch of 20 rows has three steps, of which the last has one micro-batch and the others two."""

    model: str
    trainer: type = transformers.Trainer
    lora: bool = False
    arguments: dict = field(default_factory=dict)
    changes: object = None
    """Takes the keywords of the trainer's constructor, and returns further or other ones."""
    options: dict = field(default_factory=dict)
    """For `parallelize`."""
    resume: str | None = None
    by_class: bool = False

    def build(self, folder, plan=None):
        replicas = dscc.Plan.parse(plan).fit(rank_and_world()[1]).data_size if plan else 1
        arguments = {
            "output_dir": str(folder),
            "per_device_train_batch_size": ROWS // replicas,
            "per_device_eval_batch_size": ROWS // replicas,
            "gradient_accumulation_steps": 2,
            "num_train_epochs": 1,
            "optim": "sgd",
            "learning_rate": RATE,
            "max_grad_norm": CLIP,
            "weight_decay": 0.1,
            "logging_steps": 1,
            "save_strategy": "no",
            "use_cpu": not torch.cuda.is_available(),
            "bf16": False,
            "gradient_checkpointing": False,
            "dataloader_pin_memory": False,
            "disable_tqdm": True,
            "report_to": "none",
        }
        transformers.set_seed(0)
        keywords = self._keywords(arguments | self.arguments)
        keywords |= self.changes(keywords) if self.changes else {}
        if plan and self.by_class:
            trainer = dscc.parallelize(self.trainer, plan=plan, **self.options)(**keywords)
        else:
            trainer = self.trainer(**keywords)
            assert not plan or dscc.parallelize(trainer, plan=plan, **self.options) is trainer
        for model in () if plan else (trainer.model, getattr(trainer, "ref_model", None)):
            if isinstance(model, transformers.PreTrainedModel):
                model.use_kernels = False  # On a GPU they would come from the hub.
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def run(self, folder, plan=None):
        trainer = self.build(folder, plan)
        if not plan:
            trainer.save_model(f"{folder}/start")
        trainer.train(resume_from_checkpoint=self.resume)
        trainer.evaluate()
        trainer.save_model(f"{folder}/final")
        return Run(trainer.state.log_history, Path(folder))

    def _keywords(self, arguments):
        # Adapters that start at zero would hide half of their gradients.
        adapter = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False) if self.lora else None
        for kind, config, columns in (
            (trl.SFTTrainer, trl.SFTConfig, ("prompt", "completion")),
            (trl.DPOTrainer, trl.DPOConfig, ("prompt", "chosen", "rejected")),
            (trl.RewardTrainer, trl.RewardConfig, ("chosen", "rejected")),
        ):
            if issubclass(self.trainer, kind):
                data = {"train_dataset": texts(20, *columns), "eval_dataset": held_out(*columns)}
                return data | {"model": self.model, "args": config(**arguments), "peft_config": adapter}
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model)
        return {
            "model": peft.get_peft_model(model, replace(adapter, task_type="CAUSAL_LM")) if adapter else model,
            "args": transformers.TrainingArguments(**arguments),
            "train_dataset": token_rows(20),
            "eval_dataset": token_rows(8),
            "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer()),
            "processing_class": tokenizer(),
        }


@dataclass(frozen=True)
class Run:
    logs: list
    folder: Path

    def weights(self, when="final"):
        (file,) = (self.folder / when).glob("*.safetensors")
        return load_file(file)


def launch(job, world, timeout=280):
    return run_ranks(partial(_quietly, job), world, timeout)


def _quietly(job):
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    warnings.filterwarnings("ignore", "`gradient_checkpointing` is deprecated")
    return job()


def _run_all(cases):
    return [script.run(folder, plan) for script, folder, plan in cases]


def assert_run_alike(script, plans, folder, *, world=2, alone=None, ignored=(), tolerance=TOLERANCE):
    """Under each plan, every rank logs what the script does `alone` on one process, and it saves the same model."""
    ((want,),) = launch(partial(_run_all, [(alone or script, folder / "alone", None)]), 1)
    ranks = launch(partial(_run_all, [(script, folder / plan, plan) for plan in plans]), world)
    for plan, runs in zip(plans, zip(*ranks, strict=True), strict=True):
        for run in runs:
            assert_same_logs(run.logs, want.logs, plan, ignored, tolerance)
        assert_same_updates(runs[0].weights(), want.weights(), want.weights("start"), plan, tolerance)
        assert _files(runs[0].folder / "final") == _files(want.folder / "final")
    return want


def assert_same_updates(got, want, start, what, tolerance=TOLERANCE):
    updates = ({name: x.double() - start[name] for name, x in weights.items()} for weights in (got, want))
    assert_same_tensors(*updates, f"{what}: the update", 10 * tolerance)


def assert_same_logs(got, want, what, ignored=(), tolerance=TOLERANCE):
    assert len(got) == len(want)
    for own, expected in zip(got, want, strict=True):
        keys = {key for key in {*own, *expected} if not key.endswith((*_OF_THE_CLOCK, *ignored))}
        for key in keys:
            is_close = math.isclose(own[key], expected[key], rel_tol=tolerance, abs_tol=tolerance / 100)
            assert is_close, f"{what}, step {own['step']}: {key} is {own[key]}, and should be {expected[key]}"


def _files(folder):
    return sorted(file.name for file in folder.iterdir())

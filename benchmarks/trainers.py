"""Run TRL's trainers with and without `dscc.parallelize`, and hold dscc against its targets.

  sft  the loss on the answers
  dpo  two answers to each prompt, which is 70% of their rows, and a frozen reference

The model and the rows are those of fine_tuning.py. It fails if the sides' losses disagree. docs/performance.md has the
method.
"""

import argparse
import gc
import math
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl
from fine_tuning_data import rows_of
from fine_tuning_workloads import ON_A_CPU, ON_A_GPU, TASKS, FineTuning, tiny
from ranks import positive
from report import machine, spread, table

import dscc
from dscc.runtime.launch import local
from dscc.runtime.measure.tensor_meter import TensorMeter

PRELOAD = (*local.PRELOAD, "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "dscc.trainer.parallelize")
WORKLOADS = {"sft": "chat", "dpo": "pairs"}
WARM_UP = 2
KEEPING = {"gradient_checkpointing": False}


@dataclass(frozen=True)
class Side:
    arguments: dict[str, Any]
    """Those that are not TRL's defaults."""
    with_dscc: bool = False
    one_example: bool = False
    """Whether each micro-batch has only one, which spares the padding."""


SIDES = {
    "TRL": Side({}),
    "TRL, no checkpointing": Side(KEEPING),
    "TRL, no checkpointing, one example a micro-batch": Side(KEEPING, one_example=True),
    "TRL, no checkpointing, padding_free": Side(KEEPING | {"padding_free": True, "max_length": None}),
    "dscc": Side({}, with_dscc=True),
    "dscc, no checkpointing": Side(KEEPING, with_dscc=True),
}


@dataclass(frozen=True)
class Run:
    seconds: float
    """Of a timed step, on average."""
    peak: int
    """The most bytes of tensors in the last step, weights and the optimizer's state included."""
    losses: list[float]


class Meter(transformers.TrainerCallback):
    """Times the steps between the warm-up and the last, whose memory it measures."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.peak, self._tensors = 0, TensorMeter()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step + 1 < state.max_steps:
            return
        gc.collect()
        if args.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            return
        alive = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
        self._tensors.__enter__()
        for x in alive:
            x.detach()  # The meter counts the storages of results.

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        if state.global_step < state.max_steps:
            self.ends.append(time.perf_counter())
        elif args.device.type == "cuda":
            self.peak = torch.cuda.max_memory_allocated()
        else:
            self._tensors.__exit__(None, None, None)
            self.peak = self._tensors.peak


def store_model(workload: FineTuning, folder: str) -> None:
    config = transformers.LlamaConfig(**workload.model.config, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{n}>": n for n in range(config.vocab_size)}, "<0>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<0>", eos_token="<1>").save_pretrained(
        folder
    )


def dataset_of(workload: FineTuning, steps: int) -> datasets.Dataset:
    """Each step has the same lengths. TRL ends each answer with a token, which takes the place of its last."""

    def text(ids: torch.Tensor) -> str:
        return "".join(f"<{max(token, 2)}> " for token in ids.tolist())

    columns, records = (["completion"], ["chosen", "rejected"])[workload.task.answers - 1], []
    for step in range(steps):
        rows = rows_of(workload.examples, workload.model.config["vocab_size"], step)
        for start in range(0, len(rows), len(columns)):
            answers = {
                name: text(row.ids[row.labels >= 0][:-1]) for name, row in zip(columns, rows[start:], strict=False)
            }
            records.append({"prompt": text(rows[start].ids[rows[start].labels < 0])} | answers)
    return datasets.Dataset.from_list(records)


def script(workload: FineTuning, side: Side, folder: str, options: argparse.Namespace) -> Run:
    """What each rank runs."""
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    is_dpo, on_gpus, steps = workload.task.answers == 2, torch.cuda.is_available(), WARM_UP + options.steps + 1
    examples = workload.model.rows // workload.task.answers
    parts = examples if side.one_example else 1
    arguments = {
        "output_dir": folder,
        "per_device_train_batch_size": examples // parts,
        "gradient_accumulation_steps": workload.model.micro_batches * parts,
        "train_sampling_strategy": "sequential",
        "max_steps": steps,
        "max_length": workload.size.longest + 2,
        "learning_rate": 1e-4,
        "logging_steps": 1,
        "use_cpu": not on_gpus,
        "bf16": on_gpus,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    kind, config = (trl.DPOTrainer, trl.DPOConfig) if is_dpo else (trl.SFTTrainer, trl.SFTConfig)
    meter = Meter()
    trainer = kind(
        folder, args=config(**arguments | side.arguments), train_dataset=dataset_of(workload, steps), callbacks=[meter]
    )
    if side.with_dscc:
        dscc.parallelize(trainer, plan=options.plan)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Run((meter.ends[-1] - meter.ends[WARM_UP - 1]) / options.steps, meter.peak, losses)


def measure(name: str, options: argparse.Namespace) -> dict[str, list[Run]]:
    """Each side's runs. The sides take turns, each in new processes."""
    size = ON_A_GPU if torch.cuda.is_available() else ON_A_CPU
    workload = FineTuning(TASKS[WORKLOADS[name]], tiny(size) if options.tiny else size, options.ranks)
    # TRL's DPO takes that argument, and pads all the same.
    sides = {key: x for key, x in SIDES.items() if not (name == "dpo" and "padding_free" in x.arguments)}
    runs: dict[str, list[Run]] = {key: [] for key in sides if not options.sides or key in options.sides}
    with tempfile.TemporaryDirectory() as folder:
        store_model(workload, folder)
        for _ in range(options.rounds):
            for key, own in runs.items():
                job = partial(script, workload, sides[key], folder, options)
                ranks = local.launch(job, options.ranks, timeout=options.timeout, preload=PRELOAD)
                own.append(Run(max(x.seconds for x in ranks), max(x.peak for x in ranks), ranks[0].losses))
    return runs


def report(name: str, runs: dict[str, list[Run]]) -> str:
    first = next(iter(runs.values()))
    rows = [
        (
            side,
            spread([run.seconds for run in own], 2),
            f"{median(run.seconds for run in first) / median(run.seconds for run in own):.2f}",
            f"{own[0].peak / 1e6:.0f}",
            f"{own[0].losses[-1]:.5f}",
        )
        for side, own in runs.items()
    ]
    return table((name, "seconds a step", "speed", "peak MB", "last loss"), rows)


def trains_alike(runs: dict[str, list[Run]]) -> bool:
    tolerance = 2e-2 if torch.cuda.is_available() else 1e-4  # On GPUs the sides round to bf16 in different places.
    first, *others = (run.losses for own in runs.values() for run in own)
    return all(math.isclose(x, y, rel_tol=tolerance) for other in others for x, y in zip(first, other, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=list(SIDES))
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--plan", default="zero1", help="dscc's; default: zero1, with data parallelism over all ranks")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--steps", type=positive, default=3, help="timed steps in a round")
    parser.add_argument("--timeout", type=positive, default=600, help="seconds for one run")
    parser.add_argument("--tiny", action="store_true", help="shrink the model and the rows, for a rehearsal")
    options, unlike = parser.parse_args(), []
    print(machine(), f"trl {trl.__version__}", sep=", ", end="\n\n")
    for name in options.workloads:
        runs = measure(name, options)
        print(report(name, runs), end="\n\n", flush=True)
        unlike += [] if trains_alike(runs) else [name]
    if unlike:
        sys.exit(f"the sides of {', '.join(unlike)} do not train alike")


if __name__ == "__main__":
    main()

"""Fine-tune a Llama on rows of unequal length, with dscc and with DeepSpeed, and hold dscc against its targets.

  chat       the loss on the answers, all weights
  chat-lora  the same, with LoRA of rank 16 on every projection
  pairs      two answers to each prompt, which is 70% of their rows
  groups     eight answers to each prompt, which is 80% of their rows

On GPUs the model is larger, and in bf16. It fails if a side does, or if their losses disagree. docs/performance.md has
the method.
"""

import argparse
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # For the tests' launcher and their stand-in.

import results
import runner
import torch
from activations import forward_peak
from fine_tuning_results import Finding, summary
from fine_tuning_sides import SIDES
from fine_tuning_workloads import ON_A_CPU, ON_A_GPU, TASKS, FineTuning, Size, tiny
from gpu_measure import matmul_peak
from gpu_options import require_device_and_folders
from ranks import IMPORTS, add_rank_options, matmul_rate, positive, start

from tests.support.devices import DEVICES, ranks_on

PRELOAD = (*IMPORTS, "peft")


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", "--works", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--warm-up", type=positive, help="steps that are not timed; default: 1, and 2 on GPUs")
    parser.add_argument("--steps", type=positive, help="timed steps in a round; default: 2, and 4 on GPUs")
    parser.add_argument("--width", type=positive, help="of the model: a multiple of 64")
    add_rank_options(parser)
    parser.add_argument("--device", choices=DEVICES, default="cuda" if gpus else "cpu")
    parser.add_argument("--tiny", action="store_true", help="shrink the model and the rows, for a rehearsal")
    parser.add_argument("--json", type=Path, metavar="FILE", help="written after each workload")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="written after each workload")
    parser.set_defaults(ranks=None)
    options = parser.parse_args(arguments)
    on_gpus = options.device == "cuda"
    options.ranks = options.ranks or (1 if on_gpus and gpus == 1 else 2)
    options.warm_up = options.warm_up or (2 if on_gpus else 1)
    options.steps = options.steps or (4 if on_gpus else 2)
    if options.width and options.width % 64:
        parser.error(f"--width must be a multiple of 64, not {options.width}")
    if options.device == "standin" and not options.tiny:
        parser.error("--device standin needs --tiny")
    require_device_and_folders(parser, options)
    return options


def size_of(options: argparse.Namespace) -> Size:
    size = ON_A_CPU if options.device == "cpu" else ON_A_GPU
    size = tiny(size) if options.tiny else size
    return replace(size, width=options.width or size.width)


def measure(name: str, options: argparse.Namespace) -> Finding:
    workload = FineTuning(TASKS[name], size_of(options), options.ranks)
    in_bf16 = partial(matmul_peak, 64 if options.tiny else 8192)
    contest = runner.Workload(
        {side: partial(set_up, workload) for side, set_up in SIDES.items()},
        tokens=lambda ranks: workload.tokens,
        flops=lambda ranks: workload.flops,
        activations=forward_peak,
        rate=matmul_rate if options.device == "cpu" else in_bf16,
    )
    return Finding(workload, runner.measure_interleaved(name, contest, options.sides, options))


def main() -> None:
    options, found = parse_options(), list[Finding]()
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with ranks_on(options.device, PRELOAD):
        start(options, PRELOAD)
        for name in options.workloads:
            found.append(measure(name, options))
            print(found[-1].details(), flush=True)
            if options.json:
                results.write(options.json, [finding.result for finding in found])
            if options.markdown:
                options.markdown.write_text("\n".join([summary(found), *(finding.details() for finding in found)]))
    print(summary(found), end="")
    if unlike := [finding.result.work for finding in found if not finding.trains_alike]:
        sys.exit(f"the sides of {', '.join(unlike)} do not train alike")


if __name__ == "__main__":
    main()

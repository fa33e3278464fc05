"""Train in bf16 on one GPU with dscc and with transformers on DeepSpeed, and hold dscc against its targets.

  lora-8b   Llama 3 8B, with LoRA of rank 16 on every projection
  llama-1b  a Llama of the shape of Llama 3.2 1B, all weights
  moe-1b    a Mixtral of 1.0B parameters, with 2 of 8 experts for a token

The sides take turns, each in a fresh process that has the GPU to itself. It fails if a side does, or if their losses
disagree. docs/gpu-check.md has the method.
"""

import argparse
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # For the tests' launcher and their stand-in.

from gpu_measure import measure
from gpu_options import require_device_and_folders
from gpu_results import Comparison
from gpu_sides import SIDES, USUAL_SIDES
from gpu_workloads import WORKLOADS, Workload
from ranks import IMPORTS, on_ranks, positive, turned

from dscc import DsccError, RunError
from tests.support.devices import DEVICES, ranks_on

PRELOAD = (*IMPORTS, "peft", "transformers.models.mixtral.modeling_mixtral")


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), metavar="SIDE", help=", ".join(SIDES))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seconds", type=positive, help="for a workload: start no round that would end later")
    parser.add_argument("--warm-up", type=positive, default=2, help="steps that are not timed")
    parser.add_argument("--steps", type=positive, default=4, help="timed steps in a round")
    parser.add_argument("--rows", type=positive, help="in a micro-batch, in place of the workload's")
    parser.add_argument("--profile", action="store_true", help="list each side's longest kernels and its idle time")
    parser.add_argument("--timeout", type=positive, default=240, help="seconds for one side in one round")
    parser.add_argument("--device", choices=DEVICES, default="cuda", help="the others are for a rehearsal")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, for a rehearsal")
    parser.add_argument("--json", type=Path, metavar="FILE", help="written after each run")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="written after each run")
    parser.set_defaults(ranks=1)
    options = parser.parse_args(arguments)
    if options.device != "cuda" and not options.tiny:
        parser.error(f"--device {options.device} needs --tiny")
    require_device_and_folders(parser, options)
    return options


def sized(workload: Workload, options: argparse.Namespace) -> Workload:
    workload = workload.tiny() if options.tiny else workload
    return replace(workload, rows=options.rows or workload.rows)


def usual_sides(workload: Workload) -> list[str]:
    return [*USUAL_SIDES, "dscc-selective"] if workload.targets.memory_ratio else list(USUAL_SIDES)


def compare(name: str, options: argparse.Namespace) -> Iterator[Comparison]:
    """The comparison so far, after each run."""
    comparison, begun = Comparison(name, sized(WORKLOADS[name], options)), time.monotonic()
    sides = options.sides or usual_sides(comparison.workload)
    for round_ in range(options.rounds):
        round_begun = time.monotonic()
        for side in turned(sides, round_, options.rounds):
            if side not in comparison.failures:
                run_side(comparison, side, round_, options)
                yield comparison
        now = time.monotonic()
        if options.seconds and (now - begun) + (now - round_begun) > options.seconds:
            return


def run_side(comparison: Comparison, side: str, round_: int, options: argparse.Namespace) -> None:
    counts = {"warm_up": options.warm_up, "steps": options.steps}
    job = partial(
        measure, comparison.workload, side, **counts, tiny=options.tiny, profiled=options.profile and not round_
    )
    begun = time.monotonic()
    try:
        comparison.add(side, *on_ranks(job, options))
        outcome = f"{comparison.times(side)[-1]:.1f} ms a step"
    except (RunError, DsccError) as error:  # The other sides' figures are still worth the GPU's time.
        traceback.print_exception(error)
        comparison.failures[side], outcome = str(error).splitlines()[0], "failed"
    seconds = time.monotonic() - begun
    print(f"{comparison.name}, round {round_ + 1}, {side}: {outcome} ({seconds:.0f} s)", file=sys.stderr, flush=True)


def main() -> None:
    options, found = parse_options(), dict[str, Comparison]()
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with ranks_on(options.device, PRELOAD):
        for name in options.workloads:
            for comparison in compare(name, options):
                found[name] = comparison
                if options.json:
                    options.json.write_text(json.dumps({key: value.as_json() for key, value in found.items()}) + "\n")
                if options.markdown:
                    options.markdown.write_text("\n".join(value.markdown() for value in found.values()))
            print(found[name].markdown(), flush=True)
    if failed := [name for name, comparison in found.items() if not comparison.passed]:
        sys.exit(f"in {', '.join(failed)}, a side failed or the sides do not train alike")


if __name__ == "__main__":
    main()

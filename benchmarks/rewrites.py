"""Show what each of dscc's rewrites contributes, by training with it switched off.

The effects are smaller than a machine's drift. So the ranks hold the usual program and one variant, and take single
steps of each in turn; a ratio is that of two neighbouring steps. Memory is the peak of a rank's live tensors.
"""

import argparse
import gc
import sys
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from llama import DEEP, PIPELINED, Llama, metered
from ranks import add_rank_options, on_ranks, positive, setting, slowest, start
from report import spread, table
from results import LOSS_TOLERANCE

import dscc
from dscc.runtime.spec.tuning import Rewrite

WORKLOADS = {"deep": (DEEP, "tp"), "pipeline": (PIPELINED, "pp")}
VARIANTS: dict[str, dict[str, Any]] = {
    **{f"without {rewrite}": {"disable": [rewrite]} for rewrite in Rewrite},
    "without any": {"disable": list(Rewrite)},
    "recompute selective": {"recompute": "selective"},
    "recompute full": {"recompute": "full"},
}


@dataclass(frozen=True)
class Variant:
    name: str
    pairs: list[tuple[float, float]]
    """The milliseconds of a step of the usual program, and of the variant's beside it."""
    megabytes: float


def measure(llama: Llama, plan: str, names: list[str], pairs: int) -> tuple[float, list[Variant]]:
    """On a rank: the usual program's memory, and the variants that differ from it."""
    schedule = dscc.create_schedule(llama.build)
    program = dscc.compile(schedule, plan=plan)
    usual, variants = metered(llama, program), []
    for name in names:
        options = VARIANTS[name]
        other = dscc.compile(schedule, plan=plan, **options)
        if other.source == program.source and not any(rewrite.at_run_time for rewrite in options.get("disable", ())):
            continue
        variant, times = metered(llama, other), []
        if not abs(variant.loss - usual.loss) <= LOSS_TOLERANCE:
            raise dscc.RunError(f"{name}, the loss is {variant.loss}, and not {usual.loss}")
        for index in range(pairs):
            order = 1 if index % 2 else -1  # Neither always follows the other.
            before, after = [slowest(partial(step, index)) for step in (usual.step, variant.step)[::order]][::order]
            times.append((before, after))
        variants.append(Variant(name, times, variant.megabytes))
        del variant
        gc.collect()
    return usual.megabytes, variants


def row(variant: Variant, megabytes: float) -> list[str]:
    time = f"{median(after for _, after in variant.pairs):.0f}"
    ratio = spread([after / before for before, after in variant.pairs], 3)
    return [variant.name, time, ratio, f"{variant.megabytes:.0f}", f"{variant.megabytes / megabytes:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--works", dest="workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=[name.split()[1] for name in VARIANTS], help="of the variants")
    parser.add_argument("--pairs", type=positive, default=4, help="of timed steps, for each variant")
    add_rank_options(parser)
    options = parser.parse_args()
    start(options)
    names = [name for name in VARIANTS if not options.only or name.split()[1] in options.only]
    for workload in options.workloads:
        llama, plan = WORKLOADS[workload][0], f"{WORKLOADS[workload][1]}{options.ranks}"
        megabytes, variants = on_ranks(partial(measure, llama, plan, names, options.pairs), options)[0]
        times = [before for variant in variants for before, _ in variant.pairs]
        usual = ["usual", f"{median(times):.0f}" if times else "", "", f"{megabytes:.0f}", ""]
        header = ["program", "step, ms", "times the usual", "peak tensor memory, MB", "times the usual"]
        rows = [usual, *(row(variant, megabytes) for variant in variants)]
        print(f"### {workload}, {plan}\n\n{table(header, rows)}\n")
        if same := [name for name in names if name not in {variant.name for variant in variants}]:
            print(f"The program is the same {', '.join(same)}.\n")
        sys.stdout.flush()
    print(f"Median (least-greatest) of {options.pairs} pairs of steps; {setting(options)}.")


if __name__ == "__main__":
    main()

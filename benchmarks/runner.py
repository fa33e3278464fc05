"""Times the sides of a benchmark against each other: interleaved, in fresh processes, and with their losses compared.

Every run has new ranks, which on a CPU are forked once the libraries of all sides are imported. They inherit this
process's environment, so a setting such as the allocator's reaches all sides alike.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import results
import torch
from ranks import Meter, Side, add_rank_options, matmul_rate, on_ranks, setting, start, train, turned
from report import spread
from results import Result, Run

from dscc import RunError


@dataclass(frozen=True)
class Workload:
    sides: Mapping[str, Side]
    """Those whose names start with "dscc" are compared with the best of the others."""
    tokens: Callable[[int], int]
    """The tokens in a step, from the number of ranks."""
    prepare: Callable[[Path], None] = lambda folder: None
    flops: Callable[[int], float] | None = None
    """The FLOPs of a step's matmuls, from the number of ranks."""
    outrun: Collection[str] = ()
    """Peers that were measured to be slower than another on a CPU, where they run only if they are named."""
    activations: Meter | None = None
    rate: Callable[[], float] = matmul_rate
    """Measures a rank's FLOPs a second in large matmuls."""
    peers_may_fail: bool = False


def main(description: str | None, workloads: Mapping[str, Workload], *, warm_up: int = 3, steps: int = 10) -> None:
    options = parse_options(description, workloads, warm_up, steps)
    found = [result for file in options.load or () for result in results.read(file)]
    print(*map(results.markdown, found), sep="\n", end="")
    if not options.load:
        start(options)
        for name in options.workloads:
            if sides := chosen_sides(workloads[name], options.sides):
                found.append(measure_interleaved(name, workloads[name], sides, options))
                print(results.markdown(found[-1]), flush=True)
                if options.json:
                    results.write(options.json, found)
    if options.chart:
        from chart import draw  # Only this needs matplotlib.

        draw(found, options.chart)
    if unlike := [result.work for result in found if not result.trains_alike]:
        sys.exit(f"the sides of {', '.join(unlike)} do not train alike: the tolerance is {results.LOSS_TOLERANCE:.0e}")


def parse_options(
    description: str | None, workloads: Mapping[str, Workload], warm_up: int, steps: int
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    sides = sorted({side for workload in workloads.values() for side in workload.sides})
    parser.add_argument("--works", dest="workloads", nargs="+", choices=list(workloads), default=list(workloads))
    parser.add_argument("--sides", nargs="+", choices=sides, metavar="SIDE", help=", ".join(sides))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-up", type=int, default=warm_up, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=steps, help="timed steps in a round")
    add_rank_options(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="store the results")
    parser.add_argument("--load", type=Path, metavar="FILE", nargs="+", help="show stored results, and run nothing")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the results, as .svg or .png")
    options = parser.parse_args()
    if min(options.rounds, options.steps) < 1 or options.warm_up < 0:
        parser.error("counts must be 1 or more, and --warm-up 0 or more")
    if not any(chosen_sides(workloads[name], options.sides) for name in options.workloads):
        parser.error("none of these workloads has any of these sides")
    for file in options.load or ():
        if not file.is_file():
            parser.error(f"{file} is no file")
    for file in filter(None, (options.json, options.chart)):
        if not os.access(file.parent, os.W_OK):
            parser.error(f"cannot write to the folder {file.parent}")
    return options


def chosen_sides(workload: Workload, named: Sequence[str] | None) -> list[str]:
    if named:
        return [side for side in workload.sides if side in named]
    return [side for side in workload.sides if torch.cuda.device_count() or side not in workload.outrun]


def measure_interleaved(name: str, workload: Workload, sides: list[str], options: argparse.Namespace) -> Result:
    runs: dict[str, list[Run]] = {side: [] for side in sides}
    failures: dict[str, str] = {}
    # DeepSpeed's greeting does not belong in the table.
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        workload.prepare(Path(scratch))
        flops = workload.flops(options.ranks) if workload.flops else None
        for round_ in range(options.rounds):
            for side in turned(runs, round_, options.rounds):
                activations = None if round_ else workload.activations  # They are the same in every round.
                counts = options.warm_up, options.steps
                job = partial(train, workload.sides[side], Path(scratch), *counts, activations, workload.rate)
                try:
                    runs[side].append(run := Run.of_ranks(on_ranks(job, options)))
                    print(f"{name}, round {round_ + 1}, {side}: {spread(run.milliseconds)} ms")
                except RunError as error:
                    if results.is_dscc(side) or not workload.peers_may_fail or round_:
                        raise
                    traceback.print_exception(error, limit=0)
                    failures[side] = str(error).splitlines()[0]
                    del runs[side]
            if not runs:
                sys.exit(f"no side of {name} runs: {failures}")
    return Result(
        name, runs, failures, workload.tokens(options.ranks), flops, torch.cuda.is_available(), setting(options)
    )

"""Show how time and memory grow at ten times the layers and at ten times the tokens, beside the work.

A small Llama trains under tensor parallelism. The sizes take steps in turn, and a ratio is that of one turn's steps.
Memory is the peak of a rank's live tensors, and the work is the FLOPs of a step's matmuls.
"""

import argparse
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from time import perf_counter

from llama import Llama, metered
from ranks import add_rank_options, on_ranks, positive, setting, slowest, start, world
from report import spread, table

import dscc

BASE = Llama(layers=2, vocabulary=1000, width=256, hidden=688, rows=4, length=128)
SIZES = {
    f"{BASE.layers} layers, {BASE.rows} x {BASE.length} tokens": BASE,
    "10x the layers": replace(BASE, layers=10 * BASE.layers),
    "10x the rows": replace(BASE, rows=10 * BASE.rows),
    "10x the length": replace(BASE, length=10 * BASE.length),
}


@dataclass(frozen=True)
class Size:
    flops: float
    milliseconds: list[float]
    megabytes: float
    compile_seconds: float


def measure(turns: int) -> list[Size]:
    """Measures the model at each of `SIZES`, on a rank."""
    compiled = partial(dscc.compile, plan=f"tp{world()[1]}")
    compiled(BASE.build)  # A process's first trace also fills torch's caches.
    sizes, steps = [], []
    for llama in SIZES.values():
        begun = perf_counter()
        program = compiled(llama.build)
        seconds, trained = perf_counter() - begun, metered(llama, program)
        sizes.append(Size(llama.flops(program), [], trained.megabytes, seconds))
        steps.append(trained.step)
    for turn in range(turns):
        for size, step in zip(sizes, steps, strict=True):
            size.milliseconds.append(slowest(partial(step, turn)))
    return sizes


def row(name: str, size: Size, base: Size) -> list[str]:
    growth = [ours / theirs for ours, theirs in zip(size.milliseconds, base.milliseconds, strict=True)]
    work = f"{size.flops / 1e9:.1f}", f"{size.flops / base.flops:.1f}"
    time = f"{median(size.milliseconds):.0f}", spread(growth, 1)
    memory = f"{size.megabytes:.0f}", f"{size.megabytes / base.megabytes:.1f}"
    compiling = f"{size.compile_seconds:.2f}", f"{size.compile_seconds / base.compile_seconds:.1f}"
    return [name, *work, *time, *memory, *compiling]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=positive, default=9, help="timed steps of each size")
    add_rank_options(parser)
    options = parser.parse_args()
    start(options)
    sizes = on_ranks(partial(measure, options.steps), options)[0]
    measures = "work, GFLOP", "step, ms", "peak tensor memory, MB", "compile, s"
    header = ["size", *(title for name in measures for title in (name, "growth"))]
    print(table(header, (row(name, size, sizes[0]) for name, size in zip(SIZES, sizes, strict=True))))
    print(f"\nMedian (least-greatest) of {options.steps} steps; {setting(options)}.")


if __name__ == "__main__":
    main()

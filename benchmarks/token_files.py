"""What token files cost a run: the time and memory to its first step, and how fast one rank reads them.

    python benchmarks/token_files.py [--large 100GB] [--small 10MB] [--shards 2000] [--rounds 3]

The start is that of `dscc train` on a sparse file of each size, in turn, from the command to the line of step 1. Its
memory is the sum over the command's processes at that moment, with shared pages counted once. The reader's rate is of
shuffled micro-batches, from files that the page cache holds. Linux only.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from dscc.commands.source_rows import Options, RowMaker
from dscc.runtime.data.reading.choices import Reading
from dscc.runtime.data.reading.records import find
from dscc.runtime.spec.manifest.token_format import TokenFormat
from dscc.schedules.planner.devices import parse_bytes

MODEL = Path(__file__).resolve().parents[1] / "examples" / "model.py"
FORMAT = TokenFormat(
    ids="input_ids", labels="labels", ones=("attention_mask",), shift=False, vocab=50257, max_length=None
)
MICRO_BATCH, STEP = 8, 64


def start(file: Path) -> tuple[float, int]:
    """The seconds to the first step, and the bytes in memory then."""
    options = "--arg layers=1 --plan tp1 --token-dtype uint16 --steps 1000 --eval-every 1000 --no-save"
    command = [sys.executable, "-m", "dscc", "train", str(MODEL), "--data", str(file), *options.split()]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout
        try:
            if not any(line.startswith("step 1/") for line in run.stdout):
                raise SystemExit(f"the run on {file.name} took no step")
            return time.perf_counter() - started, memory_of(psutil.Process(run.pid))
        finally:
            run.kill()


def memory_of(process: psutil.Process) -> int:
    total = 0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += each.memory_full_info().pss
    return total


def compare_starts(folder: Path, sizes: list[str], rounds: int) -> None:
    found: dict[str, list[tuple[float, int]]] = {size: [] for size in sizes}
    for size in sizes:
        with (folder / f"{size}.bin").open("wb") as file:
            file.truncate(int(parse_bytes(size)) // 2 * 2)
    for _ in range(rounds):
        for size in sizes:
            found[size].append(start(folder / f"{size}.bin"))
    print("| token file | seconds to the first step | memory |", "| --- | --- | --- |", sep="\n")
    for size, starts in found.items():
        seconds, memory = zip(*starts, strict=True)
        spread = f"{statistics.median(seconds):.1f} ({min(seconds):.1f}-{max(seconds):.1f})"
        print(f"| {size} | {spread} | {statistics.median(memory) / 1e6:,.0f} MB |", flush=True)


def write_shards(folder: Path, count: int, tokens: int) -> str:
    """Returns their glob."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        np.save(folder / f"{number:05}.npy", rng.integers(FORMAT.vocab, size=tokens // count, dtype=np.uint16))
    return str(folder / "*.npy")


def reader_rate(data: str | tuple[str, ...], mix: tuple[float, ...] | None, length: int, seconds: float) -> float:
    """In tokens a second, as the loop gets them."""
    options = Options(length, 0, length, reading=Reading(mix=mix))
    batches = RowMaker("a model", None, FORMAT, options).data(find(data)).batches
    position, tokens, started = 0, 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        for batch in batches.share(position, STEP, dp_rank=0, dp_size=1, rows=MICRO_BATCH):
            tokens += batch["input_ids"].numel()
        position += STEP
    return tokens / elapsed


def compare_readers(folder: Path, shards: int, tokens: int, lengths: list[int], seconds: float) -> None:
    one, many = write_shards(folder / "one", 1, tokens), write_shards(folder / "many", shards, tokens)
    sources = {"one file": (one, None), f"{shards:,} shards": (many, None), "both, mixed 7,3": ((one, many), (7, 3))}
    print(f"| million tokens a second | {' | '.join(f'rows of {length:,}' for length in lengths)} |")
    print("| --- " * (len(lengths) + 1) + "|")
    for name, (data, mix) in sources.items():
        rates = (reader_rate(data, mix, length, seconds) for length in lengths)
        print(f"| {name} | {' | '.join(f'{rate / 1e6:.1f}' for rate in rates)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", default="10MB")
    parser.add_argument("--large", default="100GB")
    parser.add_argument("--rounds", type=int, default=3, help="starts on each file; 0 for the reader alone")
    parser.add_argument("--shards", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=10**8, help="in the one file, and in the shards together")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 4096])
    parser.add_argument("--seconds", type=float, default=3, help="for each rate")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["DSCC_CACHE"] = str(folder / "cache")
        if options.rounds:
            compare_starts(folder, [options.small, options.large], options.rounds)
            print()
        compare_readers(folder, options.shards, options.tokens, options.lengths, options.seconds)


if __name__ == "__main__":
    main()

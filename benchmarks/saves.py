"""How long a save holds up training: one that is waited for, and one in the background.

    python benchmarks/saves.py [--plan dp2zero1] [--width 1024] [--layers 8] [--folder DIR]

The ranks train a Llama with AdamW. `--folder` is where they save; give one on the disk that a run would use.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

import dscc
from dscc.runtime.launch import local

VOCAB, LENGTH = 8192, 64


def measure(folder: Path, rounds: int) -> tuple[dict[str, float], int]:
    """This rank's median seconds for each kind of work, and the bytes of a checkpoint."""
    engine = dscc.initialize(dscc.load(folder / "program"))
    ids = torch.randint(VOCAB, (1, LENGTH), generator=torch.Generator().manual_seed(0))
    seconds: dict[str, list[float]] = {}

    def timed(name: str, work: partial[object]) -> None:
        started = time.perf_counter()
        work()
        seconds.setdefault(name, []).append(time.perf_counter() - started)

    def step() -> float:
        return float(engine.train_batch([{"input_ids": ids, "labels": ids}]))

    step()
    save = partial(engine.save_checkpoint, folder / "run", keep=1)
    for _ in range(rounds):
        timed("a step", partial(step))
        timed("a save that is waited for", save)
        step()
        timed("a save in the background", partial(save, wait=False))
        timed("the step after that", partial(step))
        engine.settle_checkpoint()
    size = sum(file.stat().st_size for file in (folder / "run").rglob("*.safetensors"))
    return {name: median(times) for name, times in seconds.items()}, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", default="dp2zero1")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="saves", dir=options.folder) as name:
        folder = Path(name)
        config = transformers.LlamaConfig(
            vocab_size=VOCAB,
            hidden_size=options.width,
            intermediate_size=3 * options.width,
            num_hidden_layers=options.layers,
            num_attention_heads=8,
            architectures=["LlamaForCausalLM"],
        )
        config.save_pretrained(folder / "model")
        program = dscc.compile(str(folder / "model"), plan=options.plan)
        program.save(folder / "program")
        results = local.launch(partial(measure, folder, options.rounds), program.plan.world)
    slowest = {name: max(seconds[name] for seconds, _ in results) for name in results[0][0]}
    print(f"A checkpoint of {results[0][1] / 1e9:.2f} GB at {options.plan}; medians of {options.rounds}, slowest rank:")
    for name, seconds in slowest.items():
        print(f"  {name}: {seconds:.3f} s")
    share = slowest["a save in the background"] / slowest["a save that is waited for"]
    print(f"In the background, a save holds up training for {share:.0%} of the time.")


if __name__ == "__main__":
    main()

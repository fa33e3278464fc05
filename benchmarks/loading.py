"""What ranks take to load a Llama of 1.1 billion parameters: memory against their share, bytes read, and time.

    python benchmarks/loading.py [--plan tp4] [--dtype fp32] [--fresh] [--init per-tensor]

Each rank reads a saved program and calls `dscc.initialize`. The peak is that of its resident memory, mapped files
included, from after the imports until the optimizer is asked for. Linux only.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import dscc
from dscc.runtime.launch import local

CONFIG = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "architectures": ["LlamaForCausalLM"],
}
IMPORTS = ("dscc.api", "dscc.runtime.adapter.engine", "transformers.models.llama.modeling_llama")
TENSORS_IN_A_SHARD = 50


class Loaded(BaseException):
    """Ends `initialize` where it would build the optimizer."""


def save_llama(folder: Path, *, weights: bool) -> None:
    """Writes the model's config and, with `weights`, its weights in bf16, a shard at a time."""
    config = transformers.LlamaConfig(**CONFIG)
    config.save_pretrained(folder)
    if not weights:
        return
    with torch.device("meta"):
        shapes = [(name, x.shape) for name, x in transformers.LlamaForCausalLM(config).named_parameters()]
    files = {}
    for start in range(0, len(shapes), TENSORS_IN_A_SHARD):
        shard = {name: torch.rand(shape).bfloat16() for name, shape in shapes[start : start + TENSORS_IN_A_SHARD]}
        save_file(shard, folder / f"model-{start}.safetensors")
        files |= dict.fromkeys(shard, f"model-{start}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def load(folder: Path, init: str) -> tuple[int, int, int, float]:
    """This rank's share, its peak and what it has read, in bytes, and the seconds of processor time that it took."""

    def optimizer(named: list[tuple[str, torch.nn.Parameter]]) -> torch.optim.Optimizer:
        share = sum(getattr(x, "ds_tensor", x).nbytes for _, x in named)  # Under ZeRO-3, that is its slice.
        raise Loaded(share, memory("VmHWM") - imports, bytes_read() - read, time.process_time() - start)

    Path("/proc/self/clear_refs").write_text("5")  # The peak so far is forgotten.
    imports, read, start = memory("VmRSS"), bytes_read(), time.process_time()
    try:
        dscc.initialize(dscc.load(folder), optimizer=optimizer, init=init)
    except Loaded as loaded:
        return loaded.args
    raise AssertionError("no optimizer was asked for")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plan", default="tp4")
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--fresh", action="store_true", help="store no weights, so that the ranks initialise them")
    parser.add_argument("--init", default="serial", choices=("serial", "per-tensor"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, folder = Path(scratch, "model"), Path(scratch, "program")
        save_llama(model, weights=not options.fresh)
        program = dscc.compile(model, plan=options.plan, dtype=options.dtype)
        program.save(folder)
        job = partial(load, folder, options.init)
        results = local.launch(job, program.plan.world, preload=(*local.PRELOAD, *IMPORTS))
    for rank, (share, peak, read, seconds) in enumerate(results):
        print(
            f"rank {rank}: share {share / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB, {peak / share:.2f}x, "
            f"read {read / 1e6:.0f} MB, {seconds:.1f} s of processor time"
        )


if __name__ == "__main__":
    main()

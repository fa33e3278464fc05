"""Times one routed layer of two-layer ReLU experts, with `--num-local-experts` on each rank.

    torchrun --nproc-per-node 8 examples/moe_layer.py --top 2 --dtype bfloat16

The loop is plain PyTorch, so it also trains in float64.
"""

import argparse
import os
import time
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dscc


class Dense(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.mlp(x).sum(2), y)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"batch-size": 16, "num-tokens": 512, "model-dim": 2048, "hidden-size": 2048, "num-local-experts": 2}
    for name, default in (sizes | {"top": 2, "num-steps": 100}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["float32", "float64", "float16", "bfloat16"], default="float32")
    parser.add_argument("--fp32-gate", action="store_true")
    parser.add_argument("--capacity-factor", type=float, help="by default no token is dropped")
    parser.add_argument("--impl", choices=["dscc", "deepspeed"], default="dscc")
    parser.add_argument("--use-tutel", action="store_true", help="for --impl deepspeed")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The deepspeed launcher passes it.
    return parser.parse_args()


def main(options: argparse.Namespace) -> None:
    ranks, dtype = int(os.environ.get("WORLD_SIZE", 1)), getattr(torch, options.dtype)
    generator = torch.Generator().manual_seed(int(os.environ.get("RANK", 0)))
    x = torch.randn(options.batch_size, options.num_tokens, options.model_dim, generator=generator).to(dtype)
    batch = {"x": x, "y": torch.zeros(options.batch_size, dtype=torch.long)}

    sch = dscc.create_schedule(lambda: Dense(options.model_dim, options.hidden_size), example=batch, dtype=dtype)
    sch.replace_moe(
        "mlp",
        experts=options.num_local_experts * ranks,
        top_k=options.top,
        capacity_factor=options.capacity_factor,
        fp32_gate=options.fp32_gate,
        impl=options.impl,
        use_tutel=options.use_tutel,
    )
    module = dscc.compile(sch, plan=f"ep{ranks}").module()
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-5)
    batch = {key: value.to(module.device) for key, value in batch.items()}
    # Two matmuls for each of a token's experts, once forwards and twice backwards, as MoE benchmarks count them.
    teraflops = 12e-12 * x.numel() * options.hidden_size * options.top

    seconds = []
    for step in range(options.num_steps):
        started = time.perf_counter()
        optimizer.zero_grad()
        loss = module(**batch)
        loss.backward()
        optimizer.step()
        value = loss.item()  # This waits for the device.
        seconds.append(time.perf_counter() - started)
        if module.rank == 0:
            print(f"step {step}: loss {value:.5f}, {seconds[-1]:.4f} s, {teraflops / seconds[-1]:.3g} TFLOP/s")
    if module.rank == 0:
        print(f"mean of the last {len(seconds[-10:])} steps: {fmean(seconds[-10:]):.4f} s")


if __name__ == "__main__":
    try:
        main(parse_options())
    except dscc.DsccError as error:
        raise SystemExit(f"error: {error}") from None

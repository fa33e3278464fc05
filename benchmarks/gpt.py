"""The hand-written GPT of the tests at a larger size, and the sides that train it with its parameters partitioned."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from ranks import Step, device, world
from sides import (
    Trainer,
    adamw,
    deepspeed_config,
    deepspeed_step,
    dscc_engine,
    fed,
    mesh_of_all,
    updater,
    without_shared_memory_op,
)
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import dscc

FILE = str(Path(__file__).resolve().parents[1] / "tests/models/fused_gpt.py")
VOCABULARY, ROWS, LENGTH = 50_257, 1, 1024
"""Rows are those of one rank."""
SIZES = {"vocab": VOCABULARY, "width": 512, "depth": 4, "heads": 8, "context": LENGTH}
# The usual bucket would take 2 GB, and this one holds all the gradients too.
ZERO = {"stage": 3, "overlap_comm": True, "reduce_bucket_size": 50_000_000}
CONFIG = deepspeed_config(ROWS) | {"zero_optimization": ZERO}


def build() -> Any:
    torch.manual_seed(0)
    return runpy.run_path(FILE)["build_model"](**SIZES)


def batch_of(ids: Tensor) -> dict[str, Tensor]:
    """The batch for these tokens. Its labels are shifted here, as this model does not do that."""
    return {"input_ids": ids, "labels": ids.roll(-1, 1)}


def flops(ranks: int) -> float:
    ids = torch.zeros(ranks * ROWS, LENGTH, dtype=torch.int64)
    return dscc.compile(FILE, args=SIZES, plan="dp1").flops(batch_of(ids))


def side(set_up: Callable[[], Trainer], _: Path) -> Step:
    return fed(set_up(), VOCABULARY, ROWS, LENGTH, seed=world()[0])


def dscc_side(**options: Any) -> Trainer:
    program = dscc.compile(FILE, args=SIZES, plan=f"dp{world()[1]}zero3", **options)
    engine = dscc_engine(program, CONFIG, build().state_dict())
    return lambda ids: float(engine.train_batch([batch_of(ids)]))


def deepspeed_zero3(*, leaves: bool = False) -> Trainer:
    """A trainer on DeepSpeed's own ZeRO-3.

    With `leaves` it gathers a layer at a time, as dscc does, where the default is a module at a time.
    """
    deepspeed, model = without_shared_memory_op(), build()
    if leaves:
        deepspeed.utils.set_z3_leaf_modules(model, [type(model.layers[0])])
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=CONFIG)
    return lambda ids: deepspeed_step(engine, engine(**batch_of(ids))[0])


def fsdp2() -> Trainer:
    """Parameters stay gathered from forward to backward, as they do under DeepSpeed in a model of this size."""
    mesh, model = mesh_of_all(), build().to(device())
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    update = updater(model)

    def step(ids: Tensor) -> float:
        loss = model(**batch_of(ids))[0]
        loss.backward()
        update()
        return float(loss.detach())

    return step

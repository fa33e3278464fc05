"""The sides of the benchmark of long rows. All ranks are given the same row, and each side shares it out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import device, world
from sides import (
    Trainer,
    adamw,
    deepspeed_config,
    dscc_engine,
    mesh_of_all,
    next_tokens,
    updater,
    without_shared_memory_op,
)
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import dscc

TILE = 1024
"""The tokens in a tile of the MLP on every side that has them, and of the peers' loss."""


@dataclass(frozen=True)
class Llama:
    width: int
    layers: int
    heads: int
    vocabulary: int
    dtype: torch.dtype

    def build(self) -> Any:
        heads = {"num_attention_heads": self.heads, "num_key_value_heads": self.heads}
        sizes = {"hidden_size": self.width, "intermediate_size": self.width * 7 // 2, "num_hidden_layers": self.layers}
        config = LlamaConfig(
            **heads, **sizes, vocab_size=self.vocabulary, max_position_embeddings=2**24, use_cache=False
        )
        return LlamaForCausalLM._from_config(config, dtype=self.dtype, attn_implementation="sdpa")

    def random(self) -> Any:
        torch.manual_seed(0)
        return self.build().to(device()).train()

    def config(self) -> dict[str, Any]:
        narrow = {"bf16": {"enabled": True}} if self.dtype is torch.bfloat16 else {}
        zero = {"stage": 1, "reduce_bucket_size": self.width * self.vocabulary}
        return deepspeed_config(1) | narrow | {"zero_optimization": zero}


def dscc_side(llama: Llama, **tuning: Any) -> Trainer:
    program = dscc.compile(llama.build, plan=f"cp{world()[1]}zero1", **tuning)
    engine = dscc_engine(program, llama.config(), llama.random().state_dict())
    return lambda ids: float(engine.train_batch(iter([{"input_ids": ids, "labels": ids}])))


def ulysses_side(llama: Llama, *, tiled: bool = False, recompute: bool = False) -> Trainer:
    """As DeepSpeed's tutorial sets it up. With `tiled`, it has that one's tiled MLP and loss."""
    deepspeed = without_shared_memory_op()
    from deepspeed.runtime.sequence_parallel import ulysses_sp

    deepspeed.init_distributed()
    (rank, ranks), model = world(), llama.random()
    mpu = ulysses_sp.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", ranks, micro_batch_size=1)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for mlp in (layer.mlp for layer in model.model.layers if tiled):
        mlp.forward = partial(_tiled_mlp, ulysses_sp.TiledMLP, mlp)
    model.forward = partial(_summed_loss, model, ulysses_sp.TiledFusedLogitsLoss if tiled else None)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=llama.config(), mpu=mpu)

    def step(ids: Tensor) -> float:
        own = (x.chunk(ranks, 1)[rank].contiguous() for x in _inputs(ids))
        loss = engine(*own, ranks / (ids.size(1) - 1))
        engine.backward(loss)
        engine.step()
        return float(loss.detach())

    return step


def torch_side(llama: Llama) -> Trainer:
    """Ring attention, which has kernels for CUDA alone."""
    from torch.distributed.tensor.experimental import context_parallel

    mesh, model = mesh_of_all(), llama.random()
    update = updater(model)

    def step(ids: Tensor) -> float:
        inputs = [x.clone() for x in _inputs(ids)]
        with context_parallel(mesh, buffers=inputs, buffer_seq_dims=[1, 1, 1], no_restore_buffers=set(inputs)):
            loss = _summed_loss(model, None, *inputs) / (ids.size(1) - 1)
            loss.backward()  # type: ignore[no-untyped-call]
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        update()
        return float(loss.detach()) * mesh.size()

    return step


def _inputs(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return ids, torch.arange(ids.size(1), device=ids.device)[None], next_tokens(ids)


def _summed_loss(model: Any, tiled_loss: Any, ids: Tensor, positions: Tensor, labels: Tensor, scale: float) -> Tensor:
    """A mask of ones keeps transformers from reading positions that jump as packed documents.

    The tiled loss makes the head's gradient in forward, so a `scale` that came after it would miss that.
    """
    hidden = model.model(ids, torch.ones_like(ids), positions).last_hidden_state

    def of_part(head: Any, x: Tensor, y: Tensor) -> Tensor:
        return scale * F.cross_entropy(head(x).flatten(0, -2).float(), y.flatten(), reduction="sum")

    if tiled_loss is None:
        return of_part(model.lm_head, hidden, labels)
    loss: Tensor = tiled_loss.apply(
        of_part, model.lm_head, hidden, labels, None, _tiles(ids), [model.lm_head.weight], "sum"
    )
    return loss


def _tiled_mlp(function: Any, mlp: Any, x: Tensor) -> Any:
    return function.apply(type(mlp).forward, mlp, x, _tiles(x), list(mlp.parameters()))


def _tiles(x: Tensor) -> int:
    return -(-x.size(1) // TILE)


SIDES: dict[str, Callable[[Llama], Trainer]] = {
    "dscc": dscc_side,
    "ulysses": ulysses_side,
    "ulysses-tiled": partial(ulysses_side, tiled=True),
    "torch": torch_side,
}
"""Those that are timed."""
LEAN_SIDES: dict[str, Callable[[Llama], Trainer]] = {
    "dscc": partial(dscc_side, recompute="full", tile=TILE),
    "ulysses": partial(ulysses_side, tiled=True, recompute=True),
}
"""Each with all that it has to save memory on the device alone."""

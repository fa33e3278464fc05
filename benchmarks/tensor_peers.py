"""The peers under tensor parallelism, each set up to be as fast as it can be."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from llama import Llama, Part, load
from ranks import world
from sides import (
    IGNORED,
    Trainer,
    adamw,
    deepspeed_config,
    deepspeed_step,
    mesh_of_all,
    next_tokens,
    updater,
    without_shared_memory_op,
)
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from transformers.distributed.configuration_utils import DistributedConfig

Compiled = Literal["layers", "whole"] | None
"""What torch.compile takes at once. The loss is compiled either way."""


def autotp(
    llama: Llama, folder: Path, *, loss: str = "torch", overlap: bool = True, compiled: Compiled = None
) -> Trainer:
    tensor_parallel = {
        "autotp_size": world()[1],
        "vocab_parallel_lm_head": True,
        "vocab_parallel_embedding": True,
        "vocab_parallel_ce_backend": loss,
        "tp_overlap_comm": overlap,
    }
    model, config = load(folder), deepspeed_config(llama.rows) | {"tensor_parallel": tensor_parallel}
    # Given as a function, the optimizer is built after AutoTP has replaced the parameters.
    engine, *_ = without_shared_memory_op().initialize(model=model, optimizer=adamw, config=config)
    # With one replica, it would copy all gradients for an all-reduce with itself.
    engine.enable_backward_allreduce = False
    _compile(compiled, model, [*model.model.layers, model.model.norm])
    if compiled == "layers":
        model.loss_function = torch.compile(model.loss_function)
    return lambda ids: deepspeed_step(engine, engine(input_ids=ids, labels=ids, shift_labels=next_tokens(ids)).loss)


def transformers(llama: Llama, folder: Path, *, compiled: Compiled = None) -> Trainer:
    """The default plan replicates the embedding and gathers the logits; this one splits both, and the loss."""
    plan = {"model.embed_tokens": "embedding_rowwise", "lm_head": "colwise"}
    model = load(folder, distributed_config=DistributedConfig(tp_size=world()[1], tp_plan=plan))
    _compile(compiled, model, [*model.model.layers, model.model.norm])
    return _trainer(model, lambda ids: model(input_ids=ids).logits, model.lm_head.weight.device_mesh, compiled)


def dtensor(llama: Llama, folder: Path, *, sequence: bool = False, compiled: Compiled = None) -> Trainer:
    mesh, model = mesh_of_all(), Part(load(folder), llama.length, slice(None), first=True, last=True)
    parallelize_module(model, mesh, _plan(sequence), src_data_rank=None)
    if compiled == "layers":
        # Backward fails if a compiled layer is given a sum that is still under way, and a copy waits for it.
        model.embed.register_forward_hook(lambda module, inputs, result: result.clone())
    _compile(compiled, model, [*model.layers, model.norm])
    return _trainer(model, model, mesh, compiled)


def _plan(sequence: bool) -> dict[str, ParallelStyle]:
    between, replicated = Shard(1) if sequence else Replicate(), Replicate()
    plan: dict[str, ParallelStyle] = {
        "embed": RowwiseParallel(input_layouts=replicated, output_layouts=between),
        # Made a DTensor once for all its projections, an input has its gradient summed once.
        "layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between}, desired_input_kwarg_layouts={"hidden_states": replicated}
        ),
        "layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=between),
        "layers.*.mlp": PrepareModuleInput(input_layouts=between, desired_input_layouts=replicated),
        "layers.*.mlp.gate_proj": ColwiseParallel(),
        "layers.*.mlp.up_proj": ColwiseParallel(),
        "layers.*.mlp.down_proj": RowwiseParallel(output_layouts=between),
        "head": ColwiseParallel(input_layouts=between),
    }
    return plan | ({"layers.*.*_layernorm": SequenceParallel(), "norm": SequenceParallel()} if sequence else {})


def _trainer(model: nn.Module, logits_of: Callable[[Tensor], Tensor], mesh: Any, compiled: Compiled) -> Trainer:
    """For a model that gives each rank the logits of its share of the vocabulary."""

    def split_loss(logits: Tensor, labels: Tensor) -> Any:
        split = DTensor.from_local(logits.flatten(0, 1), mesh, [Shard(1)])
        return F.cross_entropy(split, labels.flatten(), ignore_index=IGNORED)

    update, loss_of = updater(model), torch.compile(split_loss) if compiled else split_loss

    def step(ids: Tensor) -> float:
        with loss_parallel():
            loss = loss_of(logits_of(ids), next_tokens(ids))
            loss.backward()
        update()
        return float(loss.detach().to_local())

    return step


def _compile(compiled: Compiled, model: nn.Module, layers: list[nn.Module]) -> None:
    if compiled:
        modules = layers if compiled == "layers" else [model]
        for module in modules:
            module.compile()

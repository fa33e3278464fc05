"""The peers under pipeline parallelism, on stages that are written and cut by hand."""

from pathlib import Path

import torch
import torch.nn.functional as F
from llama import Llama, Part, load
from ranks import device, world
from sides import IGNORED, Trainer, adamw, deepspeed_config, mesh_of_all, next_tokens, updater, without_shared_memory_op
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


def own_stage(llama: Llama, folder: Path) -> Part:
    """The head has more FLOPs than all four layers, so the best cut gives it the last stage alone."""
    rank, ranks = world()
    start, stop = (llama.layers * stage // max(1, ranks - 1) for stage in (rank, rank + 1))
    return Part(load(folder), llama.length, slice(start, stop), first=rank == 0, last=rank == ranks - 1)


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)


def deepspeed_pipeline(llama: Llama, folder: Path) -> Trainer:
    deepspeed, (rank, ranks) = without_shared_memory_op(), world()
    deepspeed.init_distributed()
    stages = [own_stage(llama, folder) if stage == rank else nn.Identity() for stage in range(ranks)]
    model = deepspeed.PipelineModule(stages, num_stages=ranks, loss_fn=loss_of, partition_method="uniform")
    for parameter in model.parameters():  # Unmarked, those of later stages are left out of the gradient's norm.
        parameter.model_parallel = True
    config = deepspeed_config(llama.rows, llama.micro_batches)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=config)
    # With one replica, it would copy all gradients for an all-reduce with itself.
    engine.pipeline_enable_backward_allreduce = False
    return lambda ids: float(engine.train_batch((x, next_tokens(x)) for x in ids.split(llama.rows)))


def torch_pipelining(llama: Llama, folder: Path) -> Trainer:
    (rank, ranks), model = world(), own_stage(llama, folder)
    stage = PipelineStage(model, rank, ranks, device(), group=mesh_of_all().get_group())
    schedule, update = Schedule1F1B(stage, llama.micro_batches, loss_fn=loss_of), updater(model, stage=True)

    def step(ids: Tensor) -> float:
        losses: list[Tensor] = []
        inputs, labels = [ids] if stage.is_first else [], next_tokens(ids) if stage.is_last else None
        schedule.step(*inputs, target=labels, losses=losses, return_outputs=False)
        update()
        # Only the last stage has the loss, and the ranks' are averaged.
        return ranks * float(torch.stack(losses).detach().mean()) if stage.is_last else 0.0

    return step

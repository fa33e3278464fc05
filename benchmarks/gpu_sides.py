"""The sides of the GPU benchmark. Each starts from the same random weights, which are made on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import peft
import torch
from gpu_workloads import Workload
from ranks import device, world
from sides import Trainer, adamw, deepspeed_config, dscc_engine, next_tokens, without_shared_memory_op
from torch import Tensor

import dscc


def random_model(workload: Workload) -> Any:
    torch.manual_seed(0)
    with device():
        model = workload.build()
        if workload.lora:
            adapters = peft.LoraConfig(task_type="CAUSAL_LM", **workload.lora)
            model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    return model.train()


def _config(workload: Workload) -> dict[str, Any]:
    """Under ZeRO-1, DeepSpeed keeps the master weights and Adam's moments in fp32. An fp32 model needs no ZeRO."""
    config = deepspeed_config(workload.rows, workload.micro_batches)
    if workload.dtype == torch.bfloat16:
        config |= {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}
    return config


def started_dscc(workload: Workload, **options: Any) -> dscc.Engine:
    """With a replica on each rank. `options` go to `compile`."""
    config = _config(workload)
    plan = f"dp{world()[1]}zero{config['zero_optimization']['stage']}"
    program = dscc.compile(lambda: workload.build(), plan=plan, dtype=workload.dtype, lora=workload.lora, **options)
    return dscc_engine(program, config, random_model(workload).state_dict())


def dscc_side(workload: Workload, **tuning: Any) -> Trainer:
    engine = started_dscc(workload, **tuning)
    return lambda ids: float(engine.train_batch({"input_ids": x, "labels": x} for x in ids.split(workload.rows)))


def transformers_side(workload: Workload, compiled: Literal["layers", "whole"] | None = None) -> Trainer:
    model = random_model(workload)
    engine = started_deepspeed(model, workload)
    base = model.get_base_model() if workload.lora else model
    if compiled == "whole":
        model.compile()
    elif compiled == "layers":
        for part in (*base.model.layers, base.model.norm):
            part.compile()
        base.loss_function = torch.compile(base.loss_function)  # It then makes no logits in fp32.

    def micro_step(ids: Tensor) -> Any:
        loss = engine(input_ids=ids, labels=ids, shift_labels=next_tokens(ids)).loss
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return lambda ids: float(torch.stack([micro_step(x) for x in ids.split(workload.rows)]).mean())


def started_deepspeed(model: Any, workload: Workload) -> Any:
    import deepspeed

    if device().type == "cpu":
        without_shared_memory_op()
    config = _config(workload)
    config["timers"] = {"throughput": {"enabled": False}}  # It would wait for the device in each micro-batch.
    if workload.dtype == torch.bfloat16:
        # The micro-batches' gradients are summed in fp32, as by dscc, and each is freed as soon as it is added.
        config["data_types"] = {"grad_accum_dtype": "fp32"}
        config["bf16"]["immediate_grad_update"] = True
    optimizer = adamw([parameter for parameter in model.parameters() if parameter.requires_grad])
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if world()[1] == 1:
        engine.enable_backward_allreduce = False  # It would copy all gradients for an all-reduce with itself.
    return engine


USUAL_SIDES: dict[str, Callable[[Workload], Trainer]] = {
    "dscc": dscc_side,
    "transformers": transformers_side,
    "dscc-compiled": partial(dscc_side, torch_compile=True),
    "transformers-compiled": partial(transformers_side, compiled="layers"),
}
SIDES = USUAL_SIDES | {
    "dscc-selective": partial(dscc_side, recompute="selective"),
    "dscc-compiled-selective": partial(dscc_side, torch_compile=True, recompute="selective"),
    "dscc-full": partial(dscc_side, recompute="full"),
    "transformers-compiled-whole": partial(transformers_side, compiled="whole"),
}

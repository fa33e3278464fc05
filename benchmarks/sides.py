"""What all sides of the benchmarks share, so that they train alike: the optimizer, the clipping and the data."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import device, world
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

import dscc

Trainer = Callable[[Tensor], float]
"""Takes one optimizer step on rows of tokens, and returns its loss."""

MAX_NORM = 1.0
IGNORED = -100
MODEL_OPTIONS: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "sdpa", "use_cache": False}
# Few enough to be memorised, so that the loss falls and a wrong update shows in it.
DISTINCT_BATCHES = 2


def adamw(parameters: Iterable[Any]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=3e-4, weight_decay=0.01, fused=True)


def fed(trainer: Trainer, vocabulary: int, rows: int, length: int, seed: int = 0) -> Callable[[int], float]:
    generator = torch.Generator().manual_seed(seed)
    batches = torch.randint(vocabulary, (DISTINCT_BATCHES, rows, length), generator=generator).to(device())
    return lambda index: trainer(batches[index % DISTINCT_BATCHES])


def next_tokens(ids: Tensor) -> Tensor:
    """Shifting the labels spares the peers a copy of the logits, which shifting those would cost."""
    return F.pad(ids[:, 1:], (0, 1), value=IGNORED)


def deepspeed_config(rows: int, micro_batches: int = 1) -> dict[str, Any]:
    sizes = {"train_micro_batch_size_per_gpu": rows, "gradient_accumulation_steps": micro_batches}
    return sizes | {"gradient_clipping": MAX_NORM, "zero_optimization": {"stage": 0}}


def dscc_engine(program: dscc.Program, config: dict[str, Any], weights: Any = None) -> dscc.Engine:
    return dscc.initialize(
        program, config=config, optimizer=lambda named: adamw([parameter for _, parameter in named]), weights=weights
    )


def without_shared_memory_op() -> Any:
    """DeepSpeed, without an extension that training never calls and that takes a minute to build."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def deepspeed_step(engine: Any, loss: Tensor) -> float:
    engine.backward(loss)
    engine.step()
    return float(loss.detach())


def mesh_of_all() -> DeviceMesh:
    """Starts the process group too."""
    return init_device_mesh(device().type, (world()[1],))


def updater(model: nn.Module, *, stage: bool = False) -> Callable[[], None]:
    """What ends a step of a side without DeepSpeed. The parameters of a pipeline's `stage` are this rank's alone."""
    parameters = list(model.parameters())
    # One fused call cannot mix DTensors with plain tensors.
    groups = [[p for p in parameters if isinstance(p, DTensor) is kind] for kind in (True, False)]
    optimizer = adamw([{"params": group} for group in groups if group])
    own = [stage or (isinstance(p, DTensor) and p.placements[0].is_shard()) for p in parameters]

    def update() -> None:
        _clip([_local_gradient(parameter) for parameter in parameters], own)
        optimizer.step()
        optimizer.zero_grad()

    return update


def _local_gradient(parameter: Any) -> Any:
    """This rank's share of a gradient. That of a split embedding arrives unsharded, and would count twice."""
    if not isinstance(parameter, DTensor):
        return parameter.grad
    gradient: Any = parameter.grad
    if gradient.placements != parameter.placements:
        parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)
    return gradient.to_local()


def _clip(gradients: list[Tensor], own: list[bool]) -> None:
    """Clip by the global norm with one all-reduce; torch's own function refuses a mix of shards and replicas."""
    split = [gradient for gradient, alone in zip(gradients, own, strict=True) if alone]
    replicated = [gradient for gradient, alone in zip(gradients, own, strict=True) if not alone]
    squares = torch.nn.utils.get_total_norm(split).square()
    dist.all_reduce(squares)
    norm = (squares + torch.nn.utils.get_total_norm(replicated).square()).sqrt()
    torch._foreach_mul_(gradients, (MAX_NORM / (norm + 1e-6)).clamp(max=1.0))

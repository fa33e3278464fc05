"""Builds a rank's optimizer, and refuses one whose update would depend on how a parameter is split."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import nn, optim

from dscc.runtime.rank.lion import Lion
from dscc.runtime.spec.errors import DsccError, nearest

Named = list[tuple[str, nn.Parameter]]
OptimizerFactory = Callable[[Named], optim.Optimizer]

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD, Lion),
)
_BY_NAME = {kind.__name__.lower(): kind for kind in _ELEMENTWISE}
_ONLY_IF_ON = {
    "bias_correction": "and torch's Adam always corrects its moments",
    "fp32_optimizer_states": "and dscc always keeps the moments in fp32",
}


def from_config(section: Mapping[str, Any] | None) -> OptimizerFactory:
    """The config's optimizer as torch's own, because DeepSpeed's would start a C++ build. AdamW by default.

    Biases and norms, which is to say parameters with fewer than two dims, get no weight decay.
    """
    section = section or {"type": "AdamW"}
    name, options = str(section["type"]).lower(), dict(section.get("params", {}))
    if name not in _BY_NAME:
        raise DsccError(
            f"dscc cannot build the config's optimizer {section['type']}",
            nearest(name, _BY_NAME),
            "name one of torch's element-wise optimizers, or pass optimizer= to initialize",
        )
    if name in ("adam", "adamw", "lion"):
        options.pop("set_grad_none", None)  # The engine clears the gradients itself.
        for key, why in _ONLY_IF_ON.items():
            if not options.pop(key, True):
                raise DsccError(f"optimizer.params.{key} is false in the DeepSpeed config, {why}", "remove it")
    if name in ("adam", "adamw"):
        options.pop("torch_adam", None)
        # DeepSpeed's "Adam" decouples the weight decay unless told not to, and its "AdamW" has none by default.
        name = "adamw" if options.pop("adam_w_mode", True) else name
        options = {"fused": not options.get("foreach"), "weight_decay": 0.0} | options

    def build(named: Named) -> optim.Optimizer:
        groups: list[dict[str, Any]] = [{"params": [parameter for _, parameter in named]}]
        if options.get("weight_decay"):
            matrices, others = [p for _, p in named if p.ndim > 1], [p for _, p in named if p.ndim < 2]
            groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
        try:
            return _BY_NAME[name](groups, **options)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise DsccError(f"the config's optimizer.params do not suit {section['type']}: {error}") from error

    build([("trial", nn.Parameter(torch.zeros(1, 1)))])
    return build


def section_of(optimizer: optim.Optimizer) -> dict[str, Any]:
    """The optimizer as a config's section, with the first group's settings, and what differs in each other group."""
    first, *others = (
        {key: x for key, x in group.items() if key in optimizer.defaults and _is_plain(x)}
        for group in optimizer.param_groups
    )
    section = {"type": type(optimizer).__name__, "params": first}
    differences = [{key: x for key, x in group.items() if x != first.get(key)} for group in others]
    return section | ({"other_groups": differences} if others else {})


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str)


def build_optimizer(
    factory: OptimizerFactory,
    named: Named,
    spare: Callable[[], nn.Parameter],
    *,
    shards: bool,
    experts: bool,
    stages: bool,
) -> optim.Optimizer:
    """The flags say what the optimizer will see.

    That is parts of parameters with `shards`, some of a stack with `experts`, and only some parameters with `stages`.
    """
    optimizer = factory(named or [("spare", spare())])
    if not isinstance(optimizer, optim.Optimizer):
        raise DsccError(f"optimizer(named) must return a torch optimizer, not a {type(optimizer).__name__}")
    if refusal := refusal_of(optimizer, shards or experts, stages):
        degrees = ["tp1", "zero0"] if shards else []
        if experts:
            degrees.append("ep1")
        if refusal_of(optimizer, False, stages):
            degrees.append("pp1")
        way_out = f"a plan with {' and '.join(degrees)}"
        if any(parameter.dtype in (torch.bfloat16, torch.float16) for _, parameter in named):
            # In 16 bits the optimizer steps on one flat fp32 copy, under any plan.
            way_out = f"--dtype fp32, with bf16 and fp16 off in the config, and {way_out}"
        raise DsccError(refusal, f"use an element-wise optimizer such as AdamW, or {way_out}")
    given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if named and not given <= {parameter for _, parameter in named}:
        raise DsccError("the optimizer holds tensors that are not this rank's", "build it from the `named` it is given")
    for _, parameter in named:
        parameter.requires_grad_(parameter in given)
    for group in optimizer.param_groups:
        # DeepSpeed drops an empty group, which would shift a scheduler's rates and unbalance ZeRO's collectives.
        group["params"] = group["params"] or [spare()]
    return optimizer


def limits_of(
    factory: OptimizerFactory | None, named: Iterable[tuple[str, nn.Parameter]]
) -> Callable[[bool, bool], str | None]:
    """Why `build_optimizer` would refuse `shards` and `stages`, if it would. It is tried on small stand-ins."""
    with suppress(Exception):  # Whatever else is wrong with it, training will say.
        small = [(name, nn.Parameter(torch.zeros((2,) * x.ndim))) for name, x in named if factory and x.requires_grad]
        if factory and isinstance(optimizer := factory(small), optim.Optimizer):
            return cache(partial(refusal_of, optimizer))
    return lambda shards, stages: None


def refusal_of(optimizer: optim.Optimizer, shards: bool, stages: bool) -> str | None:
    if not (shards or stages) or _updates_parts_alike(optimizer, flat=shards):
        return None
    what = "element" if shards else "parameter"
    return f"{type(optimizer).__name__} does not update each {what} by itself, so a split would change its steps"


def _updates_parts_alike(optimizer: optim.Optimizer, *, flat: bool) -> bool:
    """Try it: two matrices must get the same updates from one optimizer as from one each, also when `flat`."""
    if type(optimizer) in _ELEMENTWISE:
        return True
    device = next(p.device for group in optimizer.param_groups for p in group["params"])
    start, *grads = torch.randn(4, 2, 4, 6, generator=torch.Generator().manual_seed(0)).to(device)
    accepted = inspect.signature(type(optimizer)).parameters
    options: dict[str, Any] = {key: value for key, value in optimizer.defaults.items() if key in accepted} | {"lr": 0.1}

    def trained(sizes: tuple[int, ...], *, apart: bool) -> torch.Tensor:
        parts = [nn.Parameter(part.clone()) for part in start.view(-1, *sizes)]
        probes = [type(optimizer)(group, **options) for group in ([[part] for part in parts] if apart else [parts])]
        for grad in grads:
            for part, piece in zip(parts, grad.view(-1, *sizes), strict=True):
                part.grad = piece.clone()
            for probe in probes:
                probe.step()
        return torch.cat([part.detach().flatten() for part in parts])

    try:
        return torch.allclose(trained((4, 6), apart=False), trained((12,) if flat else (4, 6), apart=True), atol=1e-6)
    except Exception:  # One that cannot even run on flat parts, as Muon cannot, depends on their shape.
        return False

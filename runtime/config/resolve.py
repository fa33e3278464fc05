"""Settle a DeepSpeed config against a plan, so that what DeepSpeed would misread is refused before launch."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from dscc.runtime.config.entries import AUTO, checked, flatten, nest, show
from dscc.runtime.config.file import read_config
from dscc.runtime.config.keys import OPEN_SECTIONS
from dscc.runtime.config.precision import is_fp32, with_dtype, with_sums
from dscc.runtime.config.scheduler import refuse_unknown_scheduler
from dscc.runtime.config.zero import STAGE, with_zero
from dscc.runtime.spec import limits
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.manifest import Manifest
from dscc.runtime.spec.plan import Plan

__all__ = ["UNTIL_OPTIMIZER", "Resolved", "auto_sizes", "read_config", "resolve_config", "with_optimizer"]

UNTIL_OPTIMIZER = MappingProxyType({"scheduler.params.warmup_max_lr": AUTO})
"""For `auto` beside an optimizer of the user's: what stays open until `with_optimizer`."""
_TOTAL, _MICRO, _STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_CLIPPING, _LR = "gradient_clipping", "optimizer.params.lr"
# "auto" comes from transformers' Trainer, so these are that class's defaults.
_AUTO_DEFAULTS = {
    _LR: 5e-5,
    "optimizer.params.betas": [0.9, 0.999],
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0.0,
    "scheduler.params.warmup_min_lr": 0.0,
    "scheduler.params.warmup_min_ratio": 0.0,
    "scheduler.params.warmup_num_steps": 2,  # the Trainer has none, and this is the least that DeepSpeed runs
}


@dataclass(frozen=True)
class Resolved:
    """A config with nothing left open."""

    values: dict[str, Any]
    """What to hand to `deepspeed.initialize`."""
    dtype: str
    zero: int
    micro_batches: int
    """How many micro-batches each data-parallel rank draws for a step."""
    notes: tuple[str, ...]
    """What was filled in, renamed or dropped, a line each."""

    @property
    def sums_wider(self) -> bool:
        """Whether the micro-batches' gradients are summed in fp32, though `dtype` has 16 bits."""
        return self.dtype != "float32" and is_fp32(self.values.get("data_types", {}).get("grad_accum_dtype"))


def resolve_config(
    config: Mapping[str, Any], plan: Plan, *, dtype: str, auto: Mapping[str, Any] = MappingProxyType({})
) -> Resolved:
    """Check `config` for a program of this `plan` and `dtype`. `auto` fills "auto" entries, by dotted key."""
    notes: list[str] = []
    entries = flatten(read_config(config), notes)
    automatic = [key for key, value in entries.items() if value == AUTO]
    entries = _fill(entries, auto)
    _refuse_untyped(entries)
    refuse_unknown_scheduler(entries.get("scheduler.type"))
    entries, dtype = with_dtype(entries, dtype)
    entries = with_zero(entries, plan, notes)
    degrees = _agreeing_degrees(entries, plan)
    entries |= _batch_sizes(entries, plan.data_size)
    entries = with_sums(entries, dtype, micro_batches=entries[_STEPS], dp=plan.replicas)
    entries.setdefault(_CLIPPING, 1.0)
    if _is_torchs_adamw(entries):
        entries.setdefault("optimizer.params.weight_decay", 0.01)
    notes += [f'{key}: "auto" is {_meaning(entries.get(key))}' for key in automatic]
    notes += [f"{key} agrees with the plan, which does the splitting" for key in degrees]
    unused = () if dtype == "float16" else ("fp16.",)
    values = nest({key: value for key, value in entries.items() if key not in degrees and not key.startswith(unused)})
    return Resolved(values, dtype, entries[STAGE], entries[_STEPS], tuple(notes))


def with_optimizer(config: Resolved, section: dict[str, Any], rates: list[float]) -> Resolved:
    """`config` with an optimizer of the user's in place of its own. `rates` are those of that optimizer's groups."""
    values = config.values | {"optimizer": section}
    scheduler = values.get("scheduler", {})
    if scheduler.get("params", {}).get("warmup_max_lr") == AUTO:
        peak = rates[0] if len(set(rates)) == 1 else rates
        values["scheduler"] = scheduler | {"params": scheduler["params"] | {"warmup_max_lr": peak}}
    return replace(config, values=values)


def auto_sizes(manifest: Manifest) -> dict[str, int]:
    """What "auto" stands for in ZeRO's sizes: transformers' formulas, with the commonest size as the model's width."""
    sizes = Counter(size for layout in manifest.parameters for size in layout.shape if size > 1)
    width = max(sizes, key=sizes.__getitem__, default=1)
    return {
        "zero_optimization.reduce_bucket_size": width * width,
        "zero_optimization.stage3_prefetch_bucket_size": int(0.9 * width * width),
        "zero_optimization.stage3_param_persistence_threshold": 10 * width,
    }


def _fill(entries: Mapping[str, Any], auto: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each "auto" that has a value, and leave out those that are derived later or have DeepSpeed's default."""
    given = {key: value for key, value in entries.items() if value != AUTO}
    offered = _AUTO_DEFAULTS | {key: value for key, value in auto.items() if value is not None}
    offered.setdefault("scheduler.params.warmup_max_lr", given.get(_LR, offered[_LR]))
    filled = {}
    for key, value in entries.items():
        if key in given:
            filled[key] = value
        elif key in offered:
            filled[key] = checked(key, read_config({key: offered[key]})[key])
        elif key.rpartition(".")[0] in OPEN_SECTIONS:
            raise DsccError(f'{key} is "auto" in the DeepSpeed config, and nothing here gives it', "write its value")
    return filled


def _meaning(filled: Any) -> str:
    if filled is None:
        return "the default"
    return "the optimizer's rate" if filled == AUTO else show(filled)


def _is_torchs_adamw(entries: Mapping[str, Any]) -> bool:
    """Whether DeepSpeed would build that, which unlike its own decays by default."""
    name = str(entries.get("optimizer.type")).lower()
    decouples = name == "adamw" or (name == "adam" and entries.get("optimizer.params.adam_w_mode", True))
    return bool(decouples and entries.get("optimizer.params.torch_adam"))


def _refuse_untyped(entries: Mapping[str, Any]) -> None:
    for section in ("optimizer", "scheduler"):
        if f"{section}.type" not in entries and any(key.startswith(f"{section}.") for key in entries):
            raise DsccError(f"the DeepSpeed config's {section} has no type, so DeepSpeed would ignore it", "add a type")


def _agreeing_degrees(entries: Mapping[str, Any], plan: Plan) -> list[str]:
    """The keys that repeat a degree of the plan. DeepSpeed must not see them, or it would split the model again."""
    planned = {"tensor_parallel.autotp_size": plan.tp, "pipeline.stages": plan.pp, "data_parallel_size": plan.replicas}
    for key, degree in planned.items():
        if entries.get(key, 0) not in (0, degree):
            raise DsccError(
                f"{key} is {entries[key]} in the DeepSpeed config, but the plan {plan} makes it {degree}",
                "remove it: the plan says how the model is split",
            )
    return [key for key in planned if key in entries]


def _batch_sizes(entries: Mapping[str, Any], dp: int) -> dict[str, int]:
    given = {key: entries[key] for key in (_TOTAL, _MICRO, _STEPS) if key in entries}
    for key, size in given.items():
        if size < 1:
            raise DsccError(f"{key} in the DeepSpeed config must be 1 or more, not {size}")
        if size > (most := limits.MICRO_ROWS if key == _MICRO else limits.ROWS):
            raise DsccError(f"{key} in the DeepSpeed config is {size:,}, and the limit is {most:,}")
    micro, steps = given.get(_MICRO, 1), given.get(_STEPS, 1)
    total = given.get(_TOTAL, micro * steps * dp)
    if _MICRO not in given:
        micro = total // (steps * dp)
    elif _STEPS not in given:
        steps = total // (micro * dp)
    if micro * steps * dp != total:
        raise _batch_error(given, dp)
    return {_TOTAL: total, _MICRO: micro, _STEPS: steps}


def _batch_error(given: Mapping[str, int], dp: int) -> DsccError:
    total = given[_TOTAL]
    factors = {key: size for key, size in given.items() if key != _TOTAL} | {"dp": dp}
    unit = math.prod(factors.values())
    product = " x ".join(f"{key} {size}" for key, size in factors.items())
    if len(given) == 3:
        problem, totals = f"is not {product}", [unit]
    else:
        problem, totals = f"is not a multiple of {product}", [total // unit * unit, (total // unit + 1) * unit]
    micro = math.gcd(total // dp, given.get(_MICRO, 1))
    return DsccError(
        f"{_TOTAL} {total} {problem}",
        f"set {_TOTAL} to {' or '.join(str(size) for size in totals if size)}",
        None if total % dp else f"or keep it, with {_MICRO} {micro} and {_STEPS} {total // dp // micro}",
    )

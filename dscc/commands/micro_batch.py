"""The micro-batch of a model whose result depends on it. No plan has a say in that."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dscc.commands.ranks import fitted_plan
from dscc.commands.settings import ACCUMULATED, MICRO, ROWS, TOTAL, Saved, Settings
from dscc.runtime.checkpoint.format.index import read_index
from dscc.runtime.program.compiled import CompiledProgram, example_like
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.plan import Plan


@dataclass(frozen=True)
class Pooling:
    """How a model's result depends on its micro-batches."""

    mixing: str | None
    """What mixes its rows. None if only a router's balancing term or capacity does."""

    @classmethod
    def of(cls, program: CompiledProgram) -> "Pooling | None":
        manifest = program.manifest
        if manifest.training[0].digest is None:  # Format 1 has a guess, which only the model can put right.
            with suppress(DsccError):
                return cls.of(program.model.compile_again(manifest, example_like(manifest.training[0]), manifest.dtype))
            code = manifest.training[0]
            return cls(None if code.experts else "a term is taken over each micro-batch") if code.pools else None
        codes = [code for code in (*manifest.training, *manifest.evaluation) if code.pools]
        return cls(next((code.mixing for code in codes if code.mixing), None)) if codes else None

    def require_packable(self) -> None:
        if self.mixing:
            raise DsccError(f"--pack keeps examples apart, and in this model {self.mixing}", "leave --pack out")

    def default(self, batch: int | None) -> int:
        """Rows that mix see the whole batch, as in plain PyTorch. A router gets the one size that suits every plan."""
        return (batch or ROWS) if self.mixing else 1


def fixed_rows(rows: int) -> str:
    """The note on a default."""
    size = f"{rows} rows" if rows > 1 else f"{rows} row"
    return f"the result depends on the micro-batch, which has {size} under every plan unless --micro-batch is given"


def resumed_micro_batch(saved: Saved, checkpoint: Path) -> int:
    """A checkpoint of format 1 does not say, so it is taken to have had the default for its plan."""
    if saved.micro_batch:
        return saved.micro_batch
    plan = Plan.parse(read_index(checkpoint).plan)
    return math.gcd(saved.settings["batch"] // (plan.dp or 1), 1 if plan.pp > 1 else ROWS)


def with_micro_batch(
    settings: Settings, config: Mapping[str, Any], program: CompiledProgram, resumed: int | None, notes: list[str]
) -> Settings:
    """`settings`, with the micro-batch filled in where it is part of the result. `resumed` is the run's so far."""
    sizes = {key: config[key] for key in (TOTAL, MICRO, ACCUMULATED) if config.get(key, "auto") != "auto"}
    batch, steps = settings.batch or sizes.get(TOTAL), sizes.get(ACCUMULATED)
    is_given = settings.micro_batch or MICRO in sizes
    is_valid = all(type(size) is int and size > 0 for size in sizes.values())  # Resolving the config says what is not.
    is_open = is_valid and not is_given
    pooling = Pooling.of(program) if is_open or settings.pack else None
    if pooling and settings.pack:
        pooling.require_packable()
    if not (pooling and is_open):
        return settings
    dp = fitted_plan(program).dp or 1
    if resumed:
        rows = resumed
    elif batch and steps and batch % (steps * dp):
        return settings  # Resolving the config refuses that.
    elif batch and steps and not pooling.mixing:
        notes.append(f"the result depends on the micro-batch, which {ACCUMULATED} makes smaller as dp grows")
        return settings
    elif steps and pooling.mixing:
        batch = batch or math.lcm(ROWS, steps)
        rows = batch // steps
    else:
        rows = pooling.default(batch)
        batch = batch or (rows if pooling.mixing else None)
    least = rows * dp * (steps or 1)
    fits = not batch or (batch == least if steps else batch % least == 0)
    if not fits and (resumed or pooling.mixing):
        with_steps = f", with {ACCUMULATED} at {steps}," if steps else ""
        cause = pooling.mixing or "a router's balancing term or capacity is taken over each micro-batch"
        source = f"the run's have {rows}" if resumed else f"on one device they have {rows}"
        raise DsccError(
            f"{cause}, so the micro-batches are part of the result",
            f"{source} rows, and dp{dp}{with_steps} cannot make up a step of {batch} from such",
            "give --micro-batch N: every plan then trains like the original on micro-batches of N rows",
        )
    notes.append(fixed_rows(rows))
    return replace(settings, batch=batch, micro_batch=rows)

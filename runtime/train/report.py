"""What `dscc train` says of each step: on the terminal, in the run's folder and to DeepSpeed's monitors."""

import math
import re
import resource
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as ProgressBar

from dscc.runtime.data.skipping import show_span
from dscc.runtime.engine.engine import Engine
from dscc.runtime.rank.routing import Routing
from dscc.runtime.spec.terminal import say
from dscc.runtime.spec.units import show_bytes, show_count
from dscc.runtime.train.progress import Progress

Metrics = dict[str, Any]
Reporter = Callable[[Metrics], None]

_TIMED_STEPS = 1000
_NOT_IN_A_KEY = re.compile(r"[^\w.-]|^\.")
"""MLflow refuses most other characters."""


@dataclass
class Meter:
    devices: int
    _seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_STEPS))
    _warm: bool = False

    def measure(
        self,
        engine: Engine,
        progress: Progress,
        *,
        rows: range,
        samples: int,
        tokens: int | None,
        epoch: float | None,
        loss: float,
        lr: float,
        seconds: float,
        memory: int,
        eval_loss: float | None,
        reported: Mapping[str, float],
    ) -> Metrics:
        """`reported` are the model's own metrics. One that has the name of one of these gets `model_` before it."""
        # A process's first step also pays for allocations and kernels, so it counts only until there is another.
        if self._warm:
            self._seconds.append(seconds)
        self._warm, times = True, np.array(self._seconds or [seconds])
        work = engine.work
        assert work is not None, "a step has been taken"
        metrics: Metrics = {
            "step": engine.global_step,
            "epoch": epoch,
            "tokens": progress.tokens,
            "rows": show_span(rows),
            "bad_steps": progress.bad_steps,
            "loss": loss,
            "grad_norm": engine.grad_norm,
            "lr": lr,
            "samples_per_second": samples / seconds,
            "tokens_per_second": tokens and tokens / seconds,
            "tflops_per_device": work.flops / self.devices / seconds / 1e12,
            "skipped": work.skipped,
            "peak_memory_bytes": memory,
            "step_seconds": seconds,
            "step_seconds_mean": float(times.mean()),
            "step_seconds_p50": float(np.percentile(times, 50)),
            "step_seconds_p99": float(np.percentile(times, 99)),
        }
        metrics |= ({} if eval_loss is None else {"eval_loss": eval_loss}) | (
            asdict(engine.routing) if engine.routing else {}
        )
        taken = {*metrics, *(item.name for item in fields(Routing))}
        metrics |= {f"model_{name}" if name in taken else name: x for name, x in reported.items()}
        # JSON has no infinity, which is the norm of a step that fp16 skipped.
        return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in metrics.items()}


def peak_memory(device: torch.device) -> int:
    """The peak bytes of the tensors on an accelerator, or of the whole process on a CPU."""
    if device.type != "cpu":
        return int(torch.get_device_module(device).max_memory_allocated(device))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def scalars(metrics: Metrics) -> dict[str, float]:
    """The numbers of a step, under the names that trackers show."""
    totals = metrics | ({"dropped": sum(metrics["dropped"].values())} if "dropped" in metrics else {})
    for name, numbers in metrics.get("sources", {}).items():
        totals |= {f"sources/{_NOT_IN_A_KEY.sub('_', name)}/{key}": x for key, x in numbers.items()}
    return {f"dscc/{key}": x for key, x in totals.items() if key != "step" and isinstance(x, int | float)}


def monitor(engine: Engine, metrics: Metrics) -> None:
    if engine.deepspeed.monitor.enabled:
        engine.deepspeed.monitor.write_events([(key, x, metrics["step"]) for key, x in scalars(metrics).items()])


@contextmanager
def display(start: int, steps: int) -> Iterator[Reporter]:
    """A line for each step, and on a terminal a progress bar below them."""
    console, last = Console(), list[Metrics]()
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("steps"), TimeRemainingColumn()
    with ProgressBar(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=steps, completed=start)

        def show(metrics: Metrics) -> None:
            say(f"step {metrics['step']}/{max(steps, metrics['step'])}  {_line(metrics)}", *_sources(metrics))
            bar.update(task, completed=metrics["step"])
            last[:] = [metrics]

        yield show
    for metrics in last:
        times = ", ".join(f"{name} {metrics[f'step_seconds_{name}']:.3g} s" for name in ("mean", "p50", "p99"))
        say(f"step time: {times}; peak memory {show_bytes(metrics['peak_memory_bytes'])} a device")


def _sources(metrics: Metrics) -> Iterator[str]:
    """A line for each source whose loss was measured."""
    for name, numbers in metrics.get("sources", {}).items():
        if numbers.get("loss") is not None:
            epoch = "" if numbers["epoch"] is None else f"  epoch {numbers['epoch']:.2f}"
            yield f"  {name}: loss {numbers['loss']:.4f}{epoch}"


def _line(metrics: Metrics) -> str:
    dropped = sum(metrics.get("dropped", {}).values())
    forms = {
        "loss": "loss {:.4f}",
        "eval_loss": "eval loss {:.4f}",
        "epoch": "epoch {:.2f}",
        "tokens": "{} tokens",
        "balancing_loss": "balancing loss {:.4f}",
        "dropped": "{:,} tokens dropped",
        "grad_norm": "grad norm {:.3f}",
        "lr": "lr {:.2e}",
        "tokens_per_second": "{:,.0f} tokens/s",
        "samples_per_second": "{:,.1f} samples/s",
        "tflops_per_device": "{:.3g} TFLOP/s",
        "skipped": "{:.0%} skipped",
    }
    unless_zero = {"dropped": dropped, "balancing_loss": metrics.get("balancing_loss"), "skipped": metrics["skipped"]}
    values = metrics | {key: value or None for key, value in unless_zero.items()}
    values["tokens"] = metrics["tokens"] and show_count(metrics["tokens"])
    return "  ".join(form.format(values[key]) for key, form in forms.items() if values.get(key) is not None)

"""What the GPU benchmark concludes from its measurements, as JSON and as Markdown."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from gpu_measure import Measurement, Profile
from gpu_workloads import Workload
from report import machine, spread, table
from results import Run, is_dscc

ROUNDING, DRIFT = 5e-3, 0.1
"""Losses may differ by the first, and by that share of what training has changed: bf16 runs drift apart."""


def bf16_disagreement(runs: Iterable[Run]) -> str | None:
    """Where the runs' losses first differ by more than bf16 explains."""
    steps = list(zip(*(run.losses for run in runs), strict=True))
    change = 0.0
    for number, losses in enumerate(steps):
        if not all(map(math.isfinite, losses)):
            return f"a loss of step {number + 1} is not finite"
        change = max(change, abs(median(losses) - median(steps[0])))
        gap, allowed = max(losses) - min(losses), ROUNDING + DRIFT * change
        if gap > allowed:
            return f"the losses of step {number + 1} differ by {gap:.4f}, and may by {allowed:.4f}"
    return None


@dataclass(frozen=True)
class Verdict:
    side: str
    target: str
    reached: float | None
    """None where a peer's figure is missing."""
    met: bool | None


@dataclass
class Comparison:
    """The sides of one workload, as far as they have run."""

    name: str
    workload: Workload
    runs: dict[str, list[Run]] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """The first line of the error of each side that has failed."""
    device: str = "no device"

    def add(self, side: str, measurement: Measurement) -> None:
        self.runs.setdefault(side, []).append(measurement.run)
        self.device = measurement.device
        if measurement.profile:
            self.profiles[side] = measurement.profile

    def times(self, side: str) -> list[float]:
        """The milliseconds of each round's median step."""
        return [median(run.milliseconds) for run in self.runs[side]]

    def tokens_per_second(self, side: str) -> float:
        return 1000 * self.workload.tokens / median(self.times(side))

    def peak_share(self, side: str) -> float:
        return 1000 * self.workload.flops / median(self.times(side)) / median(self._rates)

    def gigabytes(self, side: str) -> float:
        return max(run.megabytes for run in self.runs[side]) / 1000

    @property
    def _all_runs(self) -> list[Run]:
        return [run for runs in self.runs.values() for run in runs]

    @property
    def _rates(self) -> list[float]:
        return [run.rate for run in self._all_runs]

    @property
    def best_peer(self) -> str | None:
        """The fastest. It is unknown if one has failed."""
        if not all(map(is_dscc, self.failures)):
            return None
        return max((side for side in self.runs if not is_dscc(side)), key=self.tokens_per_second, default=None)

    @property
    def disagreement(self) -> str | None:
        return bf16_disagreement(self._all_runs)

    @property
    def passed(self) -> bool:
        """Whether the figures can be trusted. A missed target is a result, and no failure."""
        return not self.failures and not self.disagreement

    def verdicts(self) -> Iterator[Verdict]:
        targets, peer = self.workload.targets, self.best_peer
        for side in filter(is_dscc, self.runs):
            speed, speed_up, memory = self.tokens_per_second(side), None, None
            if peer:
                speed_up = speed / self.tokens_per_second(peer)
                memory = self.gigabytes(side) / self.gigabytes(peer) if self.gigabytes(peer) else None
            if goal := targets.tokens_per_second:
                yield Verdict(side, f"above {goal:,.0f} tokens/s", speed, speed > goal)
            if goal := targets.speed_up:
                met = None if speed_up is None else speed_up >= goal
                yield Verdict(side, f"{goal} times the speed of the best peer", speed_up, met)
            if goal := targets.peak_share:
                yield Verdict(side, f"{goal} of the matmul peak", self.peak_share(side), self.peak_share(side) >= goal)
            if goal := targets.memory_ratio:
                met = None if memory is None else memory <= goal
                yield Verdict(side, f"{goal} times the memory of the best peer", memory, met)

    def as_json(self) -> dict[str, Any]:
        figures = {"tokens_per_second": self.tokens_per_second, "peak_share": self.peak_share, "gb": self.gigabytes}
        return asdict(self) | {
            "workload": asdict(self.workload) | {"dtype": str(self.workload.dtype)},
            "sides": {side: {name: figure(side) for name, figure in figures.items()} for side in self.runs},
            "best_peer": self.best_peer,
            "targets": [asdict(verdict) for verdict in self.verdicts()],
            "disagreement": self.disagreement,
        }

    def markdown(self) -> str:
        workload = self.workload
        step = f"{workload.micro_batches} micro-batches of {workload.rows} x {workload.length} tokens"
        blocks = [f"### {self.name}", f"A step has {step}; {self.device}, {machine()}."]
        if self.runs:
            header = ["side", "rounds", "step, ms", "tokens/s", "of the matmul peak", "peak memory, GB", "loss"]
            blocks.append(table(header, map(self._cells, self.runs)))
        blocks.append("\n".join(f"- {note}" for note in self._notes()))
        if verdicts := [_verdict_cells(verdict) for verdict in self.verdicts()]:
            blocks.append(table(["side", "target on an H100", "reached", "verdict"], verdicts))
        blocks += [self._profile_markdown(side) for side in self.profiles]
        return "\n\n".join(blocks) + "\n"

    def _cells(self, side: str) -> list[str]:
        times, losses = self.times(side), self.runs[side][0].losses
        speed = [spread(times, 1), f"{self.tokens_per_second(side):,.0f}", f"{self.peak_share(side):.0%}"]
        return [side, str(len(times)), *speed, f"{self.gigabytes(side):.1f}", f"{losses[0]:.4f} to {losses[-1]:.4f}"]

    def _notes(self) -> Iterator[str]:
        if self.runs:
            peak = spread([rate / 1e12 for rate in self._rates], 1)
            yield f"A step has {self.workload.flops / 1e12:.1f} TFLOP, and the matmul peak is {peak} TFLOP/s."
        if self.best_peer:
            yield f"The best peer is {self.best_peer}."
        if self.disagreement:
            yield f"**The sides do not train alike**: {self.disagreement}."
        elif len(self.runs) > 1:
            yield "The sides' losses agree."
        for side, error in self.failures.items():
            yield f"**{side} failed**: `{error}`"

    def _profile_markdown(self, side: str) -> str:
        profile, step = self.profiles[side], median(self.times(side))
        idle = max(0.0, 1 - profile.busy_milliseconds / step)  # Of an ordinary step, as the profiler slows the host.
        rows = [
            [f"{kernel.milliseconds:.1f}", str(kernel.calls), f"`{kernel.name[:110]}`"] for kernel in profile.kernels
        ]
        lead = (
            f"In {side}, kernels run for {profile.busy_milliseconds:.1f} ms, so the device idles {idle:.0%} of a step."
        )
        return f"{lead}\n\n{table(['ms', 'calls', 'kernel'], rows)}"


def _verdict_cells(verdict: Verdict) -> list[str]:
    if verdict.reached is None:
        return [verdict.side, verdict.target, "", "not measured"]
    reached = f"{verdict.reached:,.{0 if verdict.reached > 100 else 3}f}"
    return [verdict.side, verdict.target, reached, "met" if verdict.met else "missed"]

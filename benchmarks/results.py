"""What a comparison of sides has measured, as JSON and as Markdown."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median

from report import spread, table

LOSS_TOLERANCE = 1e-3


def is_dscc(side: str) -> bool:
    return side.startswith("dscc")


@dataclass(frozen=True)
class Run:
    """One side in one round."""

    milliseconds: list[float]
    losses: list[float]
    megabytes: float
    """The peak, above the imports."""
    rate: float
    """The FLOPs a second of large matmuls, just after the steps."""
    activations: float | None
    """In megabytes."""

    @classmethod
    def of_ranks(cls, ranks: Sequence["Run"]) -> "Run":
        """Each step at its slowest rank, the greatest memory of a rank, and the rate of all together."""
        return cls(
            [max(times) for times in zip(*(rank.milliseconds for rank in ranks), strict=True)],
            [fmean(losses) for losses in zip(*(rank.losses for rank in ranks), strict=True)],
            max(rank.megabytes for rank in ranks),
            sum(rank.rate for rank in ranks),
            max((rank.activations for rank in ranks if rank.activations is not None), default=None),
        )


@dataclass(frozen=True)
class Result:
    work: str
    """The workload's name."""
    runs: dict[str, list[Run]]
    failures: dict[str, str]
    """The first line of the error of each peer that cannot run."""
    tokens: int
    flops: float | None
    gpu: bool
    setting: str

    def times(self, side: str) -> list[float]:
        """The median step of each round."""
        return [median(run.milliseconds) for run in self.runs[side]]

    def peaks(self, side: str) -> list[float]:
        return [run.megabytes for run in self.runs[side]]

    def time(self, side: str) -> float:
        return median(self.times(side))

    @property
    def best_peer(self) -> str | None:
        return min((side for side in self.runs if not is_dscc(side)), key=self.time, default=None)

    @property
    def rates(self) -> list[float]:
        return [run.rate for runs in self.runs.values() for run in runs]

    @property
    def limit(self) -> float | None:
        """The milliseconds of a step that did nothing but its matmuls, at the rate of large ones."""
        return 1000 * self.flops / median(self.rates) if self.flops else None

    @property
    def loss_difference(self) -> float:
        """The widest gap between two runs at one step; NaN if any loss is not finite."""
        steps = list(zip(*(run.losses for runs in self.runs.values() for run in runs), strict=True))
        if not all(math.isfinite(loss) for losses in steps for loss in losses):
            return math.nan
        return max(max(losses) - min(losses) for losses in steps)

    @property
    def trains_alike(self) -> bool:
        return self.loss_difference <= LOSS_TOLERANCE


def write(file: Path, results: Sequence[Result]) -> None:
    file.write_text(json.dumps([asdict(result) for result in results]) + "\n")


def read(file: Path) -> list[Result]:
    return [
        Result(**fields | {"runs": {side: [Run(**run) for run in runs] for side, runs in fields["runs"].items()}})
        for fields in json.loads(file.read_text())
    ]


def markdown(result: Result) -> str:
    rows = [_cells(result, side) for side in result.runs]
    runs = next(iter(result.runs.values()))
    lines = [f"### {result.work}", "", table(list(rows[0]), (list(row.values()) for row in rows)), ""]
    lines += [f"Median (least-greatest) of {len(runs)} rounds, each the median of {len(runs[0].milliseconds)} steps;"]
    lines += [f"{result.setting}.", ""]
    if result.flops:
        rate = spread([rate / 1e9 for rate in result.rates])
        lines += [f"- The limit is {result.limit:.1f} ms: {result.flops / 1e9:.0f} GFLOP at {rate} GFLOP/s."]
    if peer := result.best_peer:
        lines += [_verdict(result, side, peer) for side in result.runs if is_dscc(side)]
    lines += [f"- {side} cannot run: `{error}`" for side, error in result.failures.items()]
    return "\n".join([*lines, f"- The losses differ by at most {result.loss_difference:.1e}.", ""])


def _cells(result: Result, side: str) -> dict[str, str]:
    first, time = result.runs[side][0], result.time(side)
    cells = {"side": side, "step, ms": spread(result.times(side), 1), "tokens/s": f"{1000 * result.tokens / time:.0f}"}
    if result.limit:
        cells["of the limit"] = f"{result.limit / time:.0%}"
    cells[f"peak {'CUDA memory' if result.gpu else 'RSS above the imports'}, MB"] = spread(result.peaks(side))
    if first.activations is not None:
        cells["activations, MB"] = f"{first.activations:.0f}"
    return cells | {"loss": f"{first.losses[0]:.4f} to {first.losses[-1]:.4f}"}


def _verdict(result: Result, side: str, peer: str) -> str:
    rounds = [theirs / ours for theirs, ours in zip(result.times(peer), result.times(side), strict=True)]
    speed = f"{result.time(peer) / result.time(side):.2f} times as fast ({min(rounds):.2f}-{max(rounds):.2f} by round)"
    peak = median(result.peaks(peer))  # The stand-in for CUDA reports none.
    memory = f"{median(result.peaks(side)) / peak:.2f} times the peak memory" if peak else "an unknown peak memory"
    ours, theirs = result.runs[side][0].activations, result.runs[peer][0].activations
    if ours is not None and theirs:
        memory += f" and {ours / theirs:.2f} times the activations"
    return f"- Against the fastest peer, {peer}, {side} is {speed}, with {memory}."

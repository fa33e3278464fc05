"""What the fine-tuning benchmark concludes from its measurements."""

from collections.abc import Sequence
from dataclasses import dataclass

import results
import torch
from fine_tuning_sides import PADDED
from fine_tuning_workloads import FineTuning
from gpu_results import bf16_disagreement
from report import table
from results import Result

_HEADER = [
    "workload",
    "over padded",
    "over the best peer",
    "best peer",
    "of the limit",
    "peak activations, of padded's",
]


@dataclass(frozen=True)
class Finding:
    workload: FineTuning
    result: Result

    @property
    def trains_alike(self) -> bool:
        if self.workload.size.dtype == torch.float32:
            return self.result.trains_alike
        return not bf16_disagreement(run for runs in self.result.runs.values() for run in runs)

    def cells(self) -> list[str]:
        """Each figure with its target. One whose sides have not run is left out."""
        result, targets = self.result, self.workload.task.targets
        return [
            result.work,
            _beside(self._speed_up(PADDED), targets.over_padded, "{:.2f}x"),
            _beside(self._speed_up(result.best_peer), targets.over_best_peer, "{:.2f}x"),
            result.best_peer or "",
            _beside(self._limit_share(), targets.limit_share, "{:.0%}"),
            _beside(self._activation_ratio(), targets.activation_ratio, "{:.2f}", at_most=True),
        ]

    def details(self) -> str:
        workload, places = self.workload, self.workload.places
        counts = {"hold a token": workload.tokens, "a distinct live one": workload.distinct_tokens}
        counts |= {"a label": workload.labels}
        shares = ", ".join(f"{count / places:.0%} {what}" for what, count in counts.items())
        lines = [f"- Of a step's {places:.0f} padded places, {shares}."]
        if not self.trains_alike:
            lines.append("- **The sides do not train alike.**")
        return results.markdown(self.result) + "\n".join(lines) + "\n"

    def _speed_up(self, peer: str | None) -> float | None:
        if peer is None or not {"dscc", peer} <= self.result.runs.keys():
            return None
        return self.result.time(peer) / self.result.time("dscc")

    def _limit_share(self) -> float | None:
        limit = self.result.limit
        return limit / self.result.time("dscc") if limit and "dscc" in self.result.runs else None

    def _activation_ratio(self) -> float | None:
        peaks = {side: runs[0].activations for side, runs in self.result.runs.items()}
        ours, theirs = peaks.get("dscc"), peaks.get(PADDED)
        return ours / theirs if ours and theirs else None


def summary(findings: Sequence[Finding]) -> str:
    """The table of docs/performance.md."""
    return table(_HEADER, (finding.cells() for finding in findings)) + "\n"


def _beside(reached: float | None, target: float, form: str, *, at_most: bool = False) -> str:
    if reached is None:
        return f"not measured (target {form.format(target)})"
    is_met = reached <= target if at_most else reached >= target
    return f"{form.format(reached)} ({'meets' if is_met else 'misses'} {form.format(target)})"

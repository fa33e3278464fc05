"""The workloads of the fine-tuning benchmark, their targets, and the work that their steps need."""

from dataclasses import dataclass, replace
from statistics import fmean

import gpu_workloads
import torch
from fine_tuning_data import CUTOFF, Example, Row, drawn_examples, rows_of, split
from sides import DISTINCT_BATCHES

_HEAD_WIDTH = 64


@dataclass(frozen=True)
class Targets:
    over_padded: float
    over_best_peer: float
    limit_share: float
    activation_ratio: float = 0.5
    """To the padded peer's."""


@dataclass(frozen=True)
class Task:
    targets: Targets
    answers: int = 1
    """For each prompt."""
    prompt_share: float | None = None
    """Of an example's tokens. None leaves it as it is in the data set."""
    lora_rank: int | None = None


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    longest: int
    """The most tokens in a row."""
    dtype: torch.dtype


TASKS = {
    "chat": Task(Targets(3, 1.5, 0.6)),
    "chat-lora": Task(Targets(3, 1.5, 0.55), lora_rank=16),
    "pairs": Task(Targets(3, 1.75, 0.55), answers=2, prompt_share=0.7),
    "groups": Task(Targets(4, 3, 0.5), answers=8, prompt_share=0.8),
}
ON_A_CPU = Size(width=256, layers=4, longest=CUTOFF // 4, dtype=torch.float32)
ON_A_GPU = Size(width=2048, layers=16, longest=CUTOFF, dtype=torch.bfloat16)


def tiny(size: Size) -> Size:
    """For a rehearsal."""
    return replace(size, width=_HEAD_WIDTH, layers=1, longest=32)


@dataclass(frozen=True)
class FineTuning:
    """A task at a size. All steps have the same lengths, in another order and with other tokens."""

    task: Task
    size: Size
    ranks: int

    @property
    def model(self) -> gpu_workloads.Workload:
        """A Llama of Llama 2's proportions, and a rank's share of a step."""
        width = self.size.width
        config = {
            "hidden_size": width,
            "intermediate_size": width * 43 // 16,
            "num_hidden_layers": self.size.layers,
            "num_attention_heads": width // _HEAD_WIDTH,
            "num_key_value_heads": width // _HEAD_WIDTH,
            "vocab_size": width * 125 // 8,  # At 4 layers, the head then has just under a quarter of the FLOPs.
        }
        return gpu_workloads.Workload(
            "llama",
            config,
            rows=8,
            micro_batches=2,
            targets=gpu_workloads.Targets(),
            length=self.size.longest,
            lora_rank=self.task.lora_rank,
            dtype=self.size.dtype,
        )

    @property
    def examples(self) -> list[Example]:
        rows = self.ranks * self.model.micro_batches * self.model.rows
        return drawn_examples(rows // self.task.answers, self.task.answers, self.task.prompt_share, self.size.longest)

    def steps(self) -> list[list[Row]]:
        """The rows of each distinct step, over all ranks."""
        return [rows_of(self.examples, self.model.config["vocab_size"], seed) for seed in range(DISTINCT_BATCHES)]

    @property
    def tokens(self) -> int:
        return sum(sum(example.lengths) for example in self.examples)

    @property
    def labels(self) -> int:
        return sum(sum(example.answers) for example in self.examples)

    @property
    def distinct_tokens(self) -> int:
        return len(self._live_positions)

    @property
    def places(self) -> float:
        """Those of a step's padded micro-batches, on average."""
        size = self.model.rows
        return fmean(sum(size * max(map(len, rows)) for rows in split(step, size)) for step in self.steps())

    @property
    def flops(self) -> float:
        """Those of the distinct live tokens in the layers, and of the labelled ones in the head."""
        model, pairs = self.model, sum(position + 1 for position in self._live_positions)
        return self.distinct_tokens * model.layer_flops + pairs * model.pair_flops + self.labels * model.head_flops

    @property
    def _live_positions(self) -> list[int]:
        """A prompt counts once. A row's last token predicts nothing, so it is dead."""
        positions: list[int] = []
        for example in self.examples:
            positions += range(example.prompt)
            for length in example.lengths:
                positions += range(example.prompt, length - 1)
        return positions

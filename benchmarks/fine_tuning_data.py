"""The rows of the fine-tuning benchmark: random tokens, at the lengths of a public data set."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from sides import IGNORED
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

CUTOFF = 1536
"""A longer example is shortened to this, in its prompt and its answer alike. It sets the share of padding."""


class Example(NamedTuple):
    """The lengths of a prompt and of its answers. Each answer makes a row."""

    prompt: int
    answers: tuple[int, ...]

    @property
    def lengths(self) -> list[int]:
        return [self.prompt + answer for answer in self.answers]


@dataclass(frozen=True)
class Row:
    ids: Tensor
    labels: Tensor
    """Unshifted, as transformers takes them."""

    def __len__(self) -> int:
        return len(self.ids)


def public_examples() -> list[Example]:
    """From the shortest to the longest."""
    stored = json.loads(Path(__file__).with_name("fine_tuning_lengths.json").read_text())
    lengths = zip(stored["prompts"], stored["answers"], strict=True)
    return sorted((Example(prompt, (answer,)) for prompt, answer in lengths), key=lambda example: example.lengths)


def drawn_examples(count: int, answers: int, prompt_share: float | None, longest: int) -> list[Example]:
    """One from each of `count` quantile ranges of the set, so that even a few have its spread of lengths.

    Lengths are scaled so that the cut-off is `longest`. With a `prompt_share`, only an example's total length is kept.
    """
    rng, public, examples = random.Random(0), public_examples(), []
    for stratum in range(count):
        example = public[int((stratum + rng.random()) / count * len(public))]
        (length,) = example.lengths
        if prompt_share is None:
            prompt, parts = float(example.prompt), [float(example.answers[0])]
        else:
            weights = [other.answers[0] for other in rng.sample(public, answers)]
            prompt = prompt_share * length
            parts = [(length - prompt) * weight / fmean(weights) for weight in weights]
        scale = longest / max(CUTOFF, prompt + max(parts))
        first, *others = (max(1, round(scale * part)) for part in (prompt, *parts))
        examples.append(Example(first, tuple(others)))
    return examples


def rows_of(examples: Sequence[Example], vocabulary: int, seed: int) -> list[Row]:
    """The examples in a random order. The rows of each are neighbours, and have their labels on the answer."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for example in random.Random(seed).sample(examples, len(examples)):
        prompt = torch.randint(vocabulary, (example.prompt,), generator=generator)
        for length in example.answers:
            answer = torch.randint(vocabulary, (length,), generator=generator)
            rows.append(Row(torch.cat([prompt, answer]), torch.cat([torch.full_like(prompt, IGNORED), answer])))
    return rows


def split(rows: Sequence[Row], size: int) -> list[Sequence[Row]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def padded(rows: Sequence[Row]) -> dict[str, Tensor]:
    """A micro-batch, padded on the right to its longest row."""
    return {
        "input_ids": pad_sequence([row.ids for row in rows], batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row.ids) for row in rows], batch_first=True),
        "labels": pad_sequence([row.labels for row in rows], batch_first=True, padding_value=IGNORED),
    }

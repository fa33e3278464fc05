"""The sides of the fine-tuning benchmark. All train on the same rows in each step, and so have the same loss.

A peer's micro-batches are arranged and put on the device before the timing, as a data loader could. dscc gets the
padded ones on the host, and what it does with them is timed.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from fine_tuning_data import Row, padded, split
from fine_tuning_workloads import FineTuning
from gpu_sides import random_model, started_deepspeed, started_dscc
from ranks import Step, device, world
from sides import IGNORED, next_tokens
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

Arguments = dict[str, Any]
"""Of the model's `forward`."""


def given_share(rows: Sequence[Row]) -> Sequence[Row]:
    """This rank's rows, as they come."""
    rank, ranks = world()
    return split(rows, len(rows) // ranks)[rank]


def even_share(rows: Sequence[Row]) -> Sequence[Row]:
    """This rank's rows, longest first, when each row in turn goes to the rank with the fewest tokens that has room."""
    rank, ranks = world()
    shares: list[list[Row]] = [[] for _ in range(ranks)]
    for row in sorted(rows, key=len, reverse=True):
        with_room = [share for share in shares if len(share) < len(rows) // ranks]
        min(with_room, key=lambda share: sum(map(len, share))).append(row)
    return shares[rank]


def all_places(rows: Sequence[Row]) -> Arguments:
    """Padding on the right needs no mask, and attention is quicker without one."""
    batch = padded(rows)
    return {"input_ids": batch["input_ids"], "labels": batch["labels"], "shift_labels": next_tokens(batch["labels"])}


def labelled_places(rows: Sequence[Row]) -> Arguments:
    """Padded rows, with logits for the labelled places only."""
    return _keeping_labelled(all_places(rows))


def flattened(rows: Sequence[Row]) -> Arguments:
    """One row, with restarting positions. No label crosses a border, as a row's first token has none."""
    joined = Row(torch.cat([row.ids for row in rows]), torch.cat([row.labels for row in rows]))
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    return labelled_places([joined]) | {"position_ids": positions[None]}


def flattened_with_bounds(rows: Sequence[Row]) -> Arguments:
    lengths = [len(row) for row in rows]
    bounds = torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32)
    return flattened(rows) | {"row_lengths": lengths, "row_bounds": bounds}


def _keeping_labelled(arguments: Arguments) -> Arguments:
    """One row takes indices, which spare it the wait for the device that a mask costs."""
    targets = arguments["shift_labels"]
    labelled = targets != IGNORED
    kept = labelled[0].nonzero()[:, 0] if len(labelled) == 1 else labelled
    return arguments | {"logits_to_keep": kept, "shift_labels": targets[labelled]}


def attention_by_row(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **given: Any
) -> tuple[Tensor, None]:
    """What `flash_attention_2` does for flattened rows, with torch alone: no score between two rows is computed."""
    lengths, bounds = given["row_lengths"], given["row_bounds"]
    if query.is_cuda:
        tokens = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        result: Any = varlen_attn(
            *tokens, bounds, bounds, max(lengths), max(lengths), scale=scaling, window_size=(-1, 0)
        )
        return result[None], None
    rows = zip(*(x.transpose(1, 2).split(lengths, 1) for x in (query, key, value)), strict=True)
    attend = partial(F.scaled_dot_product_attention, is_causal=True, scale=scaling)
    results = [attend(*(x.transpose(1, 2) for x in row)).transpose(1, 2) for row in rows]
    return torch.cat(results, 1), None


def dscc_side(workload: FineTuning, folder: Path) -> Step:
    steps = [[padded(rows) for rows in split(given_share(step), workload.model.rows)] for step in workload.steps()]
    engine = started_dscc(workload.model, example=steps[0][0])
    return lambda index: float(engine.train_batch(steps[index % len(steps)]))


def deepspeed_side(
    workload: FineTuning,
    folder: Path,
    *,
    share: Callable[[Sequence[Row]], Sequence[Row]],
    collate: Callable[[Sequence[Row]], Arguments],
    rows: int | None = None,
    attention: Callable[..., Any] | None = None,
) -> Step:
    """`rows` are those of a micro-batch, if not the workload's."""
    size, ranks = rows or workload.model.rows, workload.ranks
    steps = [[_on_device(collate(part)) for part in split(share(step), size)] for step in workload.steps()]
    count, labels = len(steps[0]), workload.labels
    model = random_model(workload.model)
    if attention:
        AttentionInterface.register("by_row", attention)
        model.set_attn_implementation("by_row")
    engine = started_deepspeed(model, replace(workload.model, rows=size, micro_batches=count))

    def micro_step(arguments: Arguments) -> Any:
        """DeepSpeed averages over micro-batches and ranks, where the step's loss is a mean over its labels."""
        loss = engine(**arguments, num_items_in_batch=labels).loss * (count * ranks)
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return lambda index: float(torch.stack([micro_step(x) for x in steps[index % len(steps)]]).mean())


def _on_device(arguments: Arguments) -> Arguments:
    return {name: x.to(device()) if isinstance(x, Tensor) else x for name, x in arguments.items()}


PADDED = "padded"
SIDES: dict[str, Callable[[FineTuning, Path], Step]] = {
    "dscc": dscc_side,
    PADDED: partial(deepspeed_side, share=given_share, collate=all_places),
    # Small micro-batches have less padding, and under a mask fewer scores between rows.
    "grouped": partial(deepspeed_side, share=even_share, collate=labelled_places, rows=2),
    "flattened": partial(deepspeed_side, share=even_share, collate=flattened, rows=2),
    "flattened-varlen": partial(
        deepspeed_side, share=even_share, collate=flattened_with_bounds, attention=attention_by_row
    ),
}

"""Parts of tensors: taking them out, and putting them back."""

from functools import cache

import torch
from torch import Tensor

from dscc.runtime.spec.layout import Runs, Selection


def select(x: Tensor, selection: Selection) -> Tensor:
    """A part of `x`; a view if each dim has one run."""
    for dim, runs in selection.items():
        if len(runs) == 1:
            start, stop = runs[0]
            x = x.narrow(dim, start, stop - start)
        else:
            x = x.index_select(dim, indices(runs, x.device))
    return x


def put(target: Tensor, selection: Selection, part: Tensor) -> None:
    """The reverse of `select`. At most one dim may have several runs."""
    contiguous = {dim: runs for dim, runs in selection.items() if len(runs) == 1}
    scattered = [(dim, runs) for dim, runs in selection.items() if len(runs) > 1]
    view = select(target, contiguous)
    if scattered:
        ((dim, runs),) = scattered
        view.index_copy_(dim, indices(runs, target.device), part.to(target))
    else:
        view.copy_(part)


@cache
def indices(runs: Runs, device: torch.device) -> Tensor:
    return torch.tensor([index for run in runs for index in range(*run)], dtype=torch.long, device=device)


def raw_bytes(x: Tensor) -> memoryview:
    return x.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data

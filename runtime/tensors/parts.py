"""Parts of tensors: taking them out, and putting them back."""

from functools import cache

import torch
from torch import Tensor

from dscc.runtime.spec.layout import Runs, Selection


def select(x: Tensor, selection: Selection) -> Tensor:
    """A part of `x`; a view if each dim has one run."""
    for dim, runs in selection.items():
        if len(runs) == 1:
            x = x.narrow(dim, runs[0][0], runs[0][1] - runs[0][0])
        else:
            x = x.index_select(dim, indices(runs, x.device))
    return x


def put(whole: Tensor, selection: Selection, part: Tensor) -> None:
    """The reverse of `select`. At most one dim may have several runs."""
    view = select(whole, {dim: runs for dim, runs in selection.items() if len(runs) == 1})
    if scattered := [(dim, runs) for dim, runs in selection.items() if len(runs) > 1]:
        ((dim, runs),) = scattered
        view.index_copy_(dim, indices(runs, whole.device), part.to(whole))
    else:
        view.copy_(part)


@cache
def indices(runs: Runs, device: torch.device) -> Tensor:
    return torch.tensor([index for run in runs for index in range(*run)], dtype=torch.long, device=device)


def raw_bytes(x: Tensor) -> memoryview:
    return x.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data

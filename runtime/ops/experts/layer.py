"""The routed layer that `replace_moe` puts into a model. It is plain PyTorch, and is compiled like any module."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dscc.runtime.ops.experts import dispatch
from dscc.runtime.spec.moe_options import MoeOptions


class MoE(nn.Module):
    """Each token goes to its `top_k` likeliest experts, with weights that add up to 1."""

    def __init__(
        self, width: int, experts: Sequence[nn.Module], options: MoeOptions, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.router = nn.Linear(width, len(experts), bias=False, dtype=dtype)
        self.experts = nn.ModuleList(experts)
        self.top_k, self.capacity_factor = options.top_k, options.capacity_factor
        self.balancing_weight, self.fp32_gate = options.balancing_weight, options.fp32_gate

    def forward(self, x: Tensor) -> Tensor:
        tokens, wide = x.reshape(-1, x.size(-1)), torch.promote_types(x.dtype, torch.float32)
        logits = F.linear(tokens.to(wide), self.router.weight.to(wide)) if self.fp32_gate else self.router(tokens)
        odds = logits.softmax(-1, dtype=wide)
        best, chosen = odds.topk(self.top_k)
        # A lone weight is 1 whatever the router says, so its divisor is held constant, or the router could not learn.
        weights = best / (best.sum(-1, keepdim=True) if self.top_k > 1 else best.detach())
        counts = self._counts(chosen)
        if self.training and self.balancing_weight:
            shares = counts.to(wide) / chosen.numel()
            add_balancing_loss(self.balancing_weight * len(self.experts) * (shares * odds.mean(0)).sum())
        if self.capacity_factor:
            chosen = self._within_capacity(chosen, counts, self.capacity_factor)
            counts = self._counts(chosen)
        order = chosen.flatten().argsort(stable=True)
        rows = tokens[order // self.top_k]
        parts = dispatch.traceable.split_rows(rows, counts)
        results = [expert(part) for expert, part in zip(self.experts, parts, strict=True)]
        joined = dispatch.traceable.join_rows(results, order.size(0))
        unsorted = torch.zeros_like(joined).index_copy(0, order, joined).unflatten(0, chosen.shape)
        return (unsorted * weights.unsqueeze(-1)).sum(1).to(joined.dtype).unflatten(0, x.shape[:-1])  # type: ignore[no-any-return]

    def _counts(self, chosen: Tensor) -> Tensor:
        """The routes to each expert. A dropped route has the number after the last expert's."""
        routes = chosen.flatten()
        return routes.new_zeros(len(self.experts) + 1).scatter_add(0, routes, torch.ones_like(routes))[:-1]

    def _within_capacity(self, chosen: Tensor, counts: Tensor, factor: float) -> Tensor:
        """An expert takes first choices before second ones, and of those the earlier tokens."""
        queue = (chosen * self.top_k + torch.arange(self.top_k, device=chosen.device)).flatten().argsort(stable=True)
        places = queue.argsort().view_as(chosen) - (counts.cumsum(0) - counts)[chosen]
        return chosen.masked_fill(places.double() * len(self.experts) / factor >= chosen.numel(), len(self.experts))


@dataclass
class Balancing:
    total: Tensor | None = None


_balancing = ContextVar[Balancing | None]("balancing", default=None)


@contextmanager
def balancing() -> Iterator[Balancing]:
    """Adds up the balancing losses of the layers that run inside. The model around them knows nothing of those."""
    token = _balancing.set(collected := Balancing())
    try:
        yield collected
    finally:
        _balancing.reset(token)


def add_balancing_loss(term: Tensor) -> None:
    if collected := _balancing.get():
        collected.total = term if collected.total is None else collected.total + term

"""Each token's statistics of the logits of one or more heads, in one sweep over chunks of tokens.

A rank reduces its own part of the vocabulary, and one all-gather of a few numbers a token joins the parts. Backward
sends nothing, and does no work for a statistic that gets no gradient.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F

from dscc.runtime.ops.accumulation import Sink
from dscc.runtime.ops.derivatives import first_order
from dscc.runtime.ops.head import as_autocast_would, chunk_rows, keeps_logits
from dscc.runtime.ops.matmul import add_matmul
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.spec.layout import Assignment

LOGSUMEXP, GATHER, MEAN, MAX, ARGMAX, EXPECTED_LOG = "logsumexp", "gather", "mean", "max", "argmax", "expected_log"
_FLOOR = -1e30
"""Stands for a logit of -inf where a probability of zero multiplies it."""


class Scaling(NamedTuple):
    """The logits `z = scale * linear(hidden[head])`, or `cap * tanh(z)`."""

    head: int
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Scaling":
        return self._replace(scale=self.scale * factor) if self.cap is None else self._replace(cap=self.cap * factor)


class Statistic(NamedTuple):
    """A reduction over the vocabulary of the logits `z` with the number `of`."""

    kind: str
    of: int
    by: Any = None
    """For "gather", the indices. For "expected_log", which is `sum(softmax(y) * log_softmax(z))`, the number of `y`."""


class _Head(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def reduce_logits(
    hidden: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    statistics: Sequence[tuple[Any, ...]],
    *,
    scalings: Sequence[tuple[Any, ...]] = ((0,),),
    group: TensorGroup | None = None,
    assignment: Assignment | None = None,
) -> tuple[Tensor, ...]:
    """Each `Statistic` of the logits that `scalings` number. It keeps the vocabulary's dim, and is fp32 at least.

    With `group`, the weights and biases are this rank's rows under `assignment`. The results are then replicated, and
    the gradients of `hidden` are this rank's terms.
    """
    flat = (x.reshape(-1, x.size(-1)) for x in hidden)
    tensors = as_autocast_would([x for head in zip(flat, weights, biases, strict=True) for x in head])
    sweep = _Sweep(
        _heads(tensors),
        [Scaling(*scaling) for scaling in scalings],
        [Statistic(*statistic) for statistic in statistics],
        group or TensorGroup(),
        assignment or Assignment.even(len(weights[0]), 1),
    )
    results = _Reduced.apply(sweep, *tensors)
    return tuple(x.view(*hidden[0].shape[:-1], x.size(1)) for x in results)


def _heads(tensors: Sequence[Any]) -> list[_Head]:
    return [_Head(*tensors[start : start + 3]) for start in range(0, len(tensors), 3)]


class _Reduced(Function):
    @staticmethod
    def forward(ctx: Any, sweep: "_Sweep", *tensors: Any) -> tuple[Tensor, ...]:
        heads = _heads(tensors)
        ctx.sweep, ctx.sinks = sweep, [Sink.of(head.weight) for head in heads]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        results = sweep.forward(heads)
        ctx.mark_non_differentiable(*(x for x, learns in zip(results, sweep.differentiable, strict=True) if not learns))
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        wanted = _heads(ctx.needs_input_grad[1:])
        heads = _heads(ctx.saved_tensors)
        totals = [_Gradients(*each, ctx.sweep.chunks) for each in zip(heads, wanted, ctx.sinks, strict=True)]
        ctx.sweep.backward(heads, grads, totals)
        return None, *(x for total in totals for x in total.finished())


@dataclass
class _Derivative:
    """The gradient of some logits, as each token's factors of the tensors that a chunk has.

    It is `exp(x) * (own + sum(factor * x[k])) + sum(factor * exp(x[k])) + spikes + flat`, with `x` the shifted logits.
    """

    own: Tensor
    of_shifted: list[tuple[int, Tensor]] = field(default_factory=list)
    of_exps: list[tuple[int, Tensor]] = field(default_factory=list)
    spikes: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Some columns of each token, and what is added there."""
    flat: Tensor | None = None


class _Sweep:
    """One call, from its forward to its backward. Logits are *shifted* once this rank's largest is taken off them."""

    def __init__(
        self,
        heads: Sequence[_Head],
        scalings: Sequence[Scaling],
        statistics: Sequence[Statistic],
        group: TensorGroup,
        assignment: Assignment,
    ) -> None:
        self._scalings, self._statistics, self._group, self._assignment = scalings, statistics, group, assignment
        self._wide = torch.promote_types(max((x.hidden.dtype for x in heads), key=lambda x: x.itemsize), torch.float32)
        self._learns = [torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in h) for h in heads]
        self.differentiable = [x.kind != ARGMAX and any(map(self._is_learning, _read_by(x))) for x in statistics]
        self._halves = _halves(scalings, statistics)
        self._in_products = {x.of for x in statistics if x.kind == EXPECTED_LOG}
        self._columns = {n: self._own_columns(x.by) for n, x in enumerate(statistics) if x.kind == GATHER}

        tokens, width = heads[0].hidden.shape
        classes = max(assignment.counts) * (len(scalings) - len(self._halves))
        rows = chunk_rows(classes, width, accelerator=heads[0].hidden.device.type != "cpu")
        self.chunks = [slice(start, start + rows) for start in range(0, max(tokens, 1), rows)]
        self._keeps = any(self.differentiable) and keeps_logits(tokens, width, rows)
        self._kept: dict[int, dict[int, Tensor]] = {}
        """By a chunk's first token, its shifted logits. Backward computes those again that it does not find here."""
        self._tops: dict[int, Tensor] = {}
        self._offsets: dict[int, Tensor] = {}
        """What is taken off the logits to shift them, and what makes log-probabilities of those."""

    def forward(self, heads: Sequence[_Head]) -> list[Tensor]:
        reduced = [self._reduce(heads, chunk) for chunk in self.chunks]
        own = {key: torch.cat([part[key] for part in reduced]) for key in reduced[0]}
        every = self._of_all_ranks(own)
        offsets, logsumexps = {}, {}
        for z in range(len(self._scalings)):
            top = every[MAX, z].amax(0)
            below = every[MAX, z] - top
            log_sum = (every[LOGSUMEXP, z] * below.exp()).sum(0).log()
            offsets[z], logsumexps[z] = below - log_sum, top + log_sum
            self._tops[z], self._offsets[z] = own[MAX, z], offsets[z][self._group.rank]
        numbered = enumerate(self._statistics)
        results = [logsumexps[x.of] if x.kind == LOGSUMEXP else self._joined(n, every, offsets) for n, x in numbered]
        self._expected = {n: results[n].clone() for n, x in enumerate(self._statistics) if x.kind == EXPECTED_LOG}
        return results

    def backward(self, heads: Sequence[_Head], grads: Sequence[Tensor | None], totals: Sequence["_Gradients"]) -> None:
        derivatives = self._derivatives(grads)
        for chunk in self.chunks:
            for head, grad in self._differentiate(heads, chunk, derivatives).items():
                totals[head].add(chunk, grad)
                del grad  # Or two chunks would be alive while the next is made.

    def _is_learning(self, z: int) -> bool:
        return self._learns[self._scalings[z].head]

    def _own_columns(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """Where this rank has each index, and whether it does. One outside the vocabulary fails on every rank."""
        ((first, last),) = self._assignment.runs[self._group.rank]
        index = index.reshape(-1, index.size(-1))
        is_own = (index >= first) & (index < last)
        is_foreign = ~is_own & (index >= 0) & (index < self._assignment.size)
        return (index - first).masked_fill_(is_foreign, 0), is_own

    def _logits(self, heads: Sequence[_Head], chunk: slice, wanted: Iterable[int]) -> dict[int, Tensor]:
        """One matmul for each head, however many ways it is scaled in."""
        by_head, found = defaultdict[int, list[int]](list), {}
        for z in sorted(wanted):
            by_head[self._scalings[z].head].append(z)
        for head, numbers in by_head.items():
            hidden, weight, bias = heads[head]
            product = F.linear(hidden[chunk], weight, bias)
            for z in numbers:
                _, scale, cap = self._scalings[z]
                logits = product.to(self._wide, copy=z != numbers[-1])
                logits = logits if scale == 1 else logits.mul_(scale)
                found[z] = logits if cap is None else logits.tanh_().mul_(cap)
        return found

    def _shift(self, heads: Sequence[_Head], z: int, logits: Tensor, top: Tensor) -> None:
        logits.sub_(top)
        if z in self._in_products and heads[self._scalings[z].head].bias is not None:  # Only a bias bans a token.
            logits.clamp_(min=_FLOOR)

    def _reduce(self, heads: Sequence[_Head], chunk: slice) -> dict[tuple[str, int], Tensor]:
        """This rank's part of each statistic by its number, and each of the logits' maximum and sum of exponentials."""
        logits = self._logits(heads, chunk, set(range(len(self._scalings))) - self._halves.keys())
        found: dict[tuple[str, int], Tensor] = {}
        for number, (kind, z, _) in enumerate(self._statistics):
            if kind == GATHER:
                columns, is_own = self._columns[number]
                found[kind, number] = logits[z].gather(1, columns[chunk]).where(is_own[chunk], 0)
            elif kind == MEAN:
                found[kind, number] = logits[z].sum(1, keepdim=True)
            elif kind in (MAX, ARGMAX) and (ARGMAX, z) not in found:
                found[MAX, z], found[ARGMAX, z] = logits[z].max(1, keepdim=True)
        for z, x in logits.items():
            top = found[MAX, z] if (MAX, z) in found else x.amax(1, keepdim=True)
            found[MAX, z] = top.clamp_(min=_FLOOR)  # All of a rank's logits may be -inf.
            self._shift(heads, z, x, top)
        if self._keeps:
            self._kept[chunk.start] = logits
        for z, x in logits.items():
            exps = x.exp() if self._keeps or z in self._in_products else x.exp_()
            found[LOGSUMEXP, z] = exps.sum(1, keepdim=True)
            for double in (double for double, half in self._halves.items() if half == z):
                found[MAX, double] = 2 * found[MAX, z]
                found[LOGSUMEXP, double] = torch.linalg.vector_norm(exps, dim=1, keepdim=True).square_()
            products = [n for n, each in enumerate(self._statistics) if each.kind == EXPECTED_LOG and each.by == z]
            for number in products:
                other = logits[self._statistics[number].of]
                product = exps.mul_(other) if number == products[-1] and exps is not x else exps * other
                found[EXPECTED_LOG, number] = product.sum(1, keepdim=True)
        return found

    def _of_all_ranks(self, own: dict[tuple[str, int], Tensor]) -> dict[tuple[str, int], Tensor]:
        """Each with the ranks as a new first dim. The floats travel together, and so do the indices."""
        if self._group.size == 1:
            return {key: x[None] for key, x in own.items()}
        every: dict[tuple[str, int], Tensor] = {}
        for dtype in (self._wide, torch.int64):
            if parts := {key: x for key, x in own.items() if x.dtype is dtype}:
                stacked = self._group.stack(torch.cat([*parts.values()], 1))
                every |= zip(parts, stacked.split([x.size(1) for x in parts.values()], 2), strict=True)
        return every

    def _joined(self, number: int, every: dict[tuple[str, int], Tensor], offsets: dict[int, Tensor]) -> Tensor:
        kind, z, y = self._statistics[number]
        if kind == GATHER:
            return every[kind, number].sum(0)
        if kind == MEAN:
            return every[kind, number].sum(0) / self._assignment.size
        if kind == EXPECTED_LOG:
            return (offsets[y].exp() * (every[kind, number] + every[LOGSUMEXP, y] * offsets[z])).sum(0)
        top, rank = every[MAX, z].max(0)  # Of equals, the first.
        if kind == MAX:
            self._columns[number] = every[ARGMAX, z][self._group.rank], rank == self._group.rank
            return top
        indices = torch.stack([x + runs[0][0] for x, runs in zip(every[ARGMAX, z], self._assignment.runs, strict=True)])
        return indices.gather(0, rank[None])[0]

    def _derivatives(self, grads: Sequence[Tensor | None]) -> dict[int, _Derivative]:
        """Of the logits that learn, by the product of their matmul. A cap's own slope is left out."""
        found: dict[int, _Derivative] = {}

        def share(z: int, grad: Tensor) -> tuple[_Derivative, Tensor]:
            _, scale, cap = self._scalings[z]
            return found.setdefault(z, _Derivative(torch.zeros_like(self._tops[z]))), grad * (scale * (cap or 1))

        for number, (grad, (kind, z, y)) in enumerate(zip(grads, self._statistics, strict=True)):
            if grad is None:
                continue
            if kind == EXPECTED_LOG and self._is_learning(y):
                derivative, factor = share(y, grad * self._offsets[y].exp())
                derivative.own += factor * (self._offsets[z] - self._expected[number])
                derivative.of_shifted.append((z, factor))
            if not self._is_learning(z) or (kind == EXPECTED_LOG and y == z):
                continue
            derivative, factor = share(z, grad)
            if kind == LOGSUMEXP:
                derivative.own += factor * self._offsets[z].exp()
            elif kind == EXPECTED_LOG:
                derivative.own -= factor * self._offsets[z].exp()
                derivative.of_exps.append((y, factor * self._offsets[y].exp()))
            elif kind == MEAN:
                derivative.flat = factor / self._assignment.size
            else:
                columns, is_own = self._columns[number]
                derivative.spikes.append((columns, factor.where(is_own, 0)))
        return found

    def _shifted(self, heads: Sequence[_Head], chunk: slice, wanted: Collection[int]) -> dict[int, Tensor]:
        if (shifted := self._kept.pop(chunk.start, None)) is None:
            shifted = self._logits(heads, chunk, {self._halves.get(z, z) for z in wanted})
            for z, x in shifted.items():
                self._shift(heads, z, x, self._tops[z][chunk])
        return shifted | {z: 2 * shifted[self._halves[z]] for z in wanted if z in self._halves}

    def _differentiate(
        self, heads: Sequence[_Head], chunk: slice, derivatives: dict[int, _Derivative]
    ) -> dict[int, Tensor]:
        """The gradient of each head's product. It overwrites whatever no later step reads."""
        as_exps = {z for derivative in derivatives.values() for z, _ in derivative.of_exps}
        as_shifted = {z for derivative in derivatives.values() for z, _ in derivative.of_shifted}
        as_shifted |= {z for z in derivatives if self._scalings[z].cap is not None}
        shifted = self._shifted(heads, chunk, {*derivatives, *as_exps, *as_shifted})
        exps = {z: shifted[z].exp() if z in as_shifted else shifted[z].exp_() for z in {*derivatives, *as_exps}}
        by_head: dict[int, Tensor] = {}
        for z, derivative in derivatives.items():
            factors = derivative.own[chunk]
            for other, factor in derivative.of_shifted:
                factors = torch.addcmul(factors, shifted[other], factor[chunk])
            grad = exps[z] * factors if z in as_exps else exps[z].mul_(factors)
            for other, factor in derivative.of_exps:
                grad.addcmul_(exps[other], factor[chunk])
            for columns, factor in derivative.spikes:
                grad.scatter_add_(1, columns[chunk], factor[chunk])
            if derivative.flat is not None:
                grad += derivative.flat[chunk]
            head, _, cap = self._scalings[z]
            if cap is not None:
                grad.addcmul_(grad, (shifted[z] + self._tops[z][chunk]).square_(), value=-1 / cap**2)
            by_head[head] = by_head[head].add_(grad) if head in by_head else grad
        return by_head


def _read_by(statistic: Statistic) -> tuple[int, ...]:
    return (statistic.of, statistic.by) if statistic.kind == EXPECTED_LOG else (statistic.of,)


def _halves(scalings: Sequence[Scaling], statistics: Sequence[Statistic]) -> dict[int, int]:
    """The logits that need no tensor: their log-sum-exp is all that is wanted, and they are twice some others."""
    needed = {z for statistic in statistics if statistic.kind != LOGSUMEXP for z in _read_by(statistic)}
    doubles = {scalings[z].times(2): z for z in needed}
    return {z: doubles[scaling] for z, scaling in enumerate(scalings) if z not in needed and scaling in doubles}


class _Gradients:
    """Those of one head's operands, as the chunks add to them."""

    def __init__(self, head: _Head, wanted: _Head, sink: Sink, chunks: Collection[slice]) -> None:
        self._head, self._wanted, self._sink = head, wanted, sink
        self._wide = torch.promote_types(head.weight.dtype, torch.float32)
        # The terms of several chunks are summed in fp32, which may be `grad` itself.
        self._is_direct = len(chunks) == 1 or (sink.parameter is not None and sink.parameter.grad_dtype is self._wide)
        self._of_hidden: list[Tensor] = []
        self._of_weight: Tensor | None = None
        self._of_bias: Tensor | None = None

    def add(self, chunk: slice, grad: Tensor) -> None:
        hidden, weight, _ = self._head
        if self._wanted.bias:
            self._of_bias = grad.sum(0) if self._of_bias is None else self._of_bias + grad.sum(0)
        grad = grad.to(weight.dtype)
        if self._wanted.hidden:
            self._of_hidden.append(grad @ weight)
        if self._wanted.weight and self._is_direct:
            self._of_weight = self._sink.add_matmul(grad.T, hidden[chunk])
        elif self._wanted.weight:
            total = weight.new_empty(weight.shape, dtype=self._wide) if self._of_weight is None else self._of_weight
            self._of_weight = add_matmul(total, grad.T, hidden[chunk], overwrite=self._of_weight is None)

    def finished(self) -> tuple[Tensor | None, ...]:
        """What is left for autograd."""
        of_weight = self._of_weight
        if of_weight is not None and not self._is_direct:
            of_weight = self._sink.add(of_weight)
        return torch.cat(self._of_hidden) if self._of_hidden else None, of_weight, self._of_bias

"""Attention becomes `scaled_dot_product_attention`, with `is_causal` and `enable_gqa` wherever they are valid."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Node

from dscc.compiler.ir.arguments import argument, arguments_named, first_operand
from dscc.compiler.ir.dataflow import analyse, remove_dead
from dscc.compiler.ir.graph import (
    Ambient,
    Original,
    Shape,
    Trace,
    arguments,
    aten,
    cast,
    info,
    insert,
    rebuild,
    shape,
    substitute,
)
from dscc.passes.analysis.attention_trial import (
    LONG,
    SHORT,
    Nature,
    OnAllHeads,
    Use,
    known_nature,
    nature_of,
    untried_nature,
)
from dscc.passes.analysis.causality import Causality
from dscc.passes.attention.match import Add, Inexpressible, Scale, Spelled, match
from dscc.passes.cleanup.simplify import simplify, swaps
from dscc.runtime.ops.attention.kernels import Kernel, flex, is_flash_style
from dscc.runtime.ops.attention.masked import HIDDEN, attend, hides_a_row, is_causal
from dscc.runtime.spec.errors import DsccError

SDPA = aten.scaled_dot_product_attention.default
_FEW_TOKENS = 13
_Trials = Callable[[Kernel, Use], Nature | None]


def replace_attention(trace: Trace, kernel_for: Callable[[Node], Kernel | None], *, split: bool) -> int:
    """Put each attention on the kernel chosen for its last op, if any. Returns how many were chosen.

    `split` says that the plan may shard the heads.
    """
    rewriter, found, tried = _Rewriter(trace), 0, cache(nature_of)
    for node in [node for node in trace.graph.nodes if node.target in (SDPA, aten.matmul.default)]:
        if (kernel := kernel_for(node)) is None:
            continue
        line = info(node).line
        try:
            if node.target is SDPA:
                call = rewriter.tune(node)
            elif spelled := match(node):
                call = rewriter.fuse(node, spelled)
            else:
                continue
            if kernel is not SDPA and (reason := _use_kernel(call, kernel)):
                trace.note(f"attention at {line} runs on sdpa {reason}")
            if kernel not in (SDPA, flex) and "kernel" in call.kwargs:
                _respect_kernel(trace, call, kernel, tried, split=split)
        except Inexpressible as obstacle:
            trace.note(f"attention at {line} stays spelled out: {obstacle}")
        found += 1
    remove_dead(trace.graph)
    simplify(trace)
    return found


def _use_kernel(node: Node, kernel: Kernel) -> str | None:
    """Hand a call to another kernel. Returns when and why it stays on sdpa, if it ever does."""
    query, key, value, mask, dropout, *causal = arguments(node)
    if any(len(shape(x)) != 4 for x in (query, key, value)) or (mask and any(causal)):
        return "because its arguments are not those of a batch of heads"
    if kernel is flex and dropout:
        return "in training, because flex attention has no dropout"
    if is_flash_style(kernel) and any(causal) and shape(query)[2] != shape(key)[2]:
        return "because flash attention aligns a causal mask the other way for unequal lengths"
    options = {name: option for name, option in node.kwargs.items() if name != "enable_gqa"}
    options |= {"causal": True} if any(causal) else {}
    rebuild(node, attend, query, key, value, mask, dropout, **options, kernel=Original(kernel))
    if mask and is_flash_style(kernel):
        return "for a batch whose mask is not causal, as the kernel takes no mask"
    return None


def _respect_kernel(trace: Trace, node: Node, kernel: Kernel, tried: _Trials, *, split: bool) -> None:
    """A function of the user's may be more than attention. Then it needs all heads, or sdpa cannot stand in for it."""
    needs_mask = argument(node, "mask") is not None and is_flash_style(kernel)
    if not (split or needs_mask or "by_hand" in node.kwargs) or known_nature(kernel):
        return
    natures, reach = _natures(trace, node, kernel, tried)
    name, line = getattr(kernel, "__name__", "the kernel"), info(node).line
    untried = "" if natures else f"{name} cannot be tried on this machine at the lengths that it will get"
    natures = natures or [untried_nature(kernel)]
    plain, by_head = all(nature.plain for nature in natures), all(nature.by_head for nature in natures)
    if (split and by_head) or (plain and (needs_mask or "by_hand" in node.kwargs)):
        trace.guards = tuple(dict.fromkeys((*trace.guards, *reach)))
    if not plain:
        if needs_mask:
            raise DsccError(
                f"attention at {line} may need a mask, which {name} does not take",
                f"sdpa cannot stand in for such a batch: {untried or f'{name} computes something else'}",
                "give it the parameters of scaled_dot_product_attention, or compile for batches without a mask",
            )
        node.kwargs = {key: value for key, value in node.kwargs.items() if key not in ("by_hand", "replaced")}
    if split and not by_head:
        rebuild(node, attend, *node.args, **node.kwargs | {"kernel": OnAllHeads(kernel)})
        reason = untried or f"{name} depends on which heads it is given"
        trace.note(f"attention at {line} runs on all heads on every rank: {reason}")


def _natures(trace: Trace, node: Node, kernel: Kernel, tried: _Trials) -> tuple[list[Nature], list[sympy.Basic]]:
    """What trials from short to long show, and the guards that have a longer batch compiled, and so tried, anew."""
    sizes = [sympy.sympify(shape(x)[2]) for x in arguments_named(node, "query", "key")]
    if not all(size.free_symbols <= trace.hints.keys() for size in sizes):  # No guard can bound it.
        return [], []
    own = [int(size.subs(trace.hints)) for size in sizes]

    def at(length: Callable[[int], int]) -> tuple[int, int]:
        queries, keys = (length(hint) if size.free_symbols else hint for size, hint in zip(sizes, own, strict=True))
        return queries, keys

    found: dict[tuple[int, int], list[Nature]] = {}

    def runs(lengths: tuple[int, int]) -> bool:
        natures = [tried(kernel, use) for use in _uses(trace, node, kernel, lengths)]
        if all(natures):
            found[lengths] = list(filter(None, natures))
        return all(natures)

    if not (runs(at(lambda hint: max(LONG, 1 << (hint - 1).bit_length()))) or runs(at(lambda hint: hint))):
        return [], []
    reach = [size <= length for size, length in zip(sizes, next(iter(found)), strict=True) if size.free_symbols]
    runs(at(lambda hint: min(hint, SHORT)))
    runs(at(lambda hint: min(hint, _FEW_TOKENS)))
    return [nature for natures in found.values() for nature in natures], reach


def _uses(trace: Trace, node: Node, kernel: Kernel, lengths: tuple[int, int]) -> list[Use]:
    """A mask that is known only with the batch may turn out to be the causal one."""
    query, key, value, mask, _ = arguments(node)

    def size(x: Node, dim: int) -> int:
        known = sympy.sympify(shape(x)[dim]).subs(trace.hints)
        return int(known) if known.is_number else SHORT

    sizes = size(query, 1), size(key, 1), lengths, (size(query, 3), size(value, 3)), info(query).dtype or torch.float32
    causal = bool(node.kwargs.get("causal"))
    if mask is None or is_flash_style(kernel):
        return [Use(*sizes, causal, None)]
    return [Use(*sizes, False, info(mask).dtype), *([Use(*sizes, True, None)] if causal else [])]


class _Rewriter:
    def __init__(self, trace: Trace) -> None:
        self._flow = analyse(trace)
        self._causality = Causality(trace, self._flow)

    def tune(self, node: Node) -> Node:
        """Give back to a call of the kernel what tracing, or the model, took from it."""
        query, key, value, mask, dropout, causal = arguments(node)
        options = {"scale": node.kwargs["scale"]} if "scale" in node.kwargs else {}
        if len(shape(query)) != 4 or any(len(shape(x)) != 4 for x in (key, value)):
            return node
        if shape(key)[1] == shape(value)[1] and not (causal and mask):
            self._call(node, query, *_ungrouped(key, value), mask, dropout, options, causal, self._flow.is_fixed(mask))
        return node

    def fuse(self, node: Node, spelled: Spelled) -> Node:
        lead, dtype = spelled.lead, info(node).dtype
        key = _transposed(node, spelled.transposed_key)
        query, key, value = (cast(node, _regrouped(node, x, lead), dtype) for x in (spelled.query, key, spelled.value))
        if any(len(shape(x)) != 4 for x in (query, key, value)):
            raise Inexpressible("its tensors have more than four dims")
        heads = shape(query)[:2]
        grouped = shape(key)[:2] == shape(value)[:2] and shape(key)[:2] in (heads, (heads[0], 1))
        if not grouped or heads != (*lead, 1)[:2]:
            raise Inexpressible("its queries, keys and values are broadcast against each other")
        mask = _Mask(node, lead, (shape(query)[2], shape(key)[2]), info(spelled.softmax).dtype)
        for step in spelled.steps:
            mask.apply(step, learned=isinstance(step, Add) and not self._flow.is_fixed(step.term))
        options: dict[str, Any] = {"scale": mask.scale}
        if mask.fixed:
            options |= {
                "by_hand": insert(node, hides_a_row, mask.fixed, shape=(), dtype=None),
                "replaced": mask.replaced,
            }
        result = insert(node, SDPA, shape=(*shape(query)[:-1], shape(value)[-1]))
        key, value = _ungrouped(key, value)
        self._call(result, query, key, value, mask.offset, spelled.dropout, options, False, mask.offset is mask.fixed)
        substitute(node, insert(node, aten.reshape.default, result, list(shape(node))))
        return result

    def _call(
        self,
        node: Node,
        query: Node,
        key: Node,
        value: Node,
        mask: Node | None,
        dropout: float,
        options: dict[str, Any],
        causal: bool,
        fixed_mask: bool,
    ) -> None:
        square = mask is not None and shape(mask)[-2:] == (shape(query)[2], shape(key)[2]) == (shape(key)[2],) * 2
        if mask is None or (square and self._causality.is_causal(mask)):
            options = {name: options[name] for name in options if name == "scale"}
            options |= {"enable_gqa": True} if shape(key)[1] != shape(query)[1] else {}
            rebuild(node, SDPA, query, key, value, None, dropout, causal or mask is not None, **options)
            return
        if square and fixed_mask and shape(mask)[-3:-2] in ((), (1,)):
            options = options | {"causal": insert(node, is_causal, mask, shape=(), dtype=None)}
        rebuild(node, attend, query, key, value, mask, dropout, **{k: v for k, v in options.items() if v is not None})


class _Mask:
    """The steps between the matmul and the softmax, as `where(replaced, 0, scale * scores) + offset`."""

    def __init__(self, anchor: Node, lead: Shape, sizes: Shape, dtype: torch.dtype | None) -> None:
        self._anchor, self._lead, self._sizes, self._dtype = anchor, lead, sizes, dtype
        self.scale = 1.0
        self.offset: Node | None = None
        self.fixed: Node | None = None
        """The offset without its learned terms."""
        self.replaced: Node | None = None
        self._fill = -math.inf

    def apply(self, step: Any, *, learned: bool) -> None:
        shared = self.fixed is self.offset
        self.offset = self._after(self.offset, step)
        if not learned:
            self.fixed = self.offset if shared else self._after(self.fixed, step)
        if isinstance(step, Scale):
            self.scale, self._fill = self.scale * step.factor, self._fill * step.factor
        elif not isinstance(step, Add):
            hidden, self._fill = self._hidden(step), max(self._fill, step.value)
            self.replaced = self._pointwise(aten.__or__.Tensor, self.replaced, hidden) if self.replaced else hidden
        if self._fill > HIDDEN:
            raise Inexpressible("its mask is scaled until it no longer hides a score")

    def _after(self, offset: Node | None, step: Any) -> Node | None:
        if isinstance(step, Scale):
            return offset and self._pointwise(aten.mul.Tensor, offset, step.factor)
        if isinstance(step, Add):
            term = cast(self._anchor, _regrouped(self._anchor, step.term, self._lead), self._dtype)
            return self._pointwise(aten.add.Tensor, offset, term) if offset else term
        options = {"dtype": self._dtype, "device": Ambient.DEVICE}
        offset = offset or insert(self._anchor, aten.full.default, [], 0, kwargs=options, shape=(), dtype=self._dtype)
        return self._pointwise(aten.masked_fill.Scalar, offset, self._hidden(step), step.value)

    def _hidden(self, fill: Any) -> Node:
        condition = _regrouped(self._anchor, fill.condition, self._lead)
        return condition if fill.where else self._pointwise(aten.bitwise_not.default, condition)

    def _pointwise(self, op: Any, *args: Any) -> Node:
        shapes = [shape(x) for x in args if isinstance(x, Node) and shape(x)]
        sizes = tuple(next((size for size in dim if size != 1), 1) for dim in zip(*shapes, strict=True))
        return insert(self._anchor, op, *args, like=args[0], shape=sizes)


def _regrouped(anchor: Node, x: Node, lead: Shape) -> Node:
    """`x` with the dims before its last two laid out as those of the softmax, and at least two of them."""
    own, sizes = shape(x)[:-2], (1, 1, *shape(x))[-2:]
    if len(own) != len(lead) and math.prod(own) == math.prod(lead):
        own = lead
    own = (1,) * (len(lead) - len(own)) + own
    if len(own) != len(lead) or any(size not in (1, full) for size, full in zip(own, lead, strict=True)):
        raise Inexpressible("its heads are laid out in two ways")
    sizes = (*own, *(1,) * (2 - len(own)), *sizes)
    return x if sizes == shape(x) else insert(anchor, aten.reshape.default, x, list(sizes), like=x, shape=sizes)


def _transposed(anchor: Node, x: Node) -> Node:
    *lead, rows, columns = shape(x)
    dims = len(lead), len(lead) + 1
    if swaps(x, *dims):
        return first_operand(x)
    return insert(anchor, aten.transpose.int, x, *dims, like=x, shape=(*lead, columns, rows))


def _ungrouped(key: Node, value: Node) -> tuple[Node, Node]:
    """The keys and values from before their heads were repeated to match the queries'."""
    few_keys, few_values = _unrepeated(key), _unrepeated(value)
    return (few_keys, few_values) if shape(few_keys)[1] == shape(few_values)[1] else (key, value)


def _unrepeated(x: Node) -> Node:
    rows, _, *rest = shape(x)
    source: Node = x
    if x.target is aten.expand.default:
        source = first_operand(x)
    elif x.target is aten.reshape.default and (repeated := first_operand(x)).target is aten.expand.default:
        column = first_operand(repeated)
        if column.target is aten.unsqueeze.default and argument(column, "dim") == 2:
            same_heads = shape(repeated)[:2] == shape(column)[:2] and len(shape(repeated)) == len(shape(column))
            source = first_operand(column) if same_heads else x
    return source if len(shape(source)) == 4 and (shape(source)[0], *shape(source)[2:]) == (rows, *rest) else x

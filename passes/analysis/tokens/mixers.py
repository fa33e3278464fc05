"""What the ops that mix a row's places read: by rule for attention and causal kernels, and else by trial."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch.fx import Node

from dscc.compiler.ir.arguments import arguments_named, first_operand
from dscc.compiler.ir.dataflow import Dataflow, ancestors
from dscc.compiler.ir.graph import Opaque, Original, Trace, arguments, aten, info, shape, symbols
from dscc.compiler.ir.ops.queries import has_effect, is_random, is_view
from dscc.compiler.ir.ops.table import op_info
from dscc.passes.analysis.attention_trial import known_nature
from dscc.passes.analysis.tokens.forms import Form, Forms, Grid
from dscc.passes.analysis.tokens.masks import Masks, Structure, filling_of
from dscc.passes.analysis.tokens.trial import MaskUse, Stretch, Trials, read_by
from dscc.runtime.ops.attention.kernels import Kernel, flex
from dscc.runtime.ops.attention.masked import attend
from dscc.runtime.ops.looping import Looping


@dataclass(frozen=True)
class Mixer:
    """Some ops between token-wise ones."""

    reaches: tuple[Structure, ...]
    """Each bounds what a place reads through one of the ops."""
    inputs: tuple[Node, ...]
    """All else that they read, other than activations and the masks that `reaches` stand for."""
    draws: Node | None
    """The first of them that is random."""


@dataclass(frozen=True)
class Obstacle:
    """An op that needs every place, as far as can be shown."""

    node: Node
    reason: str

    def __str__(self) -> str:
        is_module = op_info(self.node).opaque and not isinstance(self.node.target, Opaque)
        name = getattr(self.node.target, "__name__", "the result").partition(".")[0]
        where = f" at {info(self.node).line}" if info(self.node).line else ""
        return f"{info(self.node).path if is_module else name + where} {self.reason}"


class Mixers:
    def __init__(self, trace: Trace, flow: Dataflow, forms: Forms) -> None:
        self._trace, self._flow, self._forms, self._places = trace, flow, forms, forms.places
        self._masks, self._trials = Masks(trace, flow, forms.places), Trials(trace, flow, forms.places)

    @cached_property
    def _before_matmuls(self) -> set[Node]:
        return ancestors(node for node in self._trace.graph.nodes if op_info(node).flops)

    def on_list(self, node: Node) -> Structure | None:
        """For attention that needs no rows, as its mask is nothing but its structure: that structure."""
        found = self._attention(node)
        if found is None or found.others or "kernel" in node.kwargs or (found.is_soft and found.can_leave_nothing):
            return None
        return replace(found, is_soft=False)

    def between(self, ops: list[Node]) -> Mixer | Obstacle:
        """The last of `ops` gives the result."""
        mixing = [node for node in ops if not self._forms.is_token_wise(node)]
        result = self._forms.of(ops[-1])
        if result is None or not self._forms.has_every_token(ops[-1]) or not self._forms.can_move(ops[-1]):
            return Obstacle(mixing[0] if mixing else ops[-1], "pools the places of a row")
        rules = [self._attention(node) or (Structure(ahead=0) if op_info(node).causal else None) for node in mixing]
        masks = {node: use for node in ops if (use := self._mask_use(node))}
        others = [x for node in ops for x in read_by(node, masks) if not self._flow.is_activation(x)]
        inputs = tuple(dict.fromkeys([*others, *(x for use in masks.values() for x in use.structure.others)]))
        if all(rules):
            reaches: tuple[Structure, ...] | Obstacle = tuple(filter(None, rules))
        else:
            first = max(mixing, key=lambda node: not is_view(node))
            reaches = self._by_trial(first, ops, masks, result)
        return reaches if isinstance(reaches, Obstacle) else Mixer(reaches, inputs, next(filter(is_random, ops), None))

    def source(self, x: Node) -> Node:
        """`x` from before a view gave it a shape in which its tokens cannot be told."""
        while is_view(x) and x.target is not aten.slice.Tensor and not self._places.grid(tuple(shape(x))):
            x = first_operand(x)
        return x

    def _attention(self, node: Node) -> Structure | None:
        """For a kernel's attention among the places of each row."""
        if not op_info(node).attention:
            return None
        query, key, value, mask, *_ = arguments(node)
        kernel = node.kwargs.get("kernel")
        is_plain = kernel is None or (isinstance(kernel, Original) and _is_plain_attention(kernel.function))
        is_among_places = all(len(shape(x)) == 4 and self._forms.of(x) == Grid(0, 2) for x in (query, key, value))
        if not is_plain or not is_among_places or (mask and self._flow.is_activation(mask)):
            return None
        is_causal = (
            node.kwargs.get("causal") is True if node.target is attend else arguments_named(node, "is_causal")[0]
        )
        found = Structure(ahead=0 if is_causal else None) & (self._masks.of(mask) if mask else Structure())
        is_added = mask is not None and _is_float(mask)
        return None if is_added and found.may_blind else found

    def _mask_use(self, node: Node) -> MaskUse | None:
        if op_info(node).attention:
            _query, _key, _value, mask, *_ = arguments(node)
            shows = None if mask is None or _is_float(mask) else True
            return MaskUse(mask, self._masks.of(mask), shows) if mask and not self._flow.is_activation(mask) else None
        if sum(bool(symbols(size)) for size in shape(node)[-2:]) < 2:
            return None
        fixed = [x for x in node.all_input_nodes if not self._flow.is_activation(x) and symbols(shape(x))]
        if len(fixed) != 1 or shape(fixed[0])[-1] != self._places.length:
            return None
        if (filling := filling_of(node)) and filling[1] is fixed[0]:
            return MaskUse(fixed[0], self._masks.filled(*filling[1:]), filling[2])
        if node.target is aten.add.Tensor:
            found = self._masks.added(fixed[0])
            is_bias = found == Structure(others=found.others)
            return None if is_bias else MaskUse(fixed[0], found, None)
        return None

    def _by_trial(
        self, first: Node, ops: list[Node], masks: dict[Node, MaskUse], result: Form
    ) -> tuple[Structure, ...] | Obstacle:
        if obstacle := next(filter(None, (self._spoils_trial(node, masks.get(node)) for node in ops)), None):
            return obstacle
        if self._trace.mixing and not (self._trace.mixes_late and ops[-1] in self._before_matmuls):
            return Obstacle(first, "may mix the rows of a batch")
        inputs, own = dict[Node, Form | None](), set(ops)
        for x in (x for node in ops for x in read_by(node, masks) if x not in own and x in self._flow.from_batch):
            source = x if self._flow.is_activation(x) else self.source(x)
            has_places = self._forms.has_every_token(source) and self._forms.can_move(source)
            inputs[source] = self._forms.of(source) if has_places else None
        outcome = self._trials.outcome(Stretch(tuple(ops), inputs, masks, result))
        structures = [use.structure for use in masks.values()]
        keys = {found.keys for found in structures if found.keys}
        obeyed = keys.pop() if outcome.obeys_keys and len(keys) == 1 else frozenset()
        if not outcome.is_causal and not obeyed:
            return Obstacle(first, "is not shown to be causal, or to obey a mask")
        bound = Structure(ahead=0 if outcome.is_causal else None, keys=obeyed)
        # A softmax that is spelled out reads every key if all are hidden, and positions may not be in order.
        leaks = (
            replace(found, ahead=bound.ahead, keys=found.keys | obeyed, is_soft=True)
            for found in structures
            if found.can_leave_nothing or found.positions
        )
        return bound, *leaks

    def _spoils_trial(self, node: Node, use: MaskUse | None) -> Obstacle | None:
        """A trial sees how values change with made-up ones, and so only what is smooth and in the graph."""
        op = op_info(node)
        is_loop = isinstance(node.target, Opaque) and node.target.function is Looping
        if (
            (op.opaque and not is_loop and not self._forms.is_token_wise(node))
            or has_effect(node)
            or "kernel" in node.kwargs
        ):
            return Obstacle(node, "runs code that may need every place")
        if info(node).skippable:
            return Obstacle(node, "is left out if no token, padding included, reaches it")
        is_discrete = not _is_float(node)
        if not self._forms.is_token_wise(node) and (is_discrete or op.stepwise or (op.chooses and not op.pointwise)):
            return Obstacle(node, "chooses among places by their values")
        indices = (x for x in node.all_input_nodes if x in self._flow.from_batch and not _is_float(x))
        may_index = not (self._forms.is_token_wise(node) or op.pointwise or op.attention or is_loop)
        if may_index and any(indices):
            return Obstacle(node, "picks places as the batch says")
        if node.target is aten.detach.default:
            return Obstacle(node, "may pass a gradient that its value does not show")
        if use and use.structure.may_blind:
            return Obstacle(node, "has a mask that is not made of a band, padding and documents")
        return None


def _is_float(node: Node) -> bool:
    dtype = info(node).dtype
    return dtype is None or dtype.is_floating_point or dtype.is_complex


def _is_plain_attention(kernel: Kernel) -> bool:
    return kernel is flex or known_nature(kernel) is not None

"""A model, run once on fake tensors, as a graph from its batch to its loss."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node

from dscc.compiler import fake
from dscc.compiler.aliasing import LoopOverSize, Owner, Untraceable
from dscc.compiler.autocast import autocast_on
from dscc.compiler.blocks import Blocks
from dscc.compiler.calling import Batch, LossFunction, Returning, loss_of
from dscc.compiler.collector import uncollected
from dscc.compiler.counts import count_integers
from dscc.compiler.dataflow import is_opaque, remove_dead
from dscc.compiler.device_kernels import loaded_packages, named_packages
from dscc.compiler.effects import read_before_writing, refusing_seeds, run_watched
from dscc.compiler.emptiness import ALTERNATING, EMPTY, FULL, SkipsMore, TestsEmptiness
from dscc.compiler.enclosing import lift_modes
from dscc.compiler.frames import user_line
from dscc.compiler.ir import ROWS, Info, Stored, Trace, annotate, info
from dscc.compiler.opaque import Leaks, try_function
from dscc.compiler.outputs import record_outputs
from dscc.compiler.outside import Outside
from dscc.compiler.portable import Run, device_use
from dscc.compiler.recorder import Recorder
from dscc.compiler.references import References
from dscc.compiler.rehearsal import rehearse
from dscc.compiler.sizes import named_trace
from dscc.compiler.skeleton import weightless_copy
from dscc.compiler.snapshot import Snapshot
from dscc.compiler.storage import require_apart
from dscc.compiler.watch import Watch
from dscc.runtime.block import Block
from dscc.runtime.device import local_device
from dscc.runtime.device_kernels import Kernel
from dscc.runtime.errors import DsccError
from dscc.runtime.expert_parallel import OwnDispatch

_UNTRACEABLE = (Untraceable, *fake.DATA_DEPENDENT)
_WAY_OUT = "use torch.where or clamp(min=1), keep state in buffers, and move checks or logging into a submodule"
_IF_IT_RAISES = "check that it runs on the example in plain PyTorch; TorchScript and autograd.grad cannot be traced"


@uncollected()
def capture(
    model: nn.Module,
    example: Batch,
    *,
    loss: LossFunction | None,
    dtype: torch.dtype,
    device: str | None = None,
    fp32: frozenset[str] = frozenset(),
) -> tuple[Trace, Trace]:
    """The graphs for training and for evaluation, with every size of `example` above 1 left free.

    They are the model on a type of `device`: by default this machine's, or a GPU if the model runs nowhere else. The
    model is as it was afterwards. Its parameters are traced in `dtype`, but for those that `fp32` names.
    """
    require_apart(model)
    if model._backward_hooks or model._backward_pre_hooks:
        raise DsccError(
            f"{type(model).__name__} has a backward hook", "put it on a submodule, which then runs its own code"
        )
    target = device or local_device().type
    try:
        return _capture_conceding(model, example, loss, dtype, _Attempt(target, fp32, any_error=target == "cuda"))
    except DsccError as refusal:
        raised = refusal.__cause__ is not None and not isinstance(refusal.__cause__, _UNTRACEABLE)
        if raised and device is None and target == "cpu":
            with suppress(DsccError):
                return _capture_conceding(model, example, loss, dtype, _Attempt("cuda", fp32))
        raise


def _capture_conceding(
    model: nn.Module, example: Batch, loss: LossFunction | None, dtype: torch.dtype, attempt: "_Attempt"
) -> tuple[Trace, Trace]:
    attempt.opaque = {path: layer.remark for path, layer in sealed_layers(model).items()}
    while True:
        try:
            return _capture_with(model, example, loss, dtype, attempt)
        except DsccError:
            raise
        except Exception as error:
            if not attempt.concede(model, error):
                raise _explain(attempt.cause, model) from attempt.cause


def sealed_layers(model: nn.Module) -> dict[str, OwnDispatch]:
    """The routed layers whose own code must run."""
    return {path: module for path, module in model.named_modules() if isinstance(module, OwnDispatch)}


class _Selections(Enum):
    """What capture does about a model's tests for an empty selection."""

    UNTESTED = auto()
    ANSWERED = auto()
    UNSOUND = auto()
    """Answering them has changed more than the work on that selection."""


@dataclass
class _Attempt:
    """What capture has given up so far."""

    device: str
    fp32: frozenset[str]
    any_error: bool = False
    """Whether a module that raises may run its own code. A CUDA kernel refuses fake tensors in its own way."""
    opaque: dict[str, str] = field(default_factory=dict)
    """The modules that run their own code, each with the note that says why."""
    unroll: bool = False
    fix_sizes: bool = False
    selections: _Selections = _Selections.UNTESTED
    cause: Exception = field(default_factory=Exception)
    """The model's own failure, rather than that of a way round it."""

    def concede(self, model: nn.Module, error: Exception) -> bool:
        """Give up the least that may get past `error`. False if nothing is left to give."""
        if isinstance(error, TestsEmptiness) and self.selections is _Selections.UNTESTED:
            self.selections = _Selections.ANSWERED
            return True
        if self.selections is _Selections.ANSWERED and isinstance(error, SkipsMore):
            self.selections = _Selections.UNSOUND
            return True
        if not isinstance(error, Leaks):
            self.cause = error
        if isinstance(error, Leaks) and isinstance(self.cause, LoopOverSize):
            self.opaque, self.unroll = {}, True
            return True
        if isinstance(error, _UNTRACEABLE):
            return self._make_opaque(model, error)
        if not self.fix_sizes and "Sym" in str(error):  # A library such as NumPy takes no symbolic size.
            self.fix_sizes = True
            return True
        return self.any_error and self._make_opaque(model, error)

    def _make_opaque(self, model: nn.Module, error: Exception) -> bool:
        """Choose the innermost module that is not opaque yet, with all others of its class."""
        paths = [call.path for call in getattr(error, "scope", ()) if call.path not in self.opaque]
        if not paths:
            return False
        kind = type(model.get_submodule(paths[-1]))
        alike = [path for path, module in model.named_modules() if path and type(module) is kind]
        if kind.__module__.startswith("torch."):
            # Such a class, as Sequential, says nothing of what its instances hold. The place in a layer does.
            alike = [path for path in alike if _in_any_layer(path) == _in_any_layer(paths[-1])] + paths[-1:]
        where = (user_line(self.cause) or "in torch").partition("   ")[0]
        note = f"{kind.__name__} runs its own code on whole tensors: {_cause(self.cause)} ({where})"
        self.opaque.update(dict.fromkeys(alike, note))
        return True


def _in_any_layer(path: str) -> str:
    """Without the number of the first list that it is inside."""
    return re.sub(r"(^|\.)[0-9]+\.", r"\1*.", path, count=1)


def _capture_with(
    model: nn.Module, example: Batch, loss: LossFunction | None, dtype: torch.dtype, attempt: _Attempt
) -> tuple[Trace, Trace]:
    world, opaque = fake.FakeWorld(), {path: weightless_copy(model.get_submodule(path)) for path in attempt.opaque}
    shapes, sizes = _free_shapes(world, example, only_rows=attempt.fix_sizes)
    # Code for calls is compiled on a rank, inside the caller's autocast, and is never saved.
    for_calls = isinstance(loss, Returning)
    autocast = autocast_on(attempt.device) if for_calls else None
    references = References(model.modules(), [loss.loss if isinstance(loss, Returning) else loss])

    users_loss = loss.loss if isinstance(loss, Returning) else loss
    traced_modules = (x for path, x in model.named_modules() if not any(f"{path}.".startswith(f"{y}.") for y in opaque))
    outside, names_read, written = Outside(traced_modules, [users_loss]), set[str](), set[str]()
    modes = [(module, module.training) for module in model.modules()] if model.training else []
    # For calls, the caller's mode counts. Otherwise evaluation makes no gradients.
    callers_grad = torch.is_grad_enabled() if for_calls else None

    @contextmanager
    def session(device: str, answers: Sequence[bool]) -> Iterator[tuple[Recorder, Callable[[bool], Node]]]:
        """A recorder, and what records a run in training or evaluation. The model is as it was afterwards."""
        recorder, before = Recorder(world, dtype, device, answers), Snapshot(model, outside.bindings)
        if device == local_device().type == "cuda":
            recorder.try_on_gpu = partial(try_function, recorder)
        batch = {key: recorder.add_input(key, shapes[key], tensor.dtype) for key, tensor in example.items()}
        blocks = Blocks(recorder, opaque, unroll=attempt.unroll)

        def forward() -> Tensor:
            if isinstance(loss, Returning):
                return record_outputs(recorder, model, batch, loss)
            return loss_of(model, batch, loss)

        def run(training: bool) -> Node:
            if model.training != training or not modes:
                model.train(training)
                for module, mode in modes if training else ():  # Some parts may be kept in evaluation.
                    module.training = mode
            recorder.questions.has_gradients = training if callers_grad is None else callers_grad
            state, flags = Snapshot(model, outside.bindings), [x.requires_grad for x in model.parameters()]
            result = run_watched(recorder, state, forward)
            written.update(change.name for change in state.changes())
            written.update(["an iterator"] * state.has_unreadable)
            if flags != [x.requires_grad for x in model.parameters()]:
                raise DsccError("forward leaves a parameter frozen or unfrozen", "set requires_grad before compiling")
            return result

        try:
            _lend_fakes(recorder, model, attempt.fp32)
            # Where a kernel only makes the model faster, the other device's run has the slow form.
            recording = recorder.recording(references, kernels=device == attempt.device, autocast=autocast)
            with refusing_seeds(recorder), blocks.following(model), torch.enable_grad(), recording:
                blocks.names_read = names_read
                yield recorder, run
        finally:
            before.restore()

    def record(device: str, training: bool, answers: Sequence[bool]) -> Recorder:
        with session(device, answers) as (recorder, run):
            annotate(recorder.graph.output(run(training)), Info())
        return recorder

    def trace(device: str, *, training: bool) -> Run:
        answered = attempt.selections is _Selections.ANSWERED
        recorder = record(device, training, FULL if answered else ())
        for other in (record(device, training, answers) for answers in (EMPTY, ALTERNATING) if answered):
            recorder.emptiness.require_harmless(recorder.graph, other.emptiness, other.graph)
        count_integers(recorder.graph)
        remove_dead(recorder.graph)
        lift_modes(recorder.graph)
        read_before_writing(recorder.graph)
        traced = named_trace(recorder, sizes, type(model).__name__, training=training)
        for node in filter(is_opaque, traced.graph.nodes):
            if node.target is Block.call_original:
                traced.note(attempt.opaque[info(node).path])
            elif not issubclass(node.target.function, Kernel):
                traced.note(f"{node.target.__name__} stays one op, as it has its own backward ({info(node).line})")
        return Run(traced, recorder)

    def both_modes(device: str) -> tuple[Run, Run]:
        return trace(device, training=True), trace(device, training=False)

    training, evaluation = runs = both_modes(attempt.device)
    if written or outside.may_vary:
        with session(attempt.device, FULL if attempt.selections is _Selections.ANSWERED else ()) as (recorder, run):
            rehearse(recorder, model, outside, names_read, run)
    training.trace.watch = Watch(model, outside.bindings, names_read, written)
    spared = named_packages(references) - (loaded_packages() if attempt.device == "cuda" else set())
    use = replace(device_use(runs, None if for_calls else both_modes), spared=tuple(sorted(spared)))
    training.trace.device = evaluation.trace.device = use
    return training.trace, evaluation.trace


def _cause(error: Exception) -> str:
    if isinstance(error, fake.DATA_DEPENDENT):
        return "forward branches on a tensor's value"
    return (
        str(error) if isinstance(error, Untraceable) else f"on tensors without memory it raises {type(error).__name__}"
    )


def _free_shapes(
    world: fake.FakeWorld, example: Batch, *, only_rows: bool
) -> tuple[dict[str, list[Any]], dict[sympy.Symbol, tuple[str, int]]]:
    """Equal sizes on one axis share a symbol. Returns the shapes, and each symbol's name and example value."""
    free: dict[tuple[int, int], Any] = {}
    named: dict[sympy.Symbol, tuple[str, int]] = {}
    one_row = all(tensor.shape[:1] in ((), (1,)) for tensor in example.values())
    for axis, size in dict.fromkeys(item for tensor in example.values() for item in enumerate(tensor.shape)):
        stem = (ROWS, "length")[axis] if axis < 2 else f"size{axis}"
        earlier = sum(other == axis for other, _ in free)
        if (size > 1 and not (axis and only_rows)) or (axis == 0 and one_row):
            name = f"{stem}_{earlier}" if earlier else stem
            free[axis, size] = world.free_size(name, size)
            named[fake.expression(free[axis, size])] = name, size
    shapes = {key: [free.get(item, item[1]) for item in enumerate(tensor.shape)] for key, tensor in example.items()}
    return shapes, named


def _lend_fakes(recorder: Recorder, model: nn.Module, fp32: frozenset[str]) -> None:
    """Put a fake tensor in the place of each parameter and buffer."""
    places: dict[Tensor, list[tuple[str, nn.Module, str]]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                places.setdefault(tensor, []).append((f"{path}.{name}".lstrip("."), module, name))
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                recorder.attributes.setdefault(id(value), f"{path}.{name}".lstrip("."))
    for real, uses in places.items():
        names, (_, module, name) = tuple(use[0] for use in uses), uses[0]
        if nn.parameter.is_lazy(real):
            raise DsccError(f"{names[0]} has no shape yet", "run the model once, so that its lazy modules are built")
        if real._backward_hooks or real._post_accumulate_grad_hooks:
            raise Untraceable(f"{names[0]} has a hook on its gradient")
        if name in module._parameters:
            floating = torch.float32 if names[0] in fp32 else recorder.dtype
            dtype = floating if real.is_floating_point() else real.dtype
            stored = Stored(names, tuple(real.shape), dtype, parameter=True, trainable=real.requires_grad)
        else:
            persistent = name not in module._non_persistent_buffers_set
            stored = Stored(names, tuple(real.shape), real.dtype, persistent=persistent, value=real.detach())
        tensor = recorder.add_stored(stored, real, Owner.OUTSIDE if stored.parameter else Owner.BUFFER)
        for _, module, name in uses:
            holder: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
            holder[name] = tensor


def _explain(error: Exception, model: nn.Module) -> DsccError:
    where = next((call.path for call in reversed(getattr(error, "scope", ()))), type(model).__name__)
    if isinstance(error, _UNTRACEABLE):
        return DsccError(f"cannot trace {where}: {_cause(error)}", user_line(error), _WAY_OUT)
    message = f"{where} raised {type(error).__name__} while it was traced: {str(error).strip()[:500]}"
    return DsccError(message, user_line(error), _IF_IT_RAISES)

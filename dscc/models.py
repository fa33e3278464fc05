"""What leads from a program back to its model: to the weights, and to compiling it again."""

import importlib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from dscc.compiler.capture.calling import LossFunction, Returning
from dscc.compiler.capture.devices.questions import overheard
from dscc.compiler.capture.example import infer_example
from dscc.compiler.capture.state.watch import Watch
from dscc.compiler.deferred.skeleton import seeded, weightless_copy
from dscc.compiler.deferred.stored import stored_tensors
from dscc.compiler.ir.frames import blamed
from dscc.compiler.loading.lora import with_lora
from dscc.compiler.loading.source import ModelLike, ModelSource, open_model
from dscc.compiler.loading.weights import read_weights, weights_of
from dscc.runtime.engine.program import Program
from dscc.runtime.program.compiled import CompiledProgram, Weights, example_like, tensors_of
from dscc.runtime.program.device import TRACED_TYPES
from dscc.runtime.program.folder import WEIGHTS, is_program, read_tensors
from dscc.runtime.rank.weights import require_place_for
from dscc.runtime.spec.dtypes import FULL_NAMES, full_name
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.init import Init
from dscc.runtime.spec.manifest.definitions import digest_of
from dscc.runtime.spec.manifest.device_use import Answer, DeviceUse
from dscc.runtime.spec.manifest.manifest import Manifest
from dscc.runtime.spec.manifest.origin import Origin
from dscc.runtime.spec.plan import Plan
from dscc.runtime.tensors.dtypes import dtype_of
from dscc.schedules.graphs import graph_texts
from dscc.schedules.package import Package, package
from dscc.schedules.pass_manager import Options, Placement
from dscc.schedules.schedule import History, Schedule
from dscc.schedules.steps import Step, step_of
from dscc.schedules.traced import Traced

_BUILT_WITH = WeakKeyDictionary[nn.Module, tuple[Answer, ...]]()
"""What each model's file and constructor were told of this machine's GPUs."""


def open_source(
    model: ModelLike,
    args: Mapping[str, Any] | None,
    lora: Mapping[str, Any] | None = None,
    recorded: Origin | None = None,
) -> ModelSource:
    """`recorded` is the origin of the run that is to go on, whose hub commits then hold."""
    return _opened(partial(_open_base, model, args, recorded), lora)


def _opened(open_base: Callable[[], ModelSource], lora: Mapping[str, Any] | None) -> ModelSource:
    with overheard() as answers:
        source = open_base()
        source = source if lora is None else with_lora(source, lora)
    _BUILT_WITH[source.module] = tuple(dict.fromkeys(answers))
    return source


def _open_base(model: ModelLike, args: Mapping[str, Any] | None, recorded: Origin | None) -> ModelSource:
    if isinstance(model, str | os.PathLike) and is_program(model):
        raise DsccError(f"{model} is compiled already", "read it with dscc.load, or give the model that it came from")
    source = open_model(model, args, recorded)
    if inspect.isfunction(model) and model.__globals__.get(model.__qualname__) is model:
        # A saved program can find a top-level builder again through its file.
        file = Path(inspect.getfile(model)).resolve()
        with suppress(OSError, DsccError):
            origin = builder_origin(f"{file}:{model.__qualname__}", args or {})
            return replace(source, origin=replace(origin, commits=dict(source.commits), derives=True))
    return source


def builder_origin(model: str, args: Mapping[str, Any]) -> Origin:
    return Origin.of(model, args, [b"a function", Path(model.rpartition(":")[0]).read_bytes()])


def example_of(source: ModelSource) -> dict[str, Tensor]:
    with blamed("make the example batch"), seeded(0):
        return tensors_of(source.example() if source.example else infer_example(source.module))


def schedule_of(
    source: ModelSource,
    example: Mapping[str, Any] | None,
    loss: LossFunction | None,
    dtype: torch.dtype | str | None,
    device: str | None = None,
) -> Schedule:
    """The model traced, with the steps of its file's own `schedule`."""
    if loss is not None and (not callable(loss) or type(loss).__module__ == "torch.nn.modules.loss"):
        raise DsccError("loss must be a function of the model's output and the batch", "write loss(output, batch)")
    if device not in (None, *TRACED_TYPES):
        raise DsccError(f"dscc does not trace for the device {device!r}", 'pass "cpu" or "cuda" as device')
    batch = example_of(source) if example is None else tensors_of(example)
    if all(value.shape[:1] == (1,) for value in batch.values()):  # A size of 1 would be taken as fixed.
        batch = {key: value.expand(2, *value.shape[1:]) for key, value in batch.items()}
    return _scheduled(source, batch, loss or source.loss, _training_dtype(source.module, dtype), device)


def retraced(schedule: Schedule, example: Mapping[str, Tensor]) -> Schedule:
    """The same schedule, traced for another example."""
    history, traced = schedule.history, schedule.traced
    steps = history.steps[history.from_file :]
    again = _scheduled(history.original, example, traced.loss, traced.dtype, traced.device, steps)
    return replace(again, tuning=schedule.tuning)


def _scheduled(
    source: ModelSource,
    example: Mapping[str, Tensor],
    loss: LossFunction | None,
    dtype: torch.dtype,
    device: str | None,
    steps: Iterable[Step] = (),
) -> Schedule:
    history = History(source, Traced.of(source, example, loss, dtype, device))
    schedule = Schedule(history)
    if source.schedule:
        with blamed("apply the file's schedule"):
            source.schedule(schedule)
    history.from_file = len(history.steps)
    for step in steps:
        schedule.apply(step)
    return schedule


def _training_dtype(module: nn.Module, asked: torch.dtype | str | None) -> torch.dtype:
    floats = [parameter for parameter in module.parameters() if parameter.is_floating_point()]
    if not floats:
        raise DsccError(f"{type(module).__name__} has no parameters to train")
    name = full_name(asked or max(floats, key=Tensor.numel).dtype)
    if name not in FULL_NAMES.values():
        raise DsccError(f"dscc does not train in {name}", f"pass one of {', '.join(FULL_NAMES)} as dtype")
    return dtype_of(name)


class _TakesWeights:
    @staticmethod
    def given(program: CompiledProgram, weights: Weights, seed: int, init: Init = Init.SERIAL) -> Mapping[str, Tensor]:
        """`weights` by the program's names. Those of a LoRA program's base model get new adapters."""
        if not isinstance(weights, Mapping | str | os.PathLike):
            raise DsccError(f"weights is a state dict, a folder or a hub name, not a {type(weights).__name__}")
        state = read_weights(weights, seed, init) if isinstance(weights, str | os.PathLike) else weights
        model, origin = model_of(program), program.manifest.recipe.origin
        if any(layout.name in state for layout in program.manifest.parameters):
            layouts = program.manifest.parameters, program.manifest.buffers
            require_place_for(state, *({name for x in kind for name in x.names} for kind in layouts))
            return state
        if isinstance(model, SavedModel) and (origin is None or origin.lora is None):
            return state
        adapt = model.original_source.adapt
        return weights_of(partial(adapt, state), seed, init) if adapt else state


@dataclass(frozen=True)
class LiveModel(_TakesWeights):
    """The model of a program that this process compiled."""

    source: ModelSource
    loss: LossFunction | None
    originals: Mapping[str, Any] = field(default_factory=dict)
    steps: Sequence[Step] = ()
    """Those after the steps of the model's file."""
    unchanged: ModelSource | None = None
    """The model before its modules were replaced, if any were."""
    watch: Watch | None = field(default=None, compare=False)
    """None for a model that is out of the user's reach."""

    @classmethod
    def compile(cls, schedule: Schedule, plan: Plan, *, derive: bool, placement: Placement | None = None) -> Program:
        return cls.program(schedule, package(schedule, plan, derive=derive, placement=placement))

    @classmethod
    def program(cls, schedule: Schedule, built: Package) -> Program:
        history, source = schedule.history, schedule.traced.source
        unchanged = None if source is history.original else history.original
        model = cls(source, schedule.traced.loss, built.originals, history.steps[history.from_file :], unchanged)
        if (origin := history.original.origin) is None or ".py:" in origin.model:
            model = replace(model, watch=schedule.traced.watch)
        use, answers = built.manifest.device, _BUILT_WITH.get(history.original.module, ())
        manifest = replace(built.manifest, device=use and use.joined(DeviceUse(answers=answers)))
        return Program(manifest, built.sources, built.buffers, model)

    @property
    def original_source(self) -> ModelSource:
        return self.unchanged or self.source

    def schedule(self, example: Mapping[str, Tensor], dtype: str, device: str | None = None) -> Schedule:
        return _scheduled(self.original_source, example, self.loss, dtype_of(dtype), device, self.steps)

    def weights(self, seed: int, init: Init = Init.SERIAL) -> Mapping[str, Tensor]:
        return weights_of(self.source.materialize, seed, init)

    def require_unchanged(self, check: Callable[[list[str]], None]) -> None:
        if self.watch and (changes := self.watch.changes()):
            check(changes)
            self.watch.renew()

    def weights_to_save(self) -> Mapping[str, Tensor] | None:
        module = self.source.module
        if self.source.origin or any(parameter.is_meta for parameter in module.parameters()):
            return None
        return {**dict(module.named_parameters()), **dict(module.named_buffers())}

    def original(self, qualified_name: str) -> Any:
        return self.originals[qualified_name]

    def module(self, path: str) -> nn.Module:
        return weightless_copy(self.source.module.get_submodule(path))

    def compile_again(self, manifest: Manifest, example: Mapping[str, Tensor], dtype: str) -> Program:
        schedule = self._schedule_like(manifest, example, dtype, manifest.device_type)
        return self.compile(schedule, manifest.plan, derive=manifest.recipe.derive, placement=_placement_of(manifest))

    def compile_for_device(self, manifest: Manifest, device: str) -> Program:
        schedule = self._schedule_like(manifest, example_like(manifest.training[0]), manifest.dtype, device)
        return self.compile(schedule, manifest.plan, derive=manifest.recipe.derive)

    def compile_for_calls(self, manifest: Manifest, example: Mapping[str, Tensor], keep_logits: bool) -> Program:
        return replace(self, loss=Returning(self.loss, keep_logits)).compile_again(manifest, example, manifest.dtype)

    def graphs(self, manifest: Manifest) -> dict[str, str]:
        code = manifest.training[0]
        if code.digest is None:
            raise DsccError("an earlier dscc compiled it", "compile the model again")
        schedule = self._schedule_like(manifest, example_like(code), manifest.dtype, manifest.device_type)
        options = Options(manifest.recipe.derive, _placement_of(manifest))
        texts, source = graph_texts(schedule, manifest.plan, options)
        if digest_of(source) != code.digest:
            raise DsccError(
                "compiling it again gives other code, so the model or dscc has changed since", "compile the model again"
            )
        return texts

    def _schedule_like(self, manifest: Manifest, example: Mapping[str, Tensor], dtype: str, device: str) -> Schedule:
        """In the program's own dtype, each parameter has the dtype that it has there."""
        keeps_fp32 = dtype != manifest.dtype or any(layout.dtype == "float32" for layout in manifest.parameters)
        source = replace(self.original_source, keeps_fp32=keeps_fp32)
        schedule = _scheduled(source, example, self.loss, dtype_of(dtype), device, self.steps)
        is_of_format_1 = manifest.recipe.rewrites_graph is None
        return replace(schedule, tuning=manifest.recipe.tuning, by_cost=not is_of_format_1)


def _placement_of(manifest: Manifest) -> Placement:
    layouts = (*manifest.parameters, *manifest.buffers)
    assignments = {layout.name: (layout.dim, layout.assignment) for layout in layouts if layout.assignment}
    return Placement(manifest.recipe.cuts, assignments)


@dataclass(frozen=True)
class SavedModel(_TakesWeights):
    """The model of a program that was read from a folder. It is opened only when something needs it."""

    folder: Path
    manifest: Manifest

    @cached_property
    def source(self) -> ModelSource:
        if not self.manifest.recipe.replaces:
            return self.original_source
        return self.schedule(example_like(self.manifest.training[0]), self.manifest.dtype).traced.source

    @cached_property
    def original_source(self) -> ModelSource:
        origin = self.manifest.recipe.origin
        if origin is None:
            raise DsccError(
                f"{self.folder} was compiled from a Python object, so its model cannot be built again",
                "compile from a file or a transformers name; for weights, pass weights= to initialize",
            )
        return _opened(partial(self._open_base, origin), origin.lora)

    def _open_base(self, origin: Origin) -> ModelSource:
        source, base = open_model(origin.model, origin.args, origin), replace(origin, lora=None)
        if ".py:" in origin.model and base == builder_origin(origin.model, origin.args):
            # The file's hooks had no part in it.
            source = ModelSource(
                source.module, source.materialize, base, tokenizer=source.tokenizer, commit=source.commit
            )
        # Format 1 had credentials in its fingerprint, which therefore says nothing now.
        is_comparable = origin.derives or origin.public().args == origin.args
        if is_comparable and source.origin != base:
            raise DsccError(f"{origin.model} has changed since {self.folder} was compiled", "compile it again")
        return source

    def weights(self, seed: int, init: Init = Init.SERIAL) -> Mapping[str, Tensor]:
        file = self.folder / WEIGHTS
        return stored_tensors([file]) if file.is_file() else weights_of(self.source.materialize, seed, init)

    def require_unchanged(self, check: Callable[[list[str]], None]) -> None:
        """The user has no module of this model to change."""

    def weights_to_save(self) -> Mapping[str, Tensor] | None:
        return read_tensors(self.folder / WEIGHTS) if (self.folder / WEIGHTS).is_file() else None

    def original(self, qualified_name: str) -> Any:
        module, _, name = qualified_name.partition(":")
        if self.manifest.recipe.origin:
            _ = self.original_source  # Running the model's file is what defines its classes.
        with blamed(f"find {name}, which the program calls", "define it at the top level of the model's file"):
            return reduce(getattr, name.split("."), importlib.import_module(module))

    def module(self, path: str) -> nn.Module:
        return weightless_copy(self.source.module.get_submodule(path))

    def schedule(self, example: Mapping[str, Tensor], dtype: str, device: str | None = None) -> Schedule:
        return self._live().schedule(example, dtype, device or self.manifest.device_type)

    def compile_for_device(self, manifest: Manifest, device: str) -> Program:
        return self._live().compile_for_device(manifest, device)

    def compile_again(self, manifest: Manifest, example: Mapping[str, Tensor], dtype: str) -> Program:
        return self._live().compile_again(manifest, example, dtype)

    def compile_for_calls(self, manifest: Manifest, example: Mapping[str, Tensor], keep_logits: bool) -> Program:
        return self._live().compile_for_calls(manifest, example, keep_logits)

    def graphs(self, manifest: Manifest) -> dict[str, str]:
        return self._live().graphs(manifest)

    def _live(self) -> LiveModel:
        source, steps = self.original_source, self.manifest.recipe.steps
        if steps is None:
            raise DsccError(
                "its loss or a step of its schedule was a Python object, which a saved program lacks",
                "define loss() and schedule() in the model's file",
            )
        return LiveModel(source, source.loss, steps=[step_of(step) for step in steps])


def model_of(program: CompiledProgram) -> LiveModel | SavedModel:
    assert isinstance(program.model, LiveModel | SavedModel)
    return program.model


def source_of(program: Program) -> ModelSource:
    """The model as the user gave it."""
    return model_of(program).original_source

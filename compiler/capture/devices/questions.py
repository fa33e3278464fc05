"""Answers what a model asks of `torch.cuda`, as the device that it is traced for would."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial, wraps
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, cast

import torch

from dscc.compiler.capture.tensors.references import References
from dscc.compiler.ir.frames import cite_line, is_installed, is_library_file
from dscc.compiler.ir.graph import Line
from dscc.runtime.program.device import ask
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.device_use import Answer
from dscc.runtime.system.patches import caller, current, patched, patched_value

GPU = torch.device("cuda", 0)
"""Where a model seems to be. Every rank must compute what one process would."""
_PROPERTIES = "get_device_properties"
_ASSUMED = {
    "device_count": 1,
    "is_bf16_supported": True,
    "get_device_capability": (9, 0),
    "get_device_name": "NVIDIA H100 80GB HBM3",
    f"{_PROPERTIES}.name": "NVIDIA H100 80GB HBM3",
    f"{_PROPERTIES}.major": 9,
    f"{_PROPERTIES}.minor": 0,
    f"{_PROPERTIES}.total_memory": 80 * 2**30,
    f"{_PROPERTIES}.multi_processor_count": 132,
    f"{_PROPERTIES}.memory_clock_rate": 2_619_000,
    f"{_PROPERTIES}.memory_bus_width": 5120,
}
"""For a machine without a GPU. A rank whose own says otherwise compiles again."""
_OF_THE_HARDWARE = tuple(dict.fromkeys(question.partition(".")[0] for question in _ASSUMED))
_WITHOUT_EFFECT = ("synchronize", "empty_cache")
# Their questions choose among ops that `canonical` writes alike.
_INDIFFERENT = ("transformers.integrations.moe",)
_TENSOR_CLASSES = [f"{kind}Tensor" for kind in ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Bool")]
_ASKED_FOR = "dscc_enabled"
"""The attribute in which an autocast region keeps the `enabled` that it was made with."""


class Questions:
    """One run's."""

    def __init__(self, device: str) -> None:
        self.device, self.has_gpu = device, torch.cuda.device_count() > 0
        self.last: Line | None = None
        """Where the model last did something that may depend on the device."""
        self.answers: dict[str, Answer] = {}
        self.has_gradients = True
        """Whether the code will run with autograd on. A trace always does, to see where the model turns it off."""
        self.asked_of_gradients = False
        self._truthful = True

    def note(self, frame: FrameType | None) -> None:
        while frame and is_library_file(frame.f_code.co_filename):
            frame = frame.f_back
        self.last = Line(frame.f_code.co_filename, frame.f_lineno) if frame else self.last

    def truthfully(self) -> AbstractContextManager[None]:
        """A context in which questions get true answers, for code that really runs on the GPU."""
        return self._being_truthful(True)

    @contextmanager
    def _being_truthful(self, truthful: bool) -> Iterator[None]:
        before, self._truthful = self._truthful, truthful
        try:
            yield
        finally:
            self._truthful = before

    @contextmanager
    def answering(self, references: References) -> Iterator[None]:
        """Answers this thread's questions."""
        functions = {place: self._for_the_model(current(*place), answer) for place, answer in self._answers().items()}
        with ExitStack() as patches:
            patches.enter_context(references.patching(functions))
            patches.enter_context(_remembering_enabled())
            patches.enter_context(patched(torch.autocast, "__enter__", self._entering(torch.autocast.__enter__)))
            for name in _TENSOR_CLASSES:
                patches.enter_context(patched_value(torch.cuda, name, self._tensor_class(name)))
            if self.device == "cuda" and not self.has_gpu:  # For `with torch.cuda.device(...)`.
                patches.enter_context(patched(torch.cuda, "_exchange_device", int))
                patches.enter_context(patched(torch.cuda, "_maybe_exchange_device", int))
            patches.enter_context(self._being_truthful(False))
            yield

    def _answers(self) -> dict[tuple[ModuleType, str], Callable[[FrameType], Any]]:
        """For each of torch's functions, what answers a call from a frame."""
        on_gpu = self.device == "cuda"
        fixed: dict[tuple[ModuleType, str], Any] = {
            (torch.cuda, "is_available"): on_gpu,
            (torch.accelerator, "is_available"): on_gpu,
            (torch.accelerator, "current_accelerator"): torch.device("cuda") if on_gpu else None,
            (torch.backends.cudnn, "is_available"): on_gpu,
            (torch.backends.cuda, "is_built"): on_gpu,
            (torch.cuda, "is_current_stream_capturing"): False,
            **{(torch.cuda, name): None for name in _WITHOUT_EFFECT},
        }
        if on_gpu:
            fixed |= {(torch.cuda, "current_device"): GPU.index}
        else:
            fixed |= {(torch.cuda, "device_count"): 0, (torch.cuda, "is_bf16_supported"): False}
            fixed |= {(torch.accelerator, "device_count"): 0}
        answers: dict[tuple[ModuleType, str], Callable[[FrameType], Any]] = {
            (torch.cuda, name): partial(self._of_the_hardware, name) for name in _OF_THE_HARDWARE
        }
        answers[torch.accelerator, "device_count"] = answers[torch.cuda, "device_count"]
        answers[torch, "is_grad_enabled"] = partial(self._is_grad_enabled, current(torch, "is_grad_enabled"))
        return answers | {place: partial(self._fixed, answer) for place, answer in fixed.items()}

    def _for_the_model(self, real: Callable[..., Any], answer: Callable[[FrameType], Any]) -> Callable[..., Any]:
        """torch's own code, and a module that is being imported, get the truth."""

        def function(*args: Any, **kwargs: Any) -> Any:
            frame = caller()
            if self._truthful or is_library_file(frame.f_code.co_filename) or frame.f_code.co_name == "<module>":
                return real(*args, **kwargs)
            return answer(frame)

        return function

    def _tensor_class(self, name: str) -> type:
        """For `isinstance(x, torch.cuda.FloatTensor)`, which torch answers without asking the tensor."""
        real = getattr(torch.cuda, name)

        def is_instance(_: type, value: object) -> bool:
            self.note(sys._getframe(1))
            return isinstance(value, real) or (self.device == "cuda" and isinstance(value, getattr(torch, name)))

        kind = type("TensorClass", (type,), {"__instancecheck__": is_instance, "__call__": staticmethod(real)})
        return cast(type, kind(name, (), {"__module__": "torch.cuda"}))

    def _is_grad_enabled(self, real: Callable[[], bool], _: FrameType) -> bool:
        self.asked_of_gradients = True
        return self.has_gradients and real()

    def _fixed(self, answer: Any, frame: FrameType) -> Any:
        self.note(frame)
        return answer

    def _of_the_hardware(self, question: str, frame: FrameType) -> Any:
        self.note(frame)
        if self.device != "cuda":
            raise RuntimeError("a CPU has no properties of a GPU")
        if question == _PROPERTIES:
            return _Properties(self._of_the_hardware)
        answer = _ASSUMED.get(question)
        if self.has_gpu:
            with suppress(AttributeError):  # Not every build of torch reports every property.
                answer = ask(question)
        if answer is None:
            raise DsccError(
                f"this machine cannot answer torch.cuda.{question}", _cited(frame), "compile on the GPU's machine"
            )
        if frame.f_globals.get("__name__") not in _INDIFFERENT:
            self.answers.setdefault(question, Answer(question, repr(answer), _cited(frame)))
        return answer

    def _entering(self, enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def entered(region: Any) -> Any:
            frame = sys._getframe(1)
            self.note(frame)
            if is_library_file(frame.f_code.co_filename) and (code := _decorated(frame)):
                self.last = Line(code.co_filename, code.co_firstlineno)
            enabled = region.device == self.device == "cuda" and self._is_wanted(region)
            result = enter(region)
            if region.device == "cuda":
                torch.set_autocast_enabled("cuda", enabled)
            return result

        return entered

    def _is_wanted(self, region: Any) -> bool:
        """On a machine without a GPU, `torch.autocast("cuda")` forgets whether it was to be enabled."""
        if _ASKED_FOR not in vars(region) and not (region._enabled or self.has_gpu):
            raise DsccError(
                'this autocast("cuda") was made on a machine without a GPU, where torch switches it off',
                cite_line(self.last.file, self.last.number) if self.last else None,
                "give the model as a file, or compile on the GPU's machine",
            )
        return bool(vars(region).get(_ASKED_FOR, region._enabled))


class _Properties:
    def __init__(self, answer: Callable[[str, FrameType], Any]) -> None:
        self._answer = answer

    def __getattr__(self, name: str) -> Any:
        return self._answer(f"{_PROPERTIES}.{name}", sys._getframe(1))


@contextmanager
def overheard() -> Iterator[list[Answer]]:
    """What this machine tells a model's own file or constructor. Another machine may build another model."""
    answers: list[Answer] = []

    def listening(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            answer, frame = real(*args, **kwargs), caller()
            file = frame.f_code.co_filename
            if not (is_library_file(file) or is_installed(Path(file))):
                question, told = (f"{name}.name", answer.name) if name == _PROPERTIES else (name, answer)
                answers.append(Answer(question, repr(told), _cited(frame), building=True))
            return answer

        return function

    with ExitStack() as patches:
        for name in ("is_available", *_OF_THE_HARDWARE):
            patches.enter_context(patched(torch.cuda, name, listening(name, current(torch.cuda, name))))
        patches.enter_context(_remembering_enabled())
        yield answers


@contextmanager
def _remembering_enabled() -> Iterator[None]:
    construct = torch.autocast.__init__

    @wraps(construct)
    def constructed(
        region: Any, device_type: str, dtype: Any = None, enabled: bool = True, *more: Any, **options: Any
    ) -> None:
        with warnings.catch_warnings(action="ignore") if device_type == "cuda" else nullcontext():
            construct(region, device_type, dtype, enabled, *more, **options)
        vars(region)[_ASKED_FOR] = enabled

    with patched(torch.autocast, "__init__", constructed):
        yield


def _decorated(frame: FrameType) -> Any:
    """The code that autocast wraps, if `frame` is its decorator's."""
    return getattr(frame.f_locals.get("func"), "__code__", None)


def _cited(frame: FrameType) -> str:
    return cite_line(frame.f_code.co_filename, frame.f_lineno)

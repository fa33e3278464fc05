"""A function that loops over a size of the batch, as a recurrence does, stays one node that calls its own code.

The module around it is traced as usual. The function is unrolled apart, at two short lengths and with a symbol for each
dim of each argument. That gives its results' sizes, and a graph from which sharding learns which dims it keeps apart.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph

from dscc.compiler.capture.devices.questions import Questions
from dscc.compiler.capture.recording.calls import record_call
from dscc.compiler.capture.recording.modes import recording
from dscc.compiler.capture.recording.recorder import Recorder
from dscc.compiler.capture.sizes import named_trace
from dscc.compiler.capture.state.outside import Outside
from dscc.compiler.capture.state.snapshot import Snapshot
from dscc.compiler.capture.tensors import fake
from dscc.compiler.capture.tensors.references import References
from dscc.compiler.ir.arguments import result_index
from dscc.compiler.ir.dataflow import remove_dead
from dscc.compiler.ir.frames import Place, is_installed, is_user_file
from dscc.compiler.ir.graph import Info, Opaque, Original, Size, Unrolled, annotate, rebuild, symbols
from dscc.compiler.ir.ops.queries import is_random
from dscc.compiler.ir.printer import graph_text
from dscc.runtime.ops.looping import Looping
from dscc.runtime.system.patches import patched, unpatched, with_my_patches

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_SHORTEST = 3
"""A loop's first turn, its last, and one between."""


class Unsealable(Exception):
    """The function cannot stand for itself. The module around it may."""

    def __init__(self, code: CodeType) -> None:
        self.code = code


class _Named:
    """A callable under the name by which a saved program finds it. A decorator may have made an object of it."""

    def __init__(self, function: Callable[..., Any], module: str, qualified: str) -> None:
        self._function, self.__module__, self.__qualname__ = function, module, qualified
        self.__name__ = qualified.rpartition(".")[2]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


@dataclass(frozen=True)
class _Trial:
    """One unrolled run."""

    body: Unrolled
    given: list[int]
    """Each size among the arguments."""
    results: list[tuple[tuple[int, ...], torch.dtype] | None]
    structure: Any
    guards: list[sympy.Basic]
    """What its branches assume of the caller's sizes."""
    questions: Questions


class LoopingFunction:
    def __init__(self, place: Place) -> None:
        """`place` is in the function, which must be one that its module or a class there has under its name."""
        self._code = code = place.code
        *classes, self._name = code.co_qualname.split(".")
        module = sys.modules.get(place.namespace.get("__name__", ""))
        if not module or vars(module) is not place.namespace or "<" in code.co_qualname or self._name == "forward":
            raise Unsealable(code)
        self._owner: Any = module
        for name in classes:
            self._owner = getattr(self._owner, name, None)
        self._real = unpatched(getattr(self._owner, "__dict__", {}).get(self._name))
        if not callable(self._real) or not isinstance(self._owner, type | ModuleType):
            raise Unsealable(code)
        self._is_method = bool(classes) and isinstance(self._real, FunctionType)
        self._function = _Named(unpatched(getattr(self._owner, self._name)), module.__name__, code.co_qualname)
        self._trials: dict[Hashable, list[list[_Trial]]] = {}

    @contextmanager
    def sealed(self, recorder: Recorder, references: References) -> Iterator[None]:
        """While this lasts, `recorder` gets one node for each call."""

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if recorder.is_paused:
                return self._function(*args, **kwargs)
            # A method gets no module, so it passes only if it needs none.
            return self._record(recorder, (None, *args[1:]) if self._is_method else args, kwargs)

        member = staticmethod(stand_in) if isinstance(self._real, staticmethod) else stand_in
        with references.replacing({id(self._real): stand_in}), patched(self._owner, self._name, member):
            yield

    def _record(self, recorder: Recorder, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves, structure = fake.flatten((args, kwargs))
        sizes = [size for leaf in leaves for size in _sizes_in(leaf)]
        has_hints = recorder.world.example_sizes(symbols([*map(fake.expression, sizes)])) is not None
        if not has_hints or recorder.autocast or not _is_plain((args, kwargs)):
            raise Unsealable(self._code)
        short, long = trials = self._tried(recorder, leaves, structure)
        if short.structure != long.structure or not all(recorder.world.holds(x) for t in trials for x in t.guards):
            raise Unsealable(self._code)
        if long.questions.last:
            recorder.questions.note(inspect.currentframe())
        results = [*self._results(recorder.world, sizes, short, long)]
        target = Opaque(Looping, self._name, long.body)
        record_call(recorder, target, (Original(self._function), args, kwargs), [x for x in results if x is not None])
        return fake.unflatten(results, long.structure)

    def _tried(self, recorder: Recorder, leaves: list[Any], structure: Any) -> list[_Trial]:
        """The trials for such arguments. Earlier ones serve, unless they asked what has another answer now."""
        now, grad = recorder.questions, torch.is_grad_enabled()
        earlier = self._trials.setdefault((structure, tuple(map(_form, leaves)), grad), [])
        for trials in earlier:
            then = trials[-1].questions
            same_mode = then.has_gradients == now.has_gradients or not then.asked_of_gradients
            if same_mode and (then.device == now.device or not then.last):
                return trials
        unroll = with_my_patches(partial(self._unroll, leaves, structure, now.device, now.has_gradients, grad))
        # A new thread has none of the tracing modes, which are all thread-local.
        with recorder.paused(), ThreadPoolExecutor(1) as thread:
            try:
                earlier.append([thread.submit(unroll, extra).result() for extra in (0, 1)])
            except Exception as error:
                raise Unsealable(self._code) from error
        return earlier[-1]

    def _results(self, world: fake.FakeWorld, sizes: list[Any], short: _Trial, long: _Trial) -> Iterator[Tensor | None]:
        """Each dim is a constant, or else the size among the arguments that it equalled in both trials."""
        known = dict(zip(zip(short.given, long.given, strict=True), sizes, strict=True))
        for first, second in zip(short.results, long.results, strict=True):
            if first is None or second is None:
                yield None
                continue
            dims = [a if a == b else known.get((a, b)) for a, b in zip(first[0], second[0], strict=True)]
            if any(dim is None for dim in dims):
                raise Unsealable(self._code)
            yield world.tensor(dims, first[1])

    def _unroll(
        self, leaves: list[Any], structure: Any, device: str, has_gradients: bool, grad: bool, extra: int
    ) -> _Trial:
        """Each free size of the caller's gets a small value of its own, which `extra` adds to."""
        outer = [fake.expression(size) for leaf in leaves for size in _sizes_in(leaf)]
        small = {x: _SHORTEST + 2 * number + extra for number, x in enumerate(sorted(symbols(outer), key=str))}
        given = [int(sympy.sympify(size).subs(small)) for size in outer]
        world = fake.FakeWorld()
        # Equal constants may be so by chance, and each gets a symbol of its own.
        keys = [size if symbols(size) else position for position, size in enumerate(outer)]
        values_by_key = dict(zip(keys, given, strict=True))
        free = {key: world.free_size(f"size{n}", x) for n, (key, x) in enumerate(values_by_key.items()) if x > 1}
        own = [free.get(key, size) for key, size in zip(keys, given, strict=True)]
        meanings = {fake.expression(free[key]): size for key, size in zip(keys, outer, strict=True) if key in free}
        examples = {fake.expression(x): (f"size{n}", values_by_key[key]) for n, (key, x) in enumerate(free.items())}
        recorder, remaining = Recorder(world, torch.float32, device), iter(own)
        recorder.questions.has_gradients = has_gradients

        def made(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return next(remaining) if isinstance(leaf, torch.SymInt) else leaf
            tensor = recorder.add_input("input", [next(remaining) for _ in leaf.shape], leaf.dtype)
            return tensor.requires_grad_(leaf.requires_grad)

        values = [*map(made, leaves)]
        results, form = fake.flatten(self._run(recorder, *fake.unflatten(values, structure), grad=grad))
        inputs = [recorder.cell(x) for x in values if isinstance(x, Tensor)]
        tensors = [x for x in results if x is not None]
        roots = [recorder.cell(x).root for x in tensors]
        if any(cell.version for cell in inputs) or len({*roots, *inputs}) < len(roots) + len(inputs):
            raise Unsealable(self._code)  # It writes to an argument, or a result shares memory.
        annotate(recorder.graph.output([*map(recorder.node, tensors)]), Info())
        if any(map(is_random, recorder.graph.nodes)) or recorder.numbers.are_in_use:
            raise Unsealable(self._code)
        remove_dead(recorder.graph)
        guards = [x.xreplace(meanings) for x in world.guards() if not _only_fixes(x)]
        trace = named_trace(recorder, examples, self._name, training=grad)
        body = Unrolled(trace.graph, graph_text(trace.graph), frozenset(trace.hints.keys() - symbols(trace.guards)))
        described = [None if x is None else (tuple(fake.on_meta(size) for size in x.shape), x.dtype) for x in results]
        return _Trial(body, given, described, form, guards, recorder.questions)

    def _run(self, recorder: Recorder, args: Any, kwargs: Any, *, grad: bool) -> Any:
        """Refuses a function that keeps a state, or whose later turns may run other ops than these few."""
        world, helpers, outside = recorder.world, set[CodeType](), Outside([], [self._real])
        state = Snapshot(None, outside.places)

        def note_call(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and world.fixed_sizes:
                helpers.add(frame.f_code)

        with ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(grad))
            modes.enter_context(recording(recorder, References([], [self._real]), kernels=False))
            modes.callback(sys.setprofile, None)
            sys.setprofile(note_call)
            result = self._function(*args, **kwargs)
        start = world.fixed_sizes[0].place if world.fixed_sizes else None
        own = [code for code in helpers if self._is_models(code.co_filename)]
        if start and (start.code is not self._code or _branches(start.code, start.offset, _options(start.code))):
            raise Unsealable(self._code)
        if any(_branches(code) for code in own) or outside.may_vary or state.changed():
            raise Unsealable(self._code)
        return result

    def _is_models(self, file: str) -> bool:
        return file == self._code.co_filename or (is_user_file(file) and not is_installed(Path(file)))


def pick_results(graph: Graph) -> None:
    """Sharding follows single tensors, so a call of which only one result is used returns just that."""
    for call in [node for node in graph.nodes if isinstance(node.target, Opaque) and node.target.body]:
        if len(call.users) == 1:
            (result,) = call.users
            rebuild(result, call.target, *call.args, result_index(result))
            call.append(result)
            graph.erase_node(call)


def _only_fixes(guard: Any) -> bool:
    """That a size has the trial's own value is what unrolling comes to, and no condition on the caller."""
    return isinstance(guard, sympy.Eq) and bool(guard.rhs.is_Integer and guard.lhs.is_polynomial())


def _branches(code: CodeType, start: int = 0, options: Collection[str] = ()) -> bool:
    """Whether it tests anything, from the offset `start` on, but for None or for the truth of one of `options`."""
    steps = [step for step in dis.get_instructions(code) if step.offset >= start and step.opname != "TO_BOOL"]
    for before, step in pairwise(steps):
        is_test = "JUMP" in step.opname and step.opname.endswith(("_TRUE", "_FALSE", "_OR_POP"))
        if is_test and not (before.opname.startswith("LOAD_FAST") and before.argval in options):
            return True
    return False


def _options(code: CodeType) -> set[str]:
    """The parameters that it never assigns to."""
    stored = [step.argval for step in dis.get_instructions(code) if "STORE_FAST" in step.opname]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return set(parameters) - set(fake.flatten(stored)[0])


def _sizes_in(leaf: Any) -> tuple[Size, ...]:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape)
    return (leaf,) if isinstance(leaf, torch.SymInt) else ()


def _form(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return tuple(map(fake.expression, leaf.shape)), leaf.dtype, leaf.requires_grad
    return type(leaf), fake.expression(leaf)


def _is_plain(value: Any) -> bool:
    """Whether source code can spell it."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (Tensor, torch.SymInt, *_CONSTANTS))

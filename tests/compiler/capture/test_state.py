"""What `forward` keeps in Python cannot change a later run, or the model is refused. So for what a loop changes."""

import ctypes
import io
import itertools
import operator
import random
import time
from array import array
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import dscc
from tests.models import tiny
from tests.models.tiny import LM, MLP, WIDTH
from tests.runtime.engine.test_loops import refusal
from tests.support.harness import (
    RATE,
    assert_computes_alike,
    assert_trains_alike,
    compiled,
    noisy,
    run_ranks,
    sgd_config,
    token_batches,
    tokens,
)

CALLS, SCALES, HEAT, LOG = 0, {}, 1.0, []
TICKS = itertools.count()


def helper():
    helper.invoked = getattr(helper, "invoked", 0) + 1
    return helper.invoked


@dataclass(slots=True)
class Slotted:
    count: int = 0


class Stateful(LM):
    """Each method is a way to treat the layers' result."""

    shared = 0

    def __init__(self, way):
        super().__init__(1)
        self.way, self.heat, self.warm, self.memory, self.history, self.cached = way, 2.0, False, {}, [], None
        self.python, self.numpy, self.array = random.Random(0), np.random.default_rng(0), np.ones(2)
        self.slotted, self.ticks = Slotted(), itertools.count(1)
        self.torch = torch.Generator().manual_seed(0)

    def body(self, x):
        return getattr(self, self.way)(super().body(x))

    def annealed(self, x):
        self.heat = np.maximum(self.heat * 0.7, 0.1)
        return x / self.heat

    def first_call(self, x):
        x, self.warm = x * (1.0 if self.warm else 0.1), True
        return x

    def remembered(self, x):
        x = x + self.memory.get("mean", 0)
        self.memory["mean"] = x.detach().mean((0, 1))
        return x

    def first_batch(self, x):
        self.cached = x.detach().mean() if self.cached is None else self.cached
        return x - self.cached

    def for_evaluation(self, x):
        if self.training:
            self.cached = x.detach().mean()
        return x if self.training or self.cached is None else x - self.cached

    def stale_weights(self, x):
        self.cached = self.norm.weight.detach().exp() if self.cached is None else self.cached
        return x * self.cached

    def own_generator(self, x):
        return x * (self.python.random() < 2)

    def numpys_generator(self, x):
        return x * float(self.numpy.random() < 2)

    def in_an_array(self, x):
        self.array[0] += 1
        return x * float(self.array[0] < 100)

    def in_a_slot(self, x):
        self.slotted.count += 1
        return x * (self.slotted.count < 100)

    def on_the_class(self, x):
        Stateful.shared += 1
        return x * (Stateful.shared < 100)

    def in_a_global(self, x):
        global CALLS
        CALLS += 1
        return x * (CALLS < 100)

    def long_history(self, x):
        self.history.append(x.detach())
        return x * (len(self.history) < 100)

    def iterator(self, x):
        return x / next(self.ticks)

    def torchs_generator(self, x):
        return x + torch.randn(WIDTH, generator=self.torch)

    def new_on_the_class(self, x):
        Stateful.created = getattr(Stateful, "created", 0) + 1
        return x * (Stateful.created < 100)

    def new_on_a_function(self, x):
        return x * (helper() < 100)

    def new_global(self, x):
        globals()["CREATED"] = calls = globals().get("CREATED", 0) + 1
        return x * (calls < 100)

    def new_in_another_file(self, x):
        tiny.created = getattr(tiny, "created", 0) + 1
        return x * (tiny.created < 100)

    def table_on_the_class(self, x):
        Stateful.scales = getattr(Stateful, "scales", None) or [1.0, 2.0]
        return x * Stateful.scales[1]

    def clock(self, x):
        return x * (time.perf_counter() % 1)

    def seeded(self, x):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return x + torch.randn(WIDTH)

    def logged(self, x):
        self.history.append(x.detach())
        LOG.append(1)
        self.last, self.when = x.detach(), time.perf_counter()
        return x

    def table(self, x):
        self.cached = torch.arange(WIDTH).cos() if self.cached is None else self.cached
        return x * self.cached

    def for_evaluation_only(self, x):
        if self.training or self.cached is None:
            factor = self.norm.weight.exp()
            self.cached = None if self.training else factor
        return x * (factor if self.training else self.cached)

    def frozen_for_a_call(self, x):
        self.head.requires_grad_(False)
        x = x + self.head(x).mean(-1, keepdim=True)
        self.head.requires_grad_(True)
        return x

    def by_autograd(self, x):
        return x * (2 if torch.is_grad_enabled() else 3)


REFUSED = {
    "annealed": r"heat.*self\.heat = np",
    "first_call": r"warm.*x, self\.warm =",
    "remembered": "memory",
    "first_batch": "cached",
    "for_evaluation": "cached",
    "stale_weights": "cached",
    "own_generator": r"python on each run.*self\.python\.random",
    "numpys_generator": "numpy on each run",
    "in_an_array": "array on each run",
    "in_a_slot": "count on each run",
    "on_the_class": r"shared on each run.*Stateful\.shared \+= 1",
    "in_a_global": r"CALLS on each run.*CALLS \+= 1",
    "long_history": "history",
    "iterator": r"moves ticks on.*next\(self\.ticks\)",
    "torchs_generator": r"a random generator of its own.*generator=self\.torch",
    "new_on_the_class": r"created on each run.*Stateful\.created =",
    "new_on_a_function": r"invoked on each run.*helper\.invoked =",
    "new_global": r"CREATED on each run.*globals\(\)",
    "new_in_another_file": r"created on each run.*tiny\.created =",
    "clock": "something else on each run",
    "seeded": r"seeds torch's generator.*torch\.randn",
}


@pytest.mark.parametrize(("way", "message"), REFUSED.items(), ids=REFUSED)
def test_state_that_a_later_run_would_see_is_refused_and_put_back(way, message):
    model = Stateful(way)
    with pytest.raises(dscc.DsccError, match=f"(?s){message}") as caught:
        compiled(model, "tp1")
    assert "torch.where" not in str(caught.value)
    assert (CALLS, Stateful.shared, model.slotted.count, model.heat, model.history) == (0, 0, 0, 2.0, [])
    assert model.python.random() == random.Random(0).random() and model.array.tolist() == [1, 1]
    assert not {"created", "invoked", "CREATED"} & {*vars(Stateful), *vars(helper), *vars(tiny), *globals()}


class Ticking(MLP):
    def __init__(self):
        super().__init__()
        self.ticks = itertools.count(1)

    def forward(self, x):
        return super().forward(x) / next(self.ticks)


def test_an_iterator_in_a_repeated_block_is_refused():
    with pytest.raises(dscc.DsccError, match="moves ticks on"):
        compiled(LM(mlp=Ticking), "tp1")


def warming_up():
    for _ in range(100):
        yield 1
    yield from itertools.repeat(2)


def counting_inside():
    seen = {"calls": 0}
    while True:
        seen["calls"] += 1
        yield 1 + (seen["calls"] > 100)


def begun(iterator):
    next(iterator)
    return iterator


def bump(cells):
    cells[0] += 1
    return cells[0]


class Attributes(dict):
    calls = 0

    def count(self):
        self.calls += 1
        return self.calls


class Trainer:
    def __init__(self):
        self.calls, self.step, self.gain, self.outputs = 0, 0, 2.0, []

    def count(self):
        return self.counted()

    def counted(self):
        self.calls += 1
        return self.calls

    def hook(self, module, args, output):
        self.outputs.append(output.detach())
        return output * self.gain


class Holder(LM):
    """No run of a trace tells the values of `use(held)` apart."""

    def __init__(self, held, use):
        super().__init__(0)
        self.held, self.use = held, use

    def body(self, x):
        return x * bool(self.use(self.held)) if self.use else x


MOVED, CHANGED, UNREAD = "moves held on", "changes held on each run", "uses held, whose state"
HELD = {
    "count": (lambda: itertools.count(1), next, MOVED),
    "equal values": (lambda: iter([1] * 100), next, MOVED),
    "range": (lambda: iter(range(1, 100)), next, MOVED),
    "cycle": (lambda: begun(begun(begun(itertools.cycle([1, 1])))), next, MOVED),
    "map": (lambda: map(abs, itertools.repeat(1, 100)), next, MOVED),
    "generator": (lambda: begun(warming_up()), next, MOVED),
    "a generator's dict": (lambda: begun(counting_inside()), next, CHANGED),
    "bound method": (lambda: itertools.count(1).__next__, operator.call, MOVED),
    "partial": (lambda: partial(next, itertools.count(1)), operator.call, MOVED),
    "stream": (lambda: io.StringIO("1\n" * 100), next, MOVED),
    "object array": (lambda: np.zeros(1, object), bump, MOVED),
    "extension's iterator": (lambda: np.nditer(np.ones(100)), next, UNREAD),
    "system's generator": (random.SystemRandom, random.SystemRandom.random, UNREAD),
    "array": (lambda: array("i", [0]), bump, CHANGED),
    "bytearray": (lambda: bytearray(1), bump, CHANGED),
    "memoryview": (lambda: memoryview(bytearray(1)), bump, CHANGED),
    "ctypes": (lambda: (ctypes.c_int * 1)(), bump, CHANGED),
    "bit generator": (lambda: np.random.PCG64(0), np.random.PCG64.random_raw, CHANGED),
    "a method's object": (lambda: Trainer().count, operator.call, "changes calls on each run"),
    "a dict's attribute": (lambda: Attributes().count, operator.call, "changes calls on each run"),
}


@pytest.mark.parametrize(("make", "use", "message"), HELD.values(), ids=HELD)
def test_state_outside_pythons_containers_is_refused_with_its_line(make, use, message):
    with pytest.raises(dscc.DsccError, match=rf"(?s){message}.*test_state\.py:\d+"):
        compiled(Holder(make(), use), "tp1")


def test_such_state_is_harmless_while_it_is_only_held():
    assert_computes_alike(lambda: Holder([make() for make, *_ in HELD.values()], None), [tokens(2)])


def test_of_a_hooks_object_only_what_the_hook_names_is_watched():
    model, trainer = LM(0), Trainer()
    model.norm.register_forward_hook(trainer.hook)
    watch = compiled(model, "tp1").model.watch
    trainer.step, trainer.gain = 1, 3.0
    assert watch.changes() == ["gain"] and trainer.outputs == []


def test_a_refused_models_arrays_are_put_back():
    held = [array("i", [0]), bytearray(1), (ctypes.c_int * 1)()]
    with pytest.raises(dscc.DsccError, match=CHANGED):
        compiled(Holder(held, lambda arrays: [*map(bump, arrays)]), "tp1")
    assert [cells[0] for cells in held] == [0, 0, 0]


class TicksInItsOwnCode(MLP):
    def forward(self, x):
        return super().forward(x) * (next(TICKS) < 100) if x.isfinite().all() else x


def test_an_opaque_module_may_not_move_a_global_iterator():
    with pytest.raises(dscc.DsccError, match="changes TICKS outside the module"):
        compiled(LM(1, mlp=TicksInItsOwnCode), "tp1")


@pytest.mark.parametrize("way", ["logged", "table", "table_on_the_class", "for_evaluation_only", "frozen_for_a_call"])
def test_state_that_settles_or_is_never_read_is_harmless(way):
    assert_computes_alike(partial(Stateful, way), [tokens(2)])


def test_evaluation_takes_the_branch_without_gradients():
    assert_trains_alike(partial(Stateful, "by_autograd"), "tp1")


class ByIdentity(MLP):
    def __init__(self):
        super().__init__()
        SCALES[id(self)] = 1.0 + len(SCALES) % 2

    def forward(self, x):
        return super().forward(x) * SCALES[id(self)]


class ByAGlobal(MLP):
    def forward(self, x):
        return super().forward(x) * HEAT


class SetsAGlobal(LM):
    def __init__(self):
        super().__init__(mlp=ByAGlobal)

    def body(self, x):
        global HEAT
        for HEAT, layer in zip((2.0, 1.0), self.layers, strict=True):  # noqa: B007
            x = layer(x)
        return x


class ByItsPlace(MLP):
    def forward(self, x):
        return super().forward(x) * (1 + self.all.index(self))


def with_a_shared_list():
    model = LM(mlp=ByItsPlace)
    shared = [layer.mlp for layer in model.layers]
    for mlp in shared:
        mlp.all = shared
    return model


@pytest.mark.parametrize("build", [partial(LM, mlp=ByIdentity), SetsAGlobal, with_a_shared_list])
def test_a_block_that_reads_something_outside_itself_is_traced_again(build):
    assert_computes_alike(build, [tokens(2)])


def with_an_old_hook():
    model = LM(act=nn.Tanh, mlp=MLP)
    model.layers[1].act.register_backward_hook(lambda module, into, out: (3 * into[0],))
    return model


def test_a_backward_hook_of_the_old_kind_is_kept():
    assert_computes_alike(with_an_old_hook, [tokens(2)])


class Centred(MLP):
    """It runs its own code, and keeps a running mean in a buffer that is no part of the state dict."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH), persistent=False)

    def forward(self, x):
        if self.training and x.isfinite().all():
            self.mean.add_(x.detach().mean((0, 1)))
        return super().forward(x - self.mean)


class Cumulative(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.BatchNorm1d(WIDTH, momentum=None), MLP()

    def forward(self, x):
        return self.mlp(self.norm(x.mT).mT)


def with_a_sparse_table():
    model = LM()
    model.embed.sparse = True
    return model


def one_micro_batch_a_step(build):
    model = noisy(build)
    engine = dscc.initialize(compiled(noisy(build), "tp1"), config=sgd_config(2, gradient_clipping=0))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for batch in token_batches(2):
        engine.train_batch([batch])
        optimizer.zero_grad()
        model(**batch).backward()
        optimizer.step()
    return engine.eval_batch([tokens(2)]).item(), model.eval()(**tokens(2)).item()


@pytest.mark.parametrize("build", [partial(LM, mlp=Centred), partial(LM, 3, mlp=Cumulative), with_a_sparse_table])
def test_what_training_leaves_reaches_evaluation(build):
    ((got, want),) = run_ranks(partial(one_micro_batch_a_step, build), 1)
    assert got == pytest.approx(want, rel=1e-4)


def test_a_table_that_rewrites_itself_is_refused():
    model = LM()
    model.embed.max_norm = 1.0
    with pytest.raises(dscc.DsccError, match="max_norm"):
        compiled(model, "tp1")


class Encoder(LM):
    def __init__(self):
        super().__init__(0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 24, 0.0, batch_first=True), 2)

    def body(self, x):
        return self.encoder(x, mask=torch.full((x.size(1), x.size(1)), -torch.inf, device=x.device).triu(1))


def test_an_encoder_with_a_mask_and_no_hint_is_cut():
    assert_trains_alike(Encoder, "pp2")


def tied_by_data():
    model = LM()
    model.head.weight.data = model.embed.weight.data
    return model


def tied_by_a_new_parameter():
    model = LM()
    model.head.weight = nn.Parameter(model.embed.weight)
    return model


@pytest.mark.parametrize("build", [tied_by_data, tied_by_a_new_parameter])
def test_two_parameters_in_one_memory_are_refused(build):
    for model in (build, build()):
        with pytest.raises(dscc.DsccError, match=r"in one memory.*\n.*head\.weight = embed\.weight"):
            compiled(model, "tp1")


class Tempered(LM):
    def __init__(self):
        super().__init__(1)
        self.heat, self.step, self.notes = 1.0, 0, []
        self.register_buffer("gain", torch.ones(()))

    def body(self, x):
        return super().body(x) * self.gain / self.heat / HEAT * (self.step < 100)


def after_changes():
    changes = {
        "attribute": lambda model: setattr(model, "heat", 0.5),
        "buffer": lambda model: setattr(model, "gain", torch.tensor(2.0)),
        "frozen": lambda model: model.head.weight.requires_grad_(False),
        "hook": lambda model: model.norm.register_forward_hook(lambda module, args, out: 2 * out),
        "no effect": lambda model: (setattr(model, "step", 1), model.notes.append(1), model.eval()),
        "weights": lambda model: model.load_state_dict(Tempered().state_dict()),
        "global": lambda model: globals().update(HEAT=3.0),
    }
    answers = {}
    for name, change in changes.items():
        model = Tempered()
        engine = dscc.initialize(compiled(model, "tp1"), config=sgd_config(2))
        engine.train_batch([tokens(2)])
        change(model)
        steps = partial(engine.train_batch, [tokens(2)]), partial(engine, **tokens(2))
        (answers[name],) = {refusal(step).partition(" has changed")[0] for step in steps}
    return answers


def test_what_the_loop_changes_on_the_model_is_refused_if_it_would_have_an_effect():
    assert run_ranks(after_changes, 1)[0] == {
        "attribute": "heat",
        "buffer": "gain",
        "frozen": "head.weight.requires_grad",
        "hook": "norm._forward_hooks",
        "no effect": "",
        "weights": "",
        "global": "HEAT",
    }

"""A compile changes nothing for the other threads of its process, such as a data loader's."""

import argparse
import builtins
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import random as draw

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.cuda import is_available
from torch.utils.checkpoint import checkpoint

import dscc
from tests.compiler.capture.test_capture import with_function
from tests.models.tiny import LM
from tests.support.harness import compiled, tokens

pytestmark = pytest.mark.quick


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def ordinary_work():
    """What a thread finds when it uses the things that a compile patches."""
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    runs = []

    def counted(x):
        runs.append(1)
        return Doubled.apply(x.square())

    checkpoint(counted, x, use_reentrant=False).sum().backward()
    parser = argparse.ArgumentParser()
    parser.add_argument("--depth", default=1)
    random.random(), np.random.rand()
    return {
        "gradient": x.grad.tolist(),
        "recomputed": len(runs),
        "weights": layer.weight.device,
        "tracing": (torch.compiler.is_compiling(), torch.compiler.is_exporting()),
        "gpu": (torch.cuda.is_available(), is_available(), torch.cuda.device_count(), torch.cuda.FloatTensor),
        "gradients": torch.is_grad_enabled(),
        "options": (list(sys.argv), parser.parse_args(["--depth", "2"]).depth),
    }


class Neighbour:
    """A live thread, which works whenever the model's code calls `visit`."""

    def __init__(self):
        self.findings = []
        self._thread = ThreadPoolExecutor(1)
        self.usual = self._thread.submit(ordinary_work).result()

    def visit(self):
        self.findings.append(self._thread.submit(ordinary_work).result(timeout=60))


@pytest.fixture
def neighbour(monkeypatch):
    """The model reaches it through `builtins`, where capture looks for no state."""
    found = Neighbour()
    monkeypatch.setattr(builtins, "visit_neighbour", found.visit, raising=False)
    yield found
    found._thread.shutdown()


MODEL_FILE = """
from tests.models.tiny import LM

visit_neighbour()

class Visiting(LM):
    def body(self, x):
        visit_neighbour()
        return super().body(x.to(x.device))

def build_model():
    visit_neighbour()
    return Visiting()
"""


def test_a_live_thread_notices_nothing_of_loading_and_tracing(neighbour, tmp_path):
    (tmp_path / "visiting.py").write_text(MODEL_FILE)
    dscc.compile(tmp_path / "visiting.py", plan="tp1")
    assert len(neighbour.findings) >= 6  # The file, the builder, and two modes on two devices.
    assert [found for found in neighbour.findings if found != neighbour.usual] == []


@pytest.mark.parametrize("function", [lambda x: x * draw(), lambda x: x * np.random.rand()], ids=["python", "numpy"])
def test_the_models_own_draws_are_still_refused_beside_a_live_thread(function, neighbour):
    class Draws(LM):
        def body(self, x):
            return function(x)

    with pytest.raises(dscc.DsccError, match="draws from Python's or NumPy's"):
        compiled(Draws, "tp1")


def patchable():
    classes = nn.Module, torch.autocast, type(Doubled), transformers.PreTrainedModel, argparse.ArgumentParser
    members = [dict(vars(kind)) for kind in classes]
    functions = len, is_available, torch.cuda.is_available, torch.compiler.is_compiling, random.random
    return members, functions, type(sys), type(torch.cuda), torch.initial_seed()


class Fails(LM):
    def loss(self, logits, labels):
        raise KeyError("broken")


def test_everything_is_restored_after_an_error():
    before = patchable()
    with pytest.raises(dscc.DsccError, match="broken"):
        compiled(Fails, "tp1")
    assert patchable() == before


def dropped(x):
    return nn.functional.dropout(Doubled.apply(x), 0.5) * len(x) * (2 if is_available() else 1)


def test_two_threads_compile_at_once():
    builds = with_function(dropped), partial(with_function(dropped), depth=3)
    alone = [compiled(build, "tp1", tokens(2)).source for build in builds]
    before, start = patchable(), threading.Barrier(2, timeout=60)

    def compile_together(build):
        start.wait()
        return compiled(build, "tp1", tokens(2)).source

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(compile_together, builds)) == alone
    assert patchable() == before

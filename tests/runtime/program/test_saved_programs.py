"""What a release has stored opens in every later one. A format's folder in `fixtures` is never written again."""

import inspect
import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import dscc
from dscc.runtime import emitted
from dscc.runtime.ops.experts.parallel import Route
from dscc.runtime.ops.parallel.tensor import TensorGroup
from dscc.runtime.rank.block import Block
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.routing import Tally
from dscc.runtime.spec.manifest import manifest
from dscc.runtime.spec.manifest.source_edits import Renaming, with_unshared_results
from tests.fixtures.record import what_follows
from tests.support.harness import run_ranks
from tests.support.paths import FIXTURES

PROGRAMS = sorted(FIXTURES.glob("version-*/programs/*"))


def moved(folder, target):
    """A copy of a stored run, whose program finds its model's file in this checkout."""
    file = shutil.copytree(folder, target) / "program" / "manifest.json"
    entries = json.loads(file.read_text())
    origin = entries["recipe"]["origin"]
    origin["model"] = str(folder.parent.parent.resolve() / "models" / Path(origin["model"]).name)
    file.write_text(json.dumps(entries))
    return target


@pytest.mark.timeout(480)
@pytest.mark.parametrize("folder", PROGRAMS, ids=lambda folder: f"{folder.parent.parent.name}-{folder.name}")
def test_a_stored_run_resumes_trains_compiles_again_and_exports(folder, tmp_path):
    run = moved(folder, tmp_path / "run")
    world = dscc.load(run / "program").plan.world
    figures = run_ranks(partial(what_follows, run, tmp_path / "export"), world, timeout=420)[0]
    assert figures == pytest.approx(json.loads((folder / "follows.json").read_text()), rel=1e-4)


def parameters_of(function):
    """Without the annotations, on which no caller depends."""
    bare = (x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values())
    return str(inspect.Signature(list(bare)))


def what_emitted_code_uses():
    """A line for each function that it may import or method that it may call, and one for the names of `Block`."""
    for name in emitted.__all__:
        exported = getattr(emitted, name)
        is_function = isinstance(exported, type) and issubclass(exported, torch.autograd.Function)
        called = (
            exported.forward if is_function else exported if name == "Block" else getattr(exported, "apply", exported)
        )
        yield f"{name}{parameters_of(called)}"
    for kind in (Block, TensorGroup, Route):
        for name, method in vars(kind).items():
            if inspect.isfunction(method) and not name.startswith("_"):
                yield f"{kind.__name__}.{name}{parameters_of(method)}"
    cpu = torch.device("cpu")
    taken = set(dir(Block(Mesh.alone(cpu), Tally({}, cpu)))) - set(dir(torch.nn.Module()))
    yield "Block has " + " ".join(sorted(name for name in taken if not name.startswith("__")))


def test_what_emitted_code_uses_changes_only_with_the_format(request):
    folder, present = FIXTURES / f"version-{manifest.VERSION}", sorted(set(what_emitted_code_uses()))
    is_released = (folder / "programs").exists()
    if request.config.getoption("refresh_goldens") and not is_released:
        folder.mkdir(exist_ok=True)
        (folder / "signatures.txt").write_text("\n".join(present) + "\n")
    assert present == (folder / "signatures.txt").read_text().splitlines()


@pytest.mark.parametrize("folder", PROGRAMS, ids=lambda folder: folder.name)
def test_a_stored_program_imports_one_module_of_dscc_and_keeps_its_lines(folder):
    for file, source in dscc.load(folder / "program").sources.items():
        assert set(re.findall(r"from (dscc\S*) import", source)) == {"dscc.runtime.emitted"}
        assert source.count("\n") == (folder / "program" / file).read_text().count("\n")


def test_the_copies_after_linears_become_its_argument():
    source = """def forward(self, x):
    q, k, v = self.tp.project(
        x, weights
    )  # first
    v = v.clone()  # second
    q = q.clone()
    x = x.clone()
    k = k.clone()
    return q, k, v
"""
    expected = source.replace("weights", "weights, unshared=[0, 2]").replace("v = v.clone()  ", "")
    assert with_unshared_results(source) == expected.replace("    q = q.clone()", "")


def test_a_renaming_spares_the_models_own_names():
    renaming = Renaming({"old": "math"}, {"size": "fabs", "A": "B"}, {"self.tp.a": "b"}, {("size", "k"): "key"})
    source = "from old import size\nA = size(self.tp.a, self.a, self.A, k=other(k=1))  # A\nfabs = 1\n"
    expected = "from math import fabs as size\nB = size(self.tp.b, self.a, self.A, key=other(k=1))  # A\nfabs = 1\n"
    assert renaming.applied_to(source) == expected

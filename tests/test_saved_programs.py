"""What a release has stored opens in every later one. A format's folder in `fixtures` is never written again."""

import importlib
import inspect
import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import dscc
from dscc.runtime import manifest
from dscc.runtime.block import Block
from dscc.runtime.expert_parallel import Route
from dscc.runtime.mesh import Mesh
from dscc.runtime.routing import Tally
from dscc.runtime.tensor_parallel import TensorGroup
from tests.fixtures.record import what_follows
from tests.harness import run_ranks

FIXTURES = Path(__file__).parent / "fixtures"
PROGRAMS = sorted(FIXTURES.glob("version-*/programs/*"))
SOURCES = [*FIXTURES.glob("version-*/programs/*/program/*.py"), *FIXTURES.parent.glob("golden/*/source.txt")]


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
    """A line for each function that it imports or method that it calls, and one for the names that `Block` takes."""
    texts = "\n".join(file.read_text() for file in SOURCES)
    for module, names in re.findall(r"^from (dscc\S+) import (.*)$", texts, re.MULTILINE):
        for name in names.split(", "):
            yield f"{module}.{name}{parameters_of(getattr(importlib.import_module(module), name))}"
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

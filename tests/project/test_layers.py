"""Imports point down only, folders stay small, and the slow imports happen only where they are needed."""

import ast
import subprocess
import sys
from collections import Counter, defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.support.paths import ROOT

ORDER = {
    "dscc": "cli commands testing api trainer models schedules passes compiler runtime",
    "dscc.compiler": "emit capture loading deferred ir",
    "dscc.runtime": "emitted train launch engine data checkpoint measure adapter config rank program ops comm tensors "
    "system spec",
}
"""Each may import those after it. Within the other folders any order will do, as long as there is one."""
LAYERS, MOST_FILES = ("schedules", "passes", "compiler", "runtime"), 16


def modules():
    """Each source file, by its module's name."""
    found = {}
    for layer in ("dscc", *LAYERS):
        for file in sorted(x for x in (ROOT / layer).rglob("*.py") if x.resolve().is_relative_to(ROOT / layer)):
            parts = file.relative_to(ROOT).with_suffix("").parts
            found[".".join(parts if layer == "dscc" else ("dscc", *parts)).removesuffix(".__init__")] = file
    return found


MODULES = modules()


def imports_of(file):
    """Wherever they stand: in a function and under `TYPE_CHECKING` too."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in MODULES else node.module


@pytest.fixture(scope="module")
def imports():
    return {module: set(imports_of(file)) for module, file in MODULES.items()}


@pytest.fixture(scope="module")
def neighbours(imports):
    """For each folder, which of its files and folders import which."""
    found = defaultdict(lambda: defaultdict(set))
    for module, imported in imports.items():
        for other in imported & MODULES.keys():
            own, theirs = module.split("."), other.split(".")
            if depth := next((n for n, (a, b) in enumerate(zip(own, theirs, strict=False)) if a != b), None):
                found[".".join(own[:depth])][own[depth]].add(theirs[depth])
    return found


@pytest.mark.parametrize("folder", ORDER)
def test_imports_point_down(neighbours, folder):
    place = {name: number for number, name in enumerate(["__main__", *ORDER[folder].split()])}
    pairs = [(own, other) for own, others in neighbours[folder].items() for other in others]
    assert pairs and [(own, other) for own, other in pairs if place[other] < place[own]] == []


def test_no_imports_form_a_circle(neighbours):
    assert len(neighbours) > 40
    for graph in neighbours.values():
        TopologicalSorter(graph).prepare()


def test_the_lower_layers_do_not_import_the_public_names(imports):
    assert [module for module, imported in imports.items() if "dscc" in imported and module.count(".") > 1] == []


def test_no_folder_is_crowded():
    counts = Counter(file.parent for file in MODULES.values() if file.stem != "__init__")
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def importers_of(package, imports):
    return {module for module, imported in imports.items() if any(x.partition(".")[0] == package for x in imported)}


def test_only_the_adapter_imports_deepspeed(imports):
    assert {".".join(x.split(".")[:3]) for x in importers_of("deepspeed", imports)} == {"dscc.runtime.adapter"}


def test_the_source_imports_no_unittest(imports):
    """`mock.patch` acts on every thread. `runtime/system/patches.py` acts on one."""
    assert importers_of("unittest", imports) == set()


def test_plain_data_needs_no_torch(imports):
    plain = tuple(f"dscc.runtime.{folder}" for folder in ("spec", "system", "data.reading", "data.encoding"))
    assert [module for module in importers_of("torch", imports) if module.startswith(plain)] == []


def run_command(*arguments):
    """A command's exit status, the packages that it imported, and its peak memory in KiB."""
    script = """
import sys
from dscc.cli import main
try:
    main()
except SystemExit as end:
    packages = sorted({name.partition(".")[0] for name in sys.modules})
    peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print((end.code, packages, int(peak)))
"""
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return ast.literal_eval(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(("arguments", "expected"), [(["--help"], 0), (["compile", "model.py", "--plan", "tp0"], 2)])
def test_help_and_a_bad_plan_import_no_torch(arguments, expected):
    status, packages, _ = run_command(*arguments)
    assert status == expected
    assert "typer" in packages and "torch" not in packages


def test_compiling_8b_parameters_needs_no_weights_and_no_deepspeed(tmp_path):
    status, packages, peak = run_command(
        "compile", ROOT / "tests/models/llama_8b.py", "--plan", "tp4pp2", "-o", tmp_path
    )
    assert status == 0
    assert "torch" in packages and "deepspeed" not in packages
    assert peak < 2**20
    assert len((tmp_path / "model.py").read_text().splitlines()) < 400

"""Every kind of install has all of the source, whether or not the checkout has symlinks, and coverage sees it all."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.paths import ROOT

LAYERS = ("schedules", "passes", "compiler", "runtime")
DATA = {"dscc/py.typed", "dscc/commands/explain/page.html", "dscc/schedules/planner/devices.toml"}


def copy_checkout(target, symlinks):
    """Without `symlinks`, it is as git makes it under `core.symlinks=false`: each link is a file with its target."""
    for folder in ("dscc", *LAYERS):
        shutil.copytree(ROOT / folder, target / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, target)
    for layer in LAYERS:
        link = target / "dscc" / layer
        link.unlink()
        if symlinks:
            link.symlink_to(f"../{layer}")
        else:
            link.write_text(f"../{layer}")
    return target


@pytest.fixture(params=[True, False], ids=["symlinks", "no symlinks"])
def checkout(request, tmp_path):
    return copy_checkout(tmp_path / "checkout", symlinks=request.param)


def sources_in(checkout):
    """The paths of all its files in the five layers, but for the links."""
    links = {f"dscc/{layer}" for layer in LAYERS}
    files = (file for folder in ("dscc", *LAYERS) for file in (checkout / folder).rglob("*") if file.is_file())
    return {file.relative_to(checkout).as_posix() for file in files} - links


def installed_paths(checkout):
    return {path if path.startswith("dscc/") else f"dscc/{path}" for path in sources_in(checkout)}


def python(*arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-B", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(kind, project):
    """The archive that the build backend makes, as pip would have it do."""
    python("-c", f"from setuptools import build_meta; build_meta.build_{kind}({kind!r})", cwd=project)
    (archive,) = (project / kind).iterdir()
    return archive


def files_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def test_the_wheel_has_every_module_and_the_data(checkout):
    expected = installed_paths(checkout)
    assert expected > DATA
    assert files_of(build("wheel", checkout)) == expected


def test_so_has_the_wheel_of_the_sdist(checkout, tmp_path):
    with tarfile.open(build("sdist", checkout)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "unpacked")
    (project,) = (tmp_path / "unpacked").iterdir()
    assert sources_in(project) == sources_in(checkout)
    assert files_of(build("wheel", project)) == installed_paths(checkout)


FIND_LAYERS = f"""
import importlib, os, site, sys
site.addsitedir(sys.argv[1])
for layer in {LAYERS}:
    print(os.path.realpath(importlib.import_module("dscc." + layer).__file__))
"""


def test_an_editable_install_imports_each_layer_from_the_checkout(checkout, tmp_path):
    shutil.unpack_archive(build("editable", checkout), tmp_path / "site", "zip")
    # -S leaves out the environment's own install of dscc.
    found = python("-S", "-c", FIND_LAYERS, tmp_path / "site", cwd=tmp_path).splitlines()
    assert found == [str(checkout.resolve() / layer / "__init__.py") for layer in LAYERS]


def test_coverage_sees_every_layer(tmp_path):
    checkout = copy_checkout(tmp_path / "checkout", symlinks=True)
    (checkout / "script.py").write_text("import dscc\ndscc.Plan.parse('tp2')\n")
    python("-m", "coverage", "run", "--source=dscc", "script.py", cwd=checkout)
    # The report would parse every file, which takes seconds.
    read = "import coverage, json; data = coverage.CoverageData(); data.read(); "
    read += "print(json.dumps({file: len(data.lines(file)) for file in data.measured_files()}))"
    lines_run = json.loads(python("-c", read, cwd=checkout))
    modules = {str(checkout.resolve() / path) for path in sources_in(checkout) if path.endswith(".py")}
    assert lines_run.keys() == modules
    assert lines_run[str(checkout.resolve() / "runtime/spec/plan.py")] > 10

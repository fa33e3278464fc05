"""The ranges that dscc claims are those that `scripts/compat` runs."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support import versions
from tests.support.versions import PINNED, ROOT, pins_in

pytestmark = pytest.mark.quick

SCRIPT = (ROOT / "scripts" / "compat").read_text()
ENDS = {end: pins_in(pins) for end, pins in re.findall(r'\[(oldest|newest)\]="(.*)"', SCRIPT)}


@pytest.mark.parametrize("name", PINNED)
def test_a_range_ends_at_the_releases_that_are_run(name):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (each.specifier for each in map(Requirement, dependencies) if each.name == name)
    oldest, newest = Version(ENDS["oldest"][name]), Version(ENDS["newest"][name])
    bounds = {bound.operator: Version(bound.version) for bound in allowed}
    assert bounds == {">=": oldest, "<": Version(f"{newest.major}.{newest.minor + 1}")}
    assert PINNED[name] in allowed


def test_the_subset_names_tests_that_exist():
    """CI does not run the script, so nothing else would notice a renamed test."""
    named = re.findall(r"(tests/[\w/]+\.py)::(\w+)", SCRIPT)
    assert named
    assert [test for file, test in named if f"def {test}(" not in (ROOT / file).read_text()] == []


@pytest.mark.parametrize(("installed", "said"), [(f"{PINNED['torch']}+cu130", ""), ("2.9.1+cpu", "torch 2.9.1")])
def test_only_another_release_skips_the_golden_graphs(monkeypatch, installed, said):
    monkeypatch.setattr(versions, "version", lambda name: installed)
    assert versions.unpinned("torch") == said

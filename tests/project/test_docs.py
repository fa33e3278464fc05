"""Runs the examples of the README and the docs. Blocks marked `console` need a network, a launcher or a new venv."""

import re
import shlex
from functools import partial

import pytest

from dscc.cli import app
from tests.support.harness import run_ranks
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pytest.fixture(autouse=True)
def in_a_checkout(tmp_path, monkeypatch):
    for name in ("examples", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSCC_CACHE", str(tmp_path / "cache"))


def run_script(source):
    names = {"__name__": "example"}
    exec(source, names)
    return names.keys() & {"program", "engine"} != set()


@pages_with("python")
def test_the_python_examples_run(page):
    assert run_ranks(partial(run_script, "\n".join(blocks(page, "python"))), 1) == [True]


@pages_with("sh")
def test_the_commands_succeed(page, ranks):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        with pytest.raises(SystemExit) as end:
            app(arguments, prog_name=program)
        assert end.value.code == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\(([^):#]+)(?:#([^)]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(errors="replace"), re.MULTILINE)
        assert not heading or heading in [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings]

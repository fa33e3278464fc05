"""Runs the examples of the README and the docs, and checks the links, paths and error messages that they name.

Blocks marked `console` need a network, a launcher or a new venv, and are not run.
"""

import ast
import re
import shlex
from functools import partial

import pytest

import dscc
from dscc.cli import app
from dscc.runtime.spec.tuning import Rewrite
from dscc.schedules.pass_order import PASSES
from tests.support.harness import run_ranks
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = ("compiler", "dscc", "passes", "runtime", "schedules")
FOLDERS = (*SOURCE_FOLDERS, ".ci", "benchmarks", "docs", "examples", "scripts", "tests")
BLANK = "…"
"""What docs/errors.md writes for a value in a message."""

each_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)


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


def test_the_architecture_page_quotes_the_graphs_of_its_model():
    program = dscc.compile("examples/two_layers.py", plan="tp2pp2")
    dumped = "\n".join([*program.graphs.values(), program.source])
    quoted = "".join(blocks(ROOT / "docs/architecture.md", "text")).splitlines()
    assert quoted and [line for line in quoted if line not in dumped] == []


@pytest.mark.parametrize(("page", "names"), [("architecture.md", [x.name for x in PASSES]), ("tuning.md", [*Rewrite])])
def test_a_table_has_every_pass_and_every_rewrite(page, names):
    cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    assert set(names) <= {name.strip("`") for cell in cells for name in cell.split(", ")}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def relative_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """GitHub's anchor for each heading."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings}


def resolves(link, page):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_lead_somewhere(page):
    assert [link for link in relative_links(page) if not resolves(link, page)] == []


@each_page
def test_the_repository_has_the_paths_that_a_page_names(page):
    folders = "|".join(map(re.escape, FOLDERS))
    paths = re.findall(rf"(?<![\w./-])(?:{folders})/[\w./*-]*", page.read_text())
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("./")))] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(ROOT / file for file in listed) == PAGES[1:]


def strings_in(node):
    """The string literals under `node`, but for docstrings. An f-string has a blank for each of its values."""
    match node:
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else BLANK for part in parts)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from strings_in(child)


def test_the_quoted_errors_are_in_the_source():
    files = {file.resolve() for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.py")}
    strings = [text for file in files for text in strings_in(ast.parse(file.read_text()))]
    tables = re.findall(r"^\| message \|.*\n.*\n((?:\|.*\n)+)", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    quotes = [row.split("`")[1] for table in tables for row in table.splitlines()]
    assert quotes
    assert [quote for quote in quotes if not any(quote in text for text in strings)] == []

"""`scripts/gpu-check`: a rehearsal, and what it makes of parts that fail."""

import json
import signal
import subprocess
import sys
import zipfile
from importlib import import_module

import psutil
import pytest
from packaging.requirements import Requirement

from tests.support.devices import why_unavailable
from tests.support.paths import ROOT


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda name: import_module(f"gpu_check.{name}")


def report_in(folder):
    return json.loads((folder / "report.json").read_text()), (folder / "report.md").read_text()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_rehearsal_passes(tmp_path):
    if reason := why_unavailable("standin"):
        pytest.skip(reason)
    choices = ["--pytest-args=-k tp2sp", "--benchmark-args=--sides dscc transformers", "--profile"]
    command = [sys.executable, ROOT / "scripts/gpu-check", "environment", "plans", "lora-8b", "--rehearse", *choices]
    done = subprocess.run([*command, "--out", "report"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    parts, text = report_in(tmp_path / "report")
    assert parts["environment"]["data"]["ranks start by"] == "forkserver"
    assert [case["outcome"] for case in parts["plans"]["data"]] == ["passed"]
    assert parts["lora-8b"]["data"]["lora-8b"]["best_peer"] == "transformers"
    assert "are a rehearsal" in text and "losses agree" in text and "the device idles" in text
    assert sorted(file.name for file in (tmp_path / "report").iterdir()) == ["log.txt", "report.json", "report.md"]


@pytest.fixture
def check(module, monkeypatch, tmp_path):
    """Runs parts that are given as Python source, and returns the exit status."""
    parts, cli = module("parts"), module("cli")

    def run(sources, *arguments, read=lambda folder: parts.Findings("found")):
        def part(source):
            return parts.Part(lambda options, folder: [sys.executable, "-c", source, str(folder)], read)

        monkeypatch.setattr(cli, "PARTS", {name: part(source) for name, source in sources.items()})
        return cli.main(["--out", str(tmp_path), *arguments])

    return run


HANGS = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job of a shell inherits it as ignored.
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid)
time.sleep(100)
"""


def test_a_part_that_fails_or_hangs_leaves_the_others_their_turn(check, tmp_path):
    assert check({"fails": "raise SystemExit('no luck')", "hangs": HANGS, "works": ""}, "--limit", "4") == 1
    parts, text = report_in(tmp_path)
    assert [part["status"] for part in parts.values()] == ["failed", "timed out", "passed"]
    assert "no luck" in text and "no luck" in (tmp_path / "log.txt").read_text()
    child = int(parts["hangs"]["last_lines"].split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_report_is_on_the_disk_while_a_part_runs_and_keeps_earlier_runs(check, tmp_path):
    assert check({"earlier": "raise SystemExit(1)"}) == 1
    copies = f"import shutil; shutil.copy({str(tmp_path / 'report.json')!r}, {str(tmp_path / 'seen.json')!r})"
    assert check({"first": "", "second": copies}) == 0
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert [part["status"] for part in seen.values()] == ["failed", "passed", "not finished"]


@pytest.mark.parametrize(
    ("case", "status", "shown"),
    [
        ("", 0, "1 passed"),
        ('<skipped message="it needs two GPUs"/>', 1, "1 skipped: it needs two GPUs"),
        ('<error message="no rank"/>', 1, "**failed** `file::test`: no rank"),
    ],
)
def test_a_part_passes_only_if_a_test_did(check, module, tmp_path, case, status, shown):
    junit = f'<testsuite><testcase classname="file" name="test">{case}</testcase></testsuite>'
    writes = f"import sys; open(sys.argv[1] + '/junit.xml', 'w').write({junit!r})"
    assert check({"tests": writes}, read=module("parts").junit_findings) == status
    assert shown in report_in(tmp_path)[1]


def test_the_tests_part_takes_the_files_with_the_mark(module, tmp_path):
    options = module("cli").parse_options([])
    command = module("parts").PARTS["tests"].command(options, tmp_path)
    assert {"tests/cuda/test_devices.py", "--device=cuda"} <= set(command)
    assert not {"tests/cuda/test_plans.py", "tests/runtime/test_plan.py"} & set(command)


def write_wheel(folder, name, *needs):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 999", *(f"Requires-Dist: {need}" for need in needs)]
    with zipfile.ZipFile(folder / f"{name}-999-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}-999.dist-info/METADATA", "\n".join(lines))


def test_only_what_is_lacking_is_installed_and_never_torch(module, tmp_path):
    write_wheel(tmp_path, "absent", "its-need", "torch>=999", "rich>=999", "typer", "optional; extra == 'all'")
    for name in ("its_need", "torch", "rich", "typer", "optional", "unasked"):
        write_wheel(tmp_path, name)
    chosen = module("wheels").lacking([Requirement("absent")], tmp_path)
    assert [wheel.name.partition("-")[0] for wheel in chosen] == ["absent", "its_need", "rich"]


def test_a_folder_without_wheels_is_refused(check, tmp_path, capsys):
    assert check({"works": ""}, "--wheels", str(tmp_path)) == 2
    assert "has no wheels" in capsys.readouterr().err

"""That the benchmark of the trainers runs, and that its sides agree. Nothing here is timed."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.slow
def test_a_rehearsal_has_a_row_for_each_side():
    options = "--tiny", "--rounds", "1", "--steps", "1", "--workloads", "dpo", "--sides", "TRL", "dscc"
    command = sys.executable, ROOT / "benchmarks/trainers.py", *options
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    plain, compiled = (
        line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith(("| TRL", "| dscc"))
    )
    assert float(compiled[-1]) == pytest.approx(float(plain[-1]), abs=2e-5) and int(compiled[-2]) < int(plain[-2])

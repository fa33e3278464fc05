"""Programs of format 1 were written for CPUs. They get what a GPU needs, and keep their lines and edits."""

import json
import re
from functools import partial

import pytest

import dscc
from dscc.runtime.spec.manifest.source_edits import renamed
from tests.fixtures.record import what_follows
from tests.runtime.program.test_saved_programs import FIXTURES, moved
from tests.support.harness import run_ranks

pytestmark = pytest.mark.cuda

STORED = FIXTURES / "version-1" / "programs"


def changed_lines(folder, program):
    """But for those that only the names of the present format have changed."""
    old = (folder / "model.py").read_text().splitlines()
    pairs = zip(old, program.source.splitlines(), strict=True)
    respelled = re.compile(r"^from dscc|Deal|DEAL|\.clone\(\)|unshared=")
    return [line for before, line in pairs if line != before and not respelled.search(before + line)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stacked_experts", "skipping"])
def test_it_trains_on_as_it_did(name, tmp_path):
    run = moved(STORED / name, tmp_path / "run")
    figures = run_ranks(partial(what_follows, run, tmp_path / "export"), 4)[0]
    assert figures == pytest.approx(json.loads((STORED / name / "follows.json").read_text()), rel=1e-4)


def test_its_ranks_share_one_routing_and_count_without_histc(tmp_path):
    folder = moved(STORED / "stacked_experts", tmp_path / "run") / "program"
    imports, routing, counting = changed_lines(folder, dscc.load(folder).for_device("cuda"))
    assert "import count_in_bins" in imports and "count_in_bins(" in counting
    assert "topk.default(self.tp.agree(router_probs), 2)  # modeling_mixtral.py" in routing


def test_its_attention_gets_a_fused_kernel():
    folder = STORED / "skipping" / "program"
    imports, attention = changed_lines(folder, dscc.load(folder))
    assert "from dscc.runtime.emitted import" in imports and "= scaled_dot_product_attention(" in attention


def test_a_router_that_was_edited_is_refused_on_a_gpu(tmp_path):
    folder = moved(STORED / "stacked_experts", tmp_path / "run") / "program"
    file = folder / "model.py"
    file.write_text(file.read_text().replace("topk.default(router_probs,", "topk.default(2 * router_probs,"))
    assert "2 * router_probs" in dscc.load(folder).for_device("cpu").source
    with pytest.raises(dscc.DsccError, match="could route differently"):
        dscc.load(folder).for_device("cuda")


def test_a_new_name_hides_no_value():
    source, names = "import math\ndef f(x):\n    neg = math.fabs(x)\n    return neg\n", {}
    exec(renamed(source, "math.fabs", "operator.neg"), names)
    assert names["f"](3) == -3

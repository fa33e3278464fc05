"""Each kind of parallelism on CUDA: over NCCL with a GPU for each rank, and else over gloo."""

import pytest

from tests.models.routed import mixtral
from tests.passes.test_rewrites import llama
from tests.support.harness import assert_trains_alike

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("build", "plan"),
    [(llama, "tp2"), (llama, "tp2sp"), (llama, "pp2"), (llama, "dp2zero3"), (mixtral, "ep2"), (mixtral, "tp2pp2")],
)
def test_a_plan_trains_like_the_original(build, plan):
    assert_trains_alike(build, plan)

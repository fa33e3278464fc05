"""Metrics and a sampler's weights, under CUDA's and NCCL's rules."""

from functools import partial

import peft
import pytest

from tests.cuda.test_waits import waits
from tests.runtime.checkpoint.test_export import from_pretrained
from tests.runtime.engine.test_metrics import Reporting, assert_reports_alike
from tests.runtime.engine.test_several_models import assert_streams, deep_gpt2, published, train_and_export  # noqa: F401
from tests.support.harness import assert_same_tensors, run_ranks

pytestmark = pytest.mark.cuda


def test_metrics():
    assert_reports_alike(Reporting, "pp2dp2")


def loss_alone(output, batch):
    return output.loss


@pytest.mark.usefixtures("standin")
def test_metrics_that_nobody_reads_make_the_host_wait_no_more():
    count = partial(waits, Reporting, "dp2")
    assert count().total() == count(loss=loss_alone).total()


def test_weights_for_a_sampler(tmp_path):
    assert_streams(tmp_path, deep_gpt2, "tp2pp2")


def test_adapters_are_merged_on_the_device(published):  # noqa: F811
    _, (_, sampled) = run_ranks(partial(train_and_export, published, "tp2", lora={"r": 2}), 2)
    adapted = peft.PeftModel.from_pretrained(from_pretrained(published / "student"), published / "policy")
    assert_same_tensors(sampled, adapted.merge_and_unload().state_dict(), "weight", 1e-6)

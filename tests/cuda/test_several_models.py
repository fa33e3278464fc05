"""Metrics and a sampler's weights, under CUDA's and NCCL's rules."""

from functools import partial

import pytest

from tests.cuda.test_waits import waits
from tests.runtime.engine.test_metrics import Reporting, assert_reports_alike

pytestmark = pytest.mark.cuda


def test_metrics():
    assert_reports_alike(Reporting, "pp2dp2")


def loss_alone(output, batch):
    return output.loss


@pytest.mark.usefixtures("standin")
def test_metrics_that_nobody_reads_make_the_host_wait_no_more():
    count = partial(waits, Reporting, "dp2")
    assert count().total() == count(loss=loss_alone).total()

"""The sweep over a head's logits, under CUDA's and NCCL's rules."""

from functools import partial

import pytest

from tests.models import scored
from tests.models.ragged import LM, Masked
from tests.passes.test_logits import FOUR, all_scores
from tests.support import harness

pytestmark = pytest.mark.cuda


def test_every_statistic():
    harness.assert_trains_alike(partial(LM, Masked, loss=all_scores), "tp2", [FOUR])


def test_a_divergence_in_bf16():
    build = partial(scored.Distilling, scored.forward_kl)
    model, config = harness.noisy(build), harness.sgd_config(4, bf16={"enabled": True})
    job = partial(harness.train_compiled, batches=[FOUR], config=config, weights=model.state_dict())
    (got,) = harness.run_program(job, harness.compiled(build, "tp2", FOUR, dtype="bf16"), build)[0].steps
    (want,) = harness.train_original(model, [FOUR]).steps
    harness.assert_same_tensors(got.gradients, want.gradients, "gradient", 5e-2)
    harness.assert_close(got.loss, want.loss, "loss", 5e-2)

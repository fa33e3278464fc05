"""The bridge to transformers' and TRL's trainers, under CUDA's and NCCL's rules."""

import pytest
import transformers
import trl

from tests.trainer.scripts import BY_THE_PADDING, Script, assert_run_alike, store_model

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("trainer", "plan"), [(trl.DPOTrainer, "pp2"), (transformers.Trainer, "dp2zero3")])
def test_a_trainer(trainer, plan, tmp_path):
    script = Script(store_model(tmp_path / "model"), trainer, arguments={"save_strategy": "epoch"})
    assert_run_alike(script, [plan], tmp_path, ignored=BY_THE_PADDING)

"""`dscc export --average N` writes the model whose weights are the mean of the last N checkpoints'."""

from functools import partial

import peft
import pytest
import torch
from torch import nn

import dscc
from dscc.commands.export import run as export
from dscc.runtime.checkpoint.export.averaging import config_of_mean, mean_of
from dscc.runtime.spec.errors import DsccError
from tests.models.tiny import LM, MLP, WIDTH
from tests.runtime.checkpoint.test_export import BATCHES, from_pretrained, gpt2, tensors_in
from tests.support.harness import (
    assert_same_tensors,
    compiled,
    noisy,
    run_program,
    run_ranks,
    sgd_config,
    share,
    tokens,
)


class Normed(MLP):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.norm(super().forward(x).mT).mT


normed = partial(LM, 2, mlp=Normed)


def train_on(folder, program, *, batches, resume=False):
    """The state dict after each step, which is also saved."""
    engine, states = dscc.initialize(program, config=sgd_config(gradient_clipping=0)), []
    if resume:
        engine.load_checkpoint(folder)
    for batch in batches:
        engine.train_batch(share(engine, batch))
        engine.save_checkpoint(folder)
        states.append(engine.full_state_dict())
    return states


def mean(states):
    return {name: torch.stack([state[name] for state in states]).double().mean(0) for name in states[0]}


def test_checkpoints_of_any_plans_are_averaged(tmp_path, capsys):
    run, out = tmp_path / "run", tmp_path / "out"
    states = run_program(partial(train_on, run, batches=BATCHES[:2]), compiled(normed, "tp2"), normed)[0]
    states += run_program(partial(train_on, run, batches=BATCHES[1:], resume=True), compiled(normed, "pp2"), normed)[0]
    count = "layers.1.mlp.norm.num_batches_tracked"

    export.run(run, out, None, False, average=3)
    assert "the mean of step-2, step-3, step-4" in capsys.readouterr().out
    counts = {name: x for name, x in states[-1].items() if not x.is_floating_point()}
    assert_same_tensors(tensors_in(out), mean(states[1:]) | counts, "mean", 1e-6)
    assert tensors_in(out)[count].dtype is torch.int64 and tensors_in(out)[count] == 16

    export.run(run / "step-2", out, "bf16", False, average=2)
    assert torch.equal(tensors_in(out)["head.weight"], mean(states[:2])["head.weight"].bfloat16())
    with pytest.raises(DsccError, match=r"--average 5 needs as many checkpoints, and .* has step-1, .*step-4\n"):
        export.run(run, tmp_path / "none", None, False, average=5)
    assert not (tmp_path / "none").exists()

    run_program(partial(train_on, tmp_path / "other", batches=BATCHES[:1]), compiled(LM, "tp1"), LM)
    (tmp_path / "other" / "step-1").rename(run / "step-0")
    with pytest.raises(DsccError, match="are of different models"):
        export.run(run, out, None, False, average=5)


def test_the_mean_is_taken_in_fp32_and_leaves_equal_values_as_they_are():
    values = torch.tensor([[256.0, 0.1, -torch.inf]] + [[1.0, 0.1, -torch.inf]] * 2, dtype=torch.bfloat16)
    assert mean_of(values).tolist() == [pytest.approx(86), values[0, 1].item(), -torch.inf]


def train_adapter(folder, lora):
    program = dscc.compile(folder / "base", plan="tp1", example=tokens(2), lora=lora)
    train_on(folder / "run", program, batches=BATCHES)


@pytest.mark.parametrize(
    "lora",
    [
        {"rank_pattern": {"c_fc": 3}, "lora_bias": True, "modules_to_save": ["ln_f"]},
        {"use_rslora": True, "target_modules": ["wpe", "c_attn"]},
    ],
    ids=["plain", "rslora"],
)
def test_the_mean_of_adapters_is_that_of_their_products(tmp_path, lora):
    noisy(gpt2).save_pretrained(tmp_path / "base")
    run_ranks(partial(train_adapter, tmp_path, {"r": 2, "lora_alpha": 64, "init_lora_weights": False} | lora), 1)

    def exported(name, checkpoint="run", **options):
        export.run(tmp_path / checkpoint, tmp_path / name, None, options.pop("merge", False), **options)
        return tmp_path / name

    each = [from_pretrained(exported(f"at-{step}", f"run/step-{step}", merge=True)).state_dict() for step in (1, 2, 3)]
    base = from_pretrained(tmp_path / "base").state_dict()
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(exported("adapter", average=3))
    assert adapter.active_peft_config.r == 6
    for model in (adapter.merge_and_unload(), from_pretrained(exported("merged", merge=True, average=3))):
        # Against the last state, as what the steps have changed is small beside the weights.
        got, want = ({name: x[name] - each[-1][name] for name in base} for x in (model.state_dict(), mean(each)))
        assert_same_tensors(got, want, "mean", 1e-3)


def test_an_adapter_that_is_not_linear_has_no_mean():
    config = peft.LoraConfig(use_dora=True).to_dict()
    with pytest.raises(DsccError, match=r"no adapter is the mean of several with use_dora\n  add --merge"):
        config_of_mean(config, {}, 2)

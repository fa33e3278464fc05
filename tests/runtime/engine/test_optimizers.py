"""The optimizer and the schedule that run are those that the user wrote, and those that are recorded."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import dscc as package
from dscc.runtime.config.resolve import resolve_config
from dscc.runtime.rank.lion import Lion
from dscc.runtime.rank.optimizer import from_config
from tests.commands.test_cli import SHORT, TINY, dscc, metrics, variation  # noqa: F401
from tests.models.tiny import LM
from tests.support.harness import (
    assert_same_runs,
    compiled,
    noisy,
    run_program,
    sgd_config,
    share,
    token_batches,
    tokens,
    train_compiled,
    train_original,
)

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("ranks")


def built(kind, **params):
    config = resolve_config({"optimizer": {"type": kind, "params": params}}, package.Plan.parse("tp1"), dtype="float32")
    return from_config(config.values["optimizer"])([("weight", nn.Parameter(torch.ones(2, 2)))])


@pytest.mark.parametrize(
    ("kind", "params", "decay"),
    [
        ("AdamW", {"torch_adam": True}, 0.01),
        ("Adam", {"torch_adam": True, "foreach": True}, 0.01),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, 0),
        ("AdamW", {"torch_adam": True, "weight_decay": 0}, 0),
        ("AdamW", {"bias_correction": True, "set_grad_none": True, "fp32_optimizer_states": True}, 0),
        ("AdamW", {"foreach": True}, 0),
        ("Lion", {"lr": 0.1}, 0),
    ],
    ids=str,
)
def test_a_configs_optimizer_has_the_decay_that_deepspeed_gives_it(kind, params, decay):
    assert built(kind, **params).param_groups[0]["weight_decay"] == decay


@pytest.mark.parametrize("params", [{"bias_correction": False}, {"foreach": True, "fused": True}, {"betas": [0.9]}])
def test_settings_that_cannot_run_are_refused(params):
    with pytest.raises(package.DsccError, match=r"optimizer\.params"):
        built("AdamW", **params)


def test_lion_takes_the_steps_of_its_paper():
    weight = nn.Parameter(torch.tensor([1.0, 1.0, 1.0]))
    lion = Lion([weight], lr=0.1, betas=(0.5, 0.75), weight_decay=1)
    for grad in ([8.0, -8.0, 0.0], [-1.0, 3.0, 0.0]):  # The moment is then 2 and -2, and outweighs only the first.
        weight.grad = torch.tensor(grad)
        lion.step()
    assert weight.tolist() == pytest.approx([0.8 * 0.9 - 0.1, 1.0 * 0.9 - 0.1, 0.81])


def test_lion_trains_alike_on_partitions():
    model, batches = noisy(LM), token_batches()
    start = {name: x.clone() for name, x in model.state_dict().items()}
    config = sgd_config(optimizer={"type": "Lion", "params": {"lr": 0.01}})
    job = partial(train_compiled, batches=batches, config=config, weights=start)
    want = train_original(model, batches, optimizer=lambda named: Lion([x for _, x in named], lr=0.01))
    assert_same_runs(run_program(job, compiled(LM, "dp2zero2"), LM), want, start)


def in_two_groups(named):
    return torch.optim.AdamW([{"params": [named[0][1]]}, {"params": [x for _, x in named[1:]], "lr": 0.004}], lr=0.001)


def rates_after_warm_up(program):
    scheduler = {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 2}}
    scheduler["params"]["total_num_steps"] = 10**9
    engine = package.initialize(program, config=sgd_config(scheduler=scheduler), optimizer=in_two_groups)
    for _ in range(3):
        engine.train_batch(share(engine, tokens()))
    return [group["lr"] for group in engine.deepspeed.optimizer.param_groups]


def test_an_automatic_peak_is_the_rate_of_the_users_optimizer():
    assert run_program(rates_after_warm_up, compiled(LM, "tp1"), LM) == [pytest.approx([0.001, 0.004])]


HOOKS = """
def optimizer(named):
    return torch.optim.AdamW([x for _, x in named], lr={lr}, betas=({beta}, 0.99), weight_decay={decay})


def scheduler(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma={gamma})
"""


def test_the_files_optimizer_and_scheduler_run_as_they_are_written_also_on_a_resume(dscc):
    def train(steps, **settings):
        model = variation(TINY, HOOKS.format(**settings))
        options = "--plan", "dp2zero1", "--arg", "depth=1", "--seq-len", 4, "--out", "run", "--resume"
        dscc("train", model, *options, "--steps", steps)
        (entry,) = json.loads(Path(f"run/step-{steps}/index.json").read_text())["settings"][:1]
        return json.loads(Path("run/resolved_config.json").read_text())["optimizer"]["params"], entry["groups"][0]

    recorded, _ = train(2, lr=0.08, beta=0.9, decay=0.0, gamma=0.5)
    assert recorded["lr"] == 0.08
    recorded, group = train(4, lr=0.16, beta=0.5, decay=0.3, gamma=0.25)
    assert metrics("run", "lr") == pytest.approx([0.08, 0.04, 0.01, 0.0025])
    assert (recorded["lr"], recorded["betas"], recorded["weight_decay"]) == (0.16, [0.5, 0.99], 0.3)
    assert (group["values"]["betas"]["items"], group["values"]["weight_decay"]) == ([0.5, 0.99], 0.3)
    assert "defines scheduler()" in dscc("train", "varied.py", "--plan", "tp1", "--warmup", 2, status=2).err

"""Gradients of 16-bit models are summed in fp32, so their error does not grow with the number of terms."""

from functools import partial

import pytest
import torch

import dscc
from tests.models.tiny import LM, MLP, Attention
from tests.support.harness import compiled, noisy, run_program, sgd_config, share, tokens

build = partial(LM, 1, tied=True, attention=Attention, mlp=MLP)
MICRO_BATCHES = 64
CPU = {"device": "cpu"}


def error_of_sum(weights, config, program):
    """How far the mean of many equal micro-batches is from that of two. A 16-bit sum stalls on equal terms."""
    means = []
    for count in (2, MICRO_BATCHES):
        rows = count * (program.plan.dp or 1)
        engine = dscc.initialize(program, config=sgd_config(rows, 1) | config, weights=weights)
        engine.keep_gradients()
        engine.train_batch(share(engine, {key: x.expand(rows, -1) for key, x in tokens(1).items()}, 1))
        means.append(engine.full_gradients())
    few, many = ({name: x.double() for name, x in mean.items()} for mean in means)
    return max((((many[name] - x).norm() / x.norm()).item() for name, x in few.items()), default=None)


def error(plan, config=None, **options):
    job = partial(error_of_sum, noisy(build).state_dict(), config or {})
    return run_program(job, compiled(build, plan, dtype="bf16", **options), build)[0]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("plan", "zero"),
    [
        ("tp1", {}),
        ("pp2", {}),
        ("dp2zero1", {"overlap_comm": True}),
        ("dp2zero1", {"offload_optimizer": CPU}),
        ("dp2zero2", {}),
        ("dp1zero2", {"offload_optimizer": CPU}),
        ("dp2zero3", {}),
        ("dp1zero3", {"offload_optimizer": CPU}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_the_error_does_not_grow_with_the_micro_batches(plan, zero):
    assert error(plan, {"zero_optimization": zero}) < 1e-3


def test_nor_does_it_where_autograd_adds_the_gradients():
    assert error("tp1", tuning={"disable": "all"}) < 1e-3


@pytest.mark.parametrize("plan", ["tp1", "dp1zero3"])
def test_a_config_may_choose_16_bit_sums(plan):
    assert error(plan, {"data_types": {"grad_accum_dtype": "bf16"}}) > 1e-2


def sent_as(config, program):
    return dscc.initialize(program, config=sgd_config(4) | config).deepspeed.communication_data_type


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({}, torch.float32),
        ({"communication_data_type": "bf16"}, torch.bfloat16),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, torch.bfloat16),
    ],
)
def test_replicas_sum_in_fp32_unless_the_config_says_otherwise(config, dtype):
    assert run_program(partial(sent_as, config), compiled(build, "dp2", dtype="bf16"), build) == [dtype] * 2


@pytest.mark.timeout(900)
def test_nor_does_it_grow_in_compiled_layers():
    plain = partial(LM, 1)
    job = partial(error_of_sum, noisy(plain).state_dict(), {})
    program = compiled(plain, "tp1", dtype="bf16", tuning={"torch_compile": True})
    assert run_program(job, program, plain, timeout=420)[0] < 1e-3

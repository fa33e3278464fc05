"""The token rewrites on a GPU: they leave the gradients as they are, and do not make the host wait."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers

import dscc
from dscc.runtime.ops.tokens import attention
from dscc.runtime.spec.tuning import TOKEN_REWRITES
from tests.cuda.comparing import lone_step
from tests.support.cuda_standin import host_syncs
from tests.support.harness import (
    TOLERANCE,
    VOCAB,
    assert_close,
    assert_same_tensors,
    compiled,
    noisy,
    run_program,
    run_ranks,
    sgd_config,
)

pytestmark = pytest.mark.cuda

LENGTH, WINDOW = 14, 4
PLACES = torch.arange(LENGTH)
LENGTHS = torch.tensor([[14], [9], [12], [8]])
TOLERANCES = {"bf16": 4 * torch.finfo(torch.bfloat16).eps, "fp32": TOLERANCE}


def decoder():
    """Its heads are grouped, and its first layer has a window. The weights are large, so that attention is uneven."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    window = {"use_sliding_window": True, "sliding_window": WINDOW}
    kinds = ["sliding_attention", "full_attention"]
    options = {"layer_types": kinds, "initializer_range": 0.1, "use_cache": False}
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes, **heads, **window, **options))


def random_ids(seed=0):
    return torch.randint(VOCAB, (len(LENGTHS), LENGTH), generator=torch.Generator().manual_seed(seed))


def batch_of(ids, present, labelled):
    return {"input_ids": ids, "attention_mask": present.long(), "labels": ids.masked_fill(~(present & labelled), -100)}


def dense(seed=0):
    everywhere = torch.ones(len(LENGTHS), LENGTH, dtype=torch.bool)
    return batch_of(random_ids(seed), everywhere, everywhere)


def right_padded(seed=0):
    return batch_of(random_ids(seed), PLACES < LENGTHS, PLACES >= 3)


def left_padded():
    return batch_of(random_ids(), PLACES >= LENGTH - LENGTHS, PLACES >= LENGTH - 5)


def shared_prefixes():
    """Three rows share more than the window, so they have fewer queries than keys."""
    ids = random_ids()
    ids[1:3, : WINDOW + 2] = ids[0, : WINDOW + 2]
    return batch_of(ids, PLACES < LENGTHS, PLACES >= WINDOW + 1)


def restarting_positions():
    ids, positions = random_ids(), PLACES % (LENGTHS - 3)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions < 2, -100)}


MASKED = right_padded, left_padded, shared_prefixes


def with_and_without(dtype, cases):
    """For each case: its step, the step with the rewrites off, and how often the flash kernel took a list."""
    model, found = noisy(decoder), {}
    schedule = dscc.create_schedule(decoder, example=cases[0](), dtype=dtype, device="cuda")
    rewritten, plain = (dscc.compile(schedule, plan="tp1", disable=off) for off in ((), TOKEN_REWRITES))
    for case in cases:
        with patch.object(attention, "flash", wraps=attention.flash) as kernel:
            step = lone_step(rewritten, model, case())
        found[dtype, case.__name__] = step, lone_step(plain, model, case()), kernel.call_count
    return found


def all_cases():
    groups = MASKED, [restarting_positions]  # Each group's batches have the same entries, and so one program.
    return {key: x for dtype in TOLERANCES for cases in groups for key, x in with_and_without(dtype, cases).items()}


@pytest.fixture(scope="module")
def outcomes():
    return run_ranks(all_cases, 1)[0]


@pytest.mark.parametrize("case", [*MASKED, restarting_positions])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_gradients_are_those_of_the_rewrites_off(outcomes, dtype, case):
    got, want, _ = outcomes[dtype, case.__name__]
    assert_close(got.loss, want.loss, "loss", TOLERANCES[dtype] / 10)
    assert_same_tensors(got.gradients, want.gradients, "gradient", TOLERANCES[dtype])


@pytest.mark.parametrize("case", [*MASKED, restarting_positions])
def test_each_layer_attends_in_one_call_of_the_flash_kernel_in_16_bits(outcomes, case):
    assert {dtype: outcomes[dtype, case.__name__][2] for dtype in TOLERANCES} == {"bf16": 2, "fp32": 0}


def waits_by_case(weights, program):
    """For each kind of batch and each place for it, the waits in a step of 1 micro-batch and in one of 3."""
    found, rows = {}, len(LENGTHS)
    for count in (1, 3):
        engine = dscc.initialize(program, config=sgd_config(rows * count * program.plan.world, rows), weights=weights)
        engine.train_batch([dense()] * count)  # The first step sets things up.
        for name, case in {"dense": dense, "padded": right_padded, "uneven": partial(uneven, engine.rank)}.items():
            for place in ("cpu", "cuda"):
                batches = [{key: x.to(place) for key, x in case(seed).items()} for seed in range(count)]
                before = host_syncs()
                engine.train_batch(batches)
                found.setdefault((name, place), []).append(host_syncs() - before)
    return found


def uneven(rank, seed):
    """The first rank has the long rows, so the two exchange some."""
    lengths = LENGTHS // 2 if rank else LENGTHS
    return batch_of(random_ids(seed), lengths > PLACES, PLACES >= 2)


def test_the_host_waits_no_more_for_more_micro_batches(standin):
    program = compiled(decoder, "dp2zero1", right_padded(), dtype="bf16", device="cuda")
    for found in run_program(partial(waits_by_case, noisy(decoder).state_dict()), program, decoder):
        assert {case: few for case, (few, _) in found.items()} == {case: many for case, (_, many) in found.items()}

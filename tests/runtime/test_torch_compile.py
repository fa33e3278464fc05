"""Layers under `torch.compile`, on real ranks. Inductor is real unless a case names another backend."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import dscc
from tests.models import ragged
from tests.models.fused_gpt import build_model
from tests.models.ragged import rows_of
from tests.models.tiny import LM
from tests.passes.test_rewrites import llama
from tests.passes.test_sequence import Dropping
from tests.runtime.adapter.test_zero3 import NOTHING_KEPT
from tests.support.harness import (
    assert_same_runs,
    compiled,
    dense,
    noisy,
    run_program,
    sgd_config,
    share,
    token_batches,
    tokens,
    train_compiled,
    train_original,
)

# With an empty cache, Inductor takes minutes on busy cores.
pytestmark = pytest.mark.timeout(900)
run_patiently = partial(run_program, timeout=420)
WITHOUT_KERNELS = "aot_eager_decomp_partition"
"""A backend that traces, decomposes and partitions as Inductor does, and then runs the ops one by one."""


def counting_graphs(backend, program, **options):
    with patch("torch.compile", partial(torch.compile, backend=backend)):
        run = train_compiled(program, **options)
    counters = torch._dynamo.utils.counters
    return run, counters["stats"]["unique_graphs"], list(counters["graph_break"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "plan", "recompute", "lengths", "backend"),
    [
        # The first is as long as it has rows, which must not tie the two together.
        (llama, "tp2", "none", (2, 9, 14), WITHOUT_KERNELS),
        (partial(build_model, depth=2), "dp2zero3", "selective", (9, 14), WITHOUT_KERNELS),
        (llama, "tp2sp", "full", (9, 12, 3), "inductor"),  # tp divides 12, and 3 leaves a rank one token.
    ],
)
def test_a_block_is_compiled_once_for_all_layers_and_lengths(build, plan, recompute, lengths, backend):
    batches = [*map(dense, token_batches(4, lengths))]
    assert graphs_for(build, plan, recompute, batches, backend) == 2  # One for training, and one for evaluation.


@pytest.mark.slow
def test_no_count_of_live_tokens_compiles_a_block_again():
    padded = [
        ("abCDEFG.", "cdEF....", "efgHIJK.", "gHIJ...."),
        ("abcdEFGHIJ", "cDEF......", "eFGHI.....", "gHIJKLM..."),
    ]
    shared = [("abcdEFG", "abcdHI.", "efgHIJK", "efgKLM."), ("abcdeFGHI", "abcdeJKL.", "efgHIJK..", "efgKLMNOP")]
    batches = [rows_of(*rows) for rows in (*padded, *shared)]
    # Padded batches in training and in evaluation, and those with a prefix.
    assert graphs_for(partial(ragged.LM, ragged.Masked, ragged.Masked), "pp2", "none", batches, WITHOUT_KERNELS) == 3


def graphs_for(build, plan, recompute, batches, backend):
    model = noisy(build)
    example = {key: x[:2] for key, x in batches[0].items()} if "attention_mask" in batches[0] else None
    program = compiled(build, plan, example, tuning={"torch_compile": True, "recompute": recompute})
    start = {name: value.clone() for name, value in model.state_dict().items()}
    job = partial(counting_graphs, backend, batches=batches, config=sgd_config(4), weights=start)
    runs, graphs, breaks = zip(*run_patiently(job, program, build), strict=True)
    assert_same_runs(runs, train_original(model, batches), start)
    assert breaks == ([], [])
    (count,) = set(graphs)
    return count


def replicas_after_dropout(program):
    engine = dscc.initialize(program, config=sgd_config(2))
    engine.train_batch(share(engine, tokens(2)))
    return {name: x.detach() for name, x in engine.deepspeed.module.named_parameters() if ".norm." in name}


@pytest.mark.slow
def test_replicas_stay_equal_under_dropout():
    build = partial(LM, 1, mlp=Dropping)
    program = compiled(build, "tp2sp", tuning={"torch_compile": True, "recompute": "selective"})
    first, second = run_patiently(replicas_after_dropout, program, build)
    assert first and all(torch.equal(first[name], second[name]) for name in first)


def released_but_alive(program):
    """How many of the parameters that ZeRO-3 had released were still in memory whenever it released another block."""
    engine, released, alive = dscc.initialize(program, config=sgd_config(4, **NOTHING_KEPT)), [], []
    for _ in range(2):
        engine.train_batch(share(engine, tokens(4)))
    coordinator = engine.deepspeed.optimizer.parameter_offload.get_param_coordinator()
    release = coordinator.release_sub_module

    def counting(block, *args, **options):
        alive.append(sum(not storage.expired() for storage in released))
        released.extend(StorageWeakRef(x.untyped_storage()) for x in block.parameters(recurse=False) if x.ndim > 1)
        release(block, *args, **options)

    coordinator.release_sub_module = counting
    engine.train_batch(share(engine, tokens(4)))
    return max(alive)


def test_zero3_frees_the_weights_of_a_compiled_block():
    build = partial(LM, depth=5)
    eager, inductor = (compiled(build, "dp2zero3", tuning={"torch_compile": x}) for x in (False, True))
    assert (
        max(run_patiently(released_but_alive, inductor, build))
        <= max(run_patiently(released_but_alive, eager, build)) + 2
    )


def start_without_a_compiler(program):
    torch._inductor.config.cpp.cxx = ("no-such-compiler",)
    with pytest.raises(dscc.DsccError, match=r"needs a C\+\+ compiler"):
        dscc.initialize(program, config=sgd_config())
    return True


def test_a_missing_cpp_compiler_is_named_before_the_first_step():
    assert run_patiently(start_without_a_compiler, compiled(llama, "tp1", tuning={"torch_compile": True}), llama) == [
        True
    ]

"""ZeRO-3 trains like the original, with about one block whole at a time."""

import math
from functools import partial
from operator import methodcaller

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode

import dscc
from dscc.runtime.spec.layout import Layout
from tests.models.tiny import LM, MLP, WIDTH, Attention
from tests.support.harness import (
    assert_close,
    assert_trains_alike,
    compiled,
    noisy,
    run_program,
    sgd_config,
    share,
    token_batches,
    tokens,
)

THRESHOLDS = ("max_reuse_distance", "max_live_parameters", "param_persistence_threshold")
NOTHING_KEPT = {"zero_optimization": {f"stage3_{name}": 0 for name in THRESHOLDS}}
PREFETCHING = {
    "zero_optimization": NOTHING_KEPT["zero_optimization"]
    | {"overlap_comm": True, "stage3_max_live_parameters": 10**6, "stage3_prefetch_bucket_size": 500}
    | {"reduce_bucket_size": 700}
}
with_shared_heads = partial(LM, tied=True, attention=partial(Attention, 4, 1), mlp=MLP)


@pytest.mark.parametrize(("plan", "config"), [("zero3", None), ("dp3zero3", None), ("tp2dp2zero3", PREFETCHING)])
def test_it_trains_like_the_original(plan, config):
    batches = token_batches(2 * 2 * (dscc.Plan.parse(plan).dp or 1))
    assert_trains_alike(with_shared_heads, plan, batches, config=config)


LARGE = 8209
"""An embedding of so many rows moves by itself, and three ranks have unequal parts of it."""


def with_large_tables():
    model = LM(vocab=LARGE)
    model.embed.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("build", "plan", "zero"),
    [
        (partial(LM, vocab=LARGE, tied=True), "dp3zero3", {}),
        (with_large_tables, "dp2zero3", PREFETCHING["zero_optimization"] | {"offload_optimizer": {"device": "cpu"}}),
    ],
)
def test_large_parameters_train_alike(build, plan, zero):
    batches = token_batches(2 * 2 * dscc.Plan.parse(plan).dp, vocab=LARGE)
    assert_trains_alike(build, plan, batches, config={"zero_optimization": zero})


def copies_in_a_step(program):
    """The elements of the largest concatenation, and all that `copy_` moves, in a step of one micro-batch."""
    engine = dscc.initialize(program, config=sgd_config(4))
    for _ in range(2):  # Until DeepSpeed knows the order of the blocks, it gathers a tied weight for each use.
        engine.train_batch(share(engine, tokens(4)))
    with profile(profile_memory=True, record_shapes=True) as profiler:
        engine.train_batch(share(engine, tokens(4)))
    joined = max(event.cpu_memory_usage for event in profiler.events() if event.name == "aten::cat")
    return joined / 4, sum(math.prod(x.input_shapes[0]) for x in profiler.events() if x.name == "aten::copy_")


def test_a_large_parameter_and_its_gradient_pass_through_no_buffer():
    build, table = partial(LM, vocab=LARGE, tied=True), LARGE * WIDTH
    for joined, copied in run_program(copies_in_a_step, compiled(build, "dp2zero3"), build):
        assert joined < table / 4
        # Each of these is a rank's half: into the whole weight, into the gradients' partition, and after the update.
        assert copied < 2 * table


class Choosy(nn.Module):
    """Runs its own code, and which of its blocks depends on the micro-batch's first token."""

    def __init__(self):
        super().__init__()
        self.choices = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, ids):
        return self.choices[int(ids[0, 0]) % 2](x)


class Awkward(LM):
    def __init__(self):
        super().__init__(depth=3)
        self.choosy, self.gain = Choosy(), nn.Parameter(torch.tensor(1.0))
        for frozen in (self.embed, self.layers[0].mlp.up, self.layers[1], self.layers[2].mlp.down):
            frozen.requires_grad_(False)

    def forward(self, input_ids, labels):
        x = self.layers[2](self.choosy(self.body(self.embed(input_ids)), input_ids))
        return self.loss(self.head(x * self.gain), labels)


def test_blocks_may_be_recomputed_opaque_frozen_or_called_twice():
    batches = token_batches(4)
    for batch in batches:
        batch["input_ids"][:, 0] = torch.tensor([0, 1, 1, 0])
        batch["labels"].clamp_(min=0)  # The reference is a mean over micro-batches.
    options = {"schedule": methodcaller("checkpoint", "layers.0", "layers.1"), "config": NOTHING_KEPT}
    program = assert_trains_alike(Awkward, "dp2zero3", batches, micro_rows=1, pooled=True, **options)
    assert "call_original" in program.source


class Whole(TorchDispatchMode):
    """The most elements of parameters that are whole in memory at any op, whoever keeps them alive."""

    def __init__(self, parameters):
        super().__init__()
        self.parameters, self.seen, self.most = parameters, {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for parameter in self.parameters:
            if parameter.ds_status.name == "AVAILABLE":
                self.seen[StorageWeakRef(parameter.untyped_storage())] = parameter.ds_numel
        self.seen = {storage: size for storage, size in self.seen.items() if not storage.expired()}
        self.most = max(self.most, sum(self.seen.values()))
        return func(*args, **kwargs or {})


def watch_memory(config, program):
    at_start = {}

    def optimizer(named):
        at_start.update({name: (p.shape, p.untyped_storage().nbytes()) for name, p in named})
        return torch.optim.SGD([p for _, p in named], lr=0.1)

    engine = dscc.initialize(program, config=sgd_config(4, **config), optimizer=optimizer)
    for _ in range(2):  # DeepSpeed records the order of the blocks before it prefetches.
        engine.train_batch(share(engine, tokens(4)))
    with Whole(list(engine.deepspeed.parameters())) as whole:
        engine.train_batch(share(engine, tokens(4)))
    return engine.deepspeed.zero_optimization_stage(), at_start, whole.most


def watch_both(program):
    return watch_memory(NOTHING_KEPT, program), watch_memory({}, program)


def test_only_a_block_is_ever_whole():
    build = partial(LM, depth=6)
    model = build()
    block = sum(p.numel() for p in model.layers[0].parameters())
    for (stage, at_start, most), (*_, by_default) in run_program(watch_both, compiled(build, "dp2zero3"), build):
        assert stage == 3
        assert at_start == {name: (p.shape, 4) for name, p in model.named_parameters()}
        assert block <= most < 2 * block
        assert by_default >= 6 * block  # DeepSpeed's thresholds are far above this model's size.


def sizes_of_the_released(program):
    engine = dscc.initialize(program, config=sgd_config(4, **NOTHING_KEPT))
    engine.train_batch(share(engine, tokens(4)))
    engine.backward(engine(**tokens(2)))
    return {x.numel() for x in engine.deepspeed.parameters() if x.ds_status.name == "NOT_AVAILABLE"}


def test_a_released_parameter_shows_no_values_that_are_not_its_own():
    assert run_program(sizes_of_the_released, compiled(LM, "zero3"), LM) == [{0}]


def ops_of_a_step(program):
    engine = dscc.initialize(program, config=sgd_config(2))
    with profile() as profiler:
        engine.train_batch(share(engine, tokens(2)))
    return {event.name for event in profiler.events()}


def test_a_gathered_weights_gradient_is_added_in_place():
    (ops,) = run_program(ops_of_a_step, compiled(LM, "zero3"), LM)
    assert {"_Embedding", "_Linears"} <= ops


def evaluate_unevenly(weights, shares, program):
    engine = dscc.initialize(program, config=sgd_config(4, **PREFETCHING), weights=weights)
    return [engine.eval_batch(batches[engine.dp_rank]).item() for batches in shares]


def test_ranks_may_evaluate_different_numbers_and_shapes_of_batches():
    model, batch = noisy(LM), tokens(5)
    first, second, single = (
        {key: x[rows] for key, x in batch.items()} for rows in (slice(2), slice(2, 4), slice(4, 5))
    )
    shares = [([first, second], [single]), ([], [single, first, second]), ([single, first], [second])]
    job = partial(evaluate_unevenly, model.state_dict(), shares)
    for losses in run_program(job, compiled(LM, "dp2zero3"), LM):
        for loss in losses:
            assert_close(loss, model(**batch).item(), "the loss", 1e-5)


def test_blocks_are_the_items_of_lists_unless_those_are_large():
    from dscc.runtime.adapter.zero.stage3 import LARGE_BLOCK, blocks_of

    sizes = {"embed.weight": 9, "scale": 1, "layers.0.mlp.1.weight": 9, "stages.0.blocks.1.up.weight": LARGE_BLOCK}
    sizes |= {"stages.0.norm.weight": 9}
    blocks = blocks_of([Layout((name,), (size,), "float32", (0,)) for name, size in sizes.items()])
    assert list(blocks.values()) == ["embed", "", "layers.0", "stages.0.blocks.1", "stages.0"]

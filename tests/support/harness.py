"""Trains a compiled model beside the original in plain PyTorch, and compares the two.

Every parameter gets noise, the optimizer is SGD, and batches differ in length and in their counts of labels, because
zero biases, Adam and equal batches each hide a kind of fault. What goes to the ranks (`build`, `loss`, `trim`, jobs)
must be picklable: top-level functions and classes, and partials of them.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch

import dscc
from dscc.compiler.capture.calling import loss_of
from dscc.models.opening import open_source
from dscc.runtime.data.batches import micro_batches
from dscc.runtime.launch import local
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.micro_batch import MicroBatch
from dscc.runtime.rank.module import RankModule
from dscc.runtime.rank.weights import checked_weights
from dscc.schedules.new_experts import with_deepspeed_layers
from tests.support import shared_traces

VOCAB = 23
RATE, CLIP, NOISE, TOLERANCE = 0.1, 0.25, 0.05, 2e-4
TIMEOUT = 120
ON_THE_BACKEND = {"disable": "shared-memory"}
"""The tuning under which tensor parallelism takes the collectives that it takes on GPUs."""
PRELOAD = (
    *local.PRELOAD,
    *("dscc.api", "dscc.runtime.adapter.engine", "dscc.commands.train.run", "dscc.commands.verify.run"),
    *("transformers.models.llama.modeling_llama", "transformers.models.gpt2.modeling_gpt2"),
    *("transformers.models.t5.modeling_t5", "transformers.models.auto.tokenization_auto", "peft"),
    *("dscc.runtime.adapter.state", "dscc.runtime.spec.manifest.source_edits", "dscc.compiler.loading.pretrained"),
    *("dscc.compiler.loading.coverage", "dscc.compiler.loading.quantised", "dscc.compiler.loading.script.statements"),
    *("libcst.native", "sympy.tensor.tensor", "sympy.sets.setexpr"),  # The first compile imports these.
    *("dscc.trainer.parallelize", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"),
    *("dscc.cli", "tests.models.routed"),
    *("pytest", "hypothesis.strategies", "tests.support.harness", "tests.models.tiny"),
    "tests.support.verified_passes",
)


@dataclass(frozen=True)
class Step:
    loss: float
    norm: float
    gradients: dict


@dataclass(frozen=True)
class Run:
    steps: list
    state: dict
    """The state dict after the last step."""
    evaluation: float
    """The loss on the first batch in evaluation mode, after the last step."""


def tokens(rows=8, length=9, *, vocab=VOCAB, seed=0, ignore=-100):
    """Random tokens. Each row ends in its own number of ignored labels."""
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(vocab, (2, rows, length), generator=generator)
    counts = torch.randint(min(2, length), length + 1, (rows, 1), generator=generator)
    return {"input_ids": ids, "labels": labels.masked_fill(torch.arange(length) >= counts, ignore)}


def dense(batch):
    """With a label at every place, so that all of them are computed."""
    return batch | {"labels": batch["input_ids"]}


def token_batches(rows=8, lengths=(9, 14, 5), **options):
    """A global batch for each length."""
    return [tokens(rows, length, seed=seed, **options) for seed, length in enumerate(lengths)]


def noisy(build):
    """The model, the same on every call, with no parameter left at zero or one."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = build()
        for parameter in model.parameters():
            parameter += NOISE * torch.randn_like(parameter)
    return model


def compiled(build, plan, example=None, *, schedule=None, derive=True, tuning=None, **options):
    """`schedule(sch)` adds steps, `tuning` goes to `compile`, and `options` go to `create_schedule`."""
    sch = shared_traces.create_schedule(build, example or tokens(2), **options)
    if schedule:
        schedule(sch)
    return dscc.compile(sch, plan=plan, derive=derive, **tuning or {})


def sgd_config(rows=8, micro_rows=2, **entries):
    optimizer = {"type": "SGD", "params": {"lr": RATE}}
    sizes = {"train_batch_size": rows, "train_micro_batch_size_per_gpu": micro_rows}
    return sizes | {"gradient_clipping": CLIP, "optimizer": optimizer} | entries


def share(engine, batch, rows=2):
    """This rank's micro-batches of a global batch."""
    return micro_batches(batch, dp_rank=engine.dp_rank, dp_size=engine.dp_size, rows=rows)


def run_ranks(job, world, timeout=TIMEOUT):
    """Each rank's result of `job()`."""
    return local.launch(job, world, timeout=timeout, preload=PRELOAD)


def run_program(job, program, build, timeout=TIMEOUT):
    """Each rank's result of `job(program)`. The program is compiled once, here, and finds its model by `build`."""
    portable = replace(program, model=replace(program.model, source=None, unchanged=None))
    return run_ranks(partial(_reopen, job, portable, build), program.plan.world, timeout)


def _reopen(job, program, build):
    source = with_deepspeed_layers(open_source(build, None))
    return job(replace(program, model=replace(program.model, source=source)))


def train_original(model, batches, *, loss=None, clip=CLIP, optimizer=None, pooled_rows=None):
    """Plain PyTorch on each whole batch; with `pooled_rows`, on the mean over micro-batches of that many rows."""

    def batch_loss(batch):
        parts = list(micro_batches(batch, dp_rank=0, dp_size=1, rows=pooled_rows)) if pooled_rows else [batch]
        return sum(loss_of(model, part, loss) for part in parts) / len(parts)

    named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    stepper, steps = optimizer(named) if optimizer else torch.optim.SGD(dict(named).values(), lr=RATE), []
    for batch in batches:
        stepper.zero_grad()
        value = batch_loss(batch)
        value.backward()
        gradients = _gradients(named)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        stepper.step()
        steps.append(Step(value.item(), norm.item(), gradients))
    with torch.no_grad():
        model.eval()
        state = _copy(model.state_dict())  # Evaluation may change it, as an observer's does.
        return Run(steps, state, batch_loss(batches[0]).item())


def train_compiled(program, *, batches, config, trim=dict, **options):
    """A job for `run_program`. `trim` changes each micro-batch, and `options` go to `initialize`."""
    engine, rows, steps = (
        dscc.initialize(program, config=config, **options),
        config["train_micro_batch_size_per_gpu"],
        [],
    )
    engine.keep_gradients()
    for batch in batches:
        loss = engine.train_batch(map(trim, share(engine, batch, rows)))
        steps.append(Step(loss.item(), engine.grad_norm, engine.full_gradients()))
    state = engine.full_state_dict()
    return Run(steps, state, engine.eval_batch(map(trim, share(engine, batches[0], rows))).item())


def assert_trains_alike(
    build,
    plan,
    batches=None,
    *,
    schedule=None,
    derive=True,
    tuning=None,
    loss=None,
    config=None,
    optimizer=None,
    micro_rows=2,
    trim=dict,
    pooled=False,
    tolerance=TOLERANCE,
):
    """Train on real ranks and in plain PyTorch, compare losses, norms, gradients and updates, and return the program.

    `batches` are global batches, one for each step. `config` adds entries to the DeepSpeed config. `pooled` makes the
    reference the mean over the same micro-batches, for a loss with a term that pools over them.
    """
    degrees, model = dscc.Plan.parse(plan), noisy(build)
    batches = batches or token_batches(micro_rows * (degrees.dp or degrees.ep) * max(degrees.pp, 2), lengths=(9, 14))
    example = {key: value[:2] for key, value in batches[0].items()}
    program = compiled(build, plan, example, schedule=schedule, derive=derive, tuning=tuning, loss=loss)
    config = sgd_config(len(next(iter(batches[0].values()))), micro_rows, **config or {})
    start = {name: value.clone() for name, value in model.state_dict().items()}
    job = partial(train_compiled, batches=batches, config=config, trim=trim, weights=start, optimizer=optimizer)
    runs = run_program(job, program, build)
    options = {"clip": config["gradient_clipping"], "pooled_rows": micro_rows if pooled else None}
    assert_same_runs(runs, train_original(model, batches, loss=loss, optimizer=optimizer, **options), start, tolerance)
    return program


def assert_same_runs(runs, want, start, tolerance=TOLERANCE):
    """Every rank reports the original's losses and norms, and rank 0 has its gradients and its updates of `start`."""
    for number, expected in enumerate(want.steps):
        assert_same_tensors(runs[0].steps[number].gradients, expected.gradients, f"step {number}: gradient", tolerance)
        for rank, run in enumerate(runs):
            assert_close(run.steps[number].loss, expected.loss, f"step {number}, rank {rank}: loss", tolerance / 10)
            assert_close(run.steps[number].norm, expected.norm, f"step {number}, rank {rank}: norm", tolerance)
    state = runs[0].state
    assert state.keys() == want.state.keys(), f"the state dicts differ in {state.keys() ^ want.state.keys()}"
    updates = (
        {name: x[name].double() - start[name].to(x[name].dtype).double() for name in x} for x in (state, want.state)
    )
    # An update is a small difference of large numbers, so it has more rounding in it.
    assert_same_tensors(*updates, "update", 10 * tolerance)
    for rank, run in enumerate(runs):
        assert_close(run.evaluation, want.evaluation, f"rank {rank}: evaluation loss", tolerance / 10)


def assert_computes_alike(
    build, batches=None, *, loss=None, schedule=None, derive=True, tuning=None, tolerance=TOLERANCE
):
    """The quick check, in this process and without DeepSpeed: the emitted code's losses and gradients at tp1.

    Each batch runs whole, in training and then in evaluation mode. Returns the program.
    """
    batches, model = batches or token_batches(rows=3), noisy(build)
    program = compiled(build, "tp1", batches[0], schedule=schedule, derive=derive, tuning=tuning, loss=loss)
    module = lone_rank(program, model.state_dict())
    for number, batch in enumerate(batches):
        for side in (model, module):
            side.zero_grad()
        got, want = lone_loss(module, batch), loss_of(model, _copy(batch), loss)
        for value in (got, want):
            value.backward()
        assert_close(got.item(), want.item(), f"batch {number}: loss", tolerance / 10)
        gradients = _gradients(module.held.items()), _gradients(model.named_parameters())
        assert_same_tensors(*gradients, f"batch {number}: gradient", tolerance)
    with torch.no_grad():
        got, want = lone_loss(module, batches[0], training=False), loss_of(model.eval(), _copy(batches[0]), loss)
    assert_close(got.item(), want.item(), "evaluation loss", tolerance / 10)
    return program


def lone_rank(program, weights):
    """The module of a program for one rank, with no process group."""
    mesh = Mesh.alone(torch.device("cpu"))
    return RankModule(program, checked_weights(program, weights), mesh)


def lone_loss(module, batch, *, training=True):
    """The loss of a step that has one micro-batch."""
    micro_batch = MicroBatch(module.variant(batch, training=training), batch)
    module.load([micro_batch], micro_batch.counts().float(), 1)
    return module()


def assert_close(got, want, what, tolerance=TOLERANCE):
    assert math.isclose(got, want, rel_tol=tolerance), f"{what} is {got}, and should be {want}"


def assert_same_tensors(got, want, what, tolerance=TOLERANCE):
    """Each is within `tolerance` of its own norm. One that is all rounding, like a key bias's gradient, has a floor."""
    assert got.keys() == want.keys(), f"{what}: only one side has {sorted(got.keys() ^ want.keys())}"
    norms = {name: value.double().norm().item() for name, value in want.items()}
    floor, wrong = max(1e-2 * math.hypot(*norms.values()), 1e-30), {}
    for name, value in want.items():
        assert got[name].shape == value.shape, f"{what} of {name} has shape {got[name].shape}, not {value.shape}"
        error = (got[name].double() - value.double()).norm().item() / max(norms[name], floor)
        if not error <= tolerance:
            wrong[name] = f"{error:.2g}"
    assert not wrong, f"{what} is off by {wrong}"


def _gradients(named):
    return {name: parameter.grad.clone() for name, parameter in named if parameter.grad is not None}


def _copy(batch):
    return {key: value.clone() for key, value in batch.items()}

"""`engine(...)`, `backward` and `step`, beside the original in a plain PyTorch loop."""

from functools import partial
from operator import methodcaller

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dscc
from tests.models import routed
from tests.models.tiny import LM, MLP, Attention, Logits
from tests.support.harness import (
    Run,
    Step,
    assert_same_runs,
    compiled,
    noisy,
    run_program,
    run_ranks,
    sgd_config,
    share,
    token_batches,
    tokens,
    train_original,
)

with_copies = partial(LM, tied=True, attention=partial(Attention, 4, 1), mlp=MLP)
NOTHING_KEPT = {f"stage3_{name}": 0 for name in ("max_reuse_distance", "param_persistence_threshold")}


def from_logits(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def own_loss(engine, batch):
    return engine(**batch)


def outside_loss(engine, batch):
    return from_logits(engine(batch["input_ids"]), batch)


def loss_of_two_calls(engine, batch):
    return (own_loss(engine, batch) + outside_loss(engine, batch)) / 2


def mean_over_ranks(losses):
    total = torch.stack(losses).detach().mean() / torch.distributed.get_world_size()
    torch.distributed.all_reduce(total)
    return total.item()


def loop(program, *, weights, batches, loss_of):
    engine, steps = dscc.initialize(program, config=sgd_config(zero_optimization=NOTHING_KEPT), weights=weights), []
    engine.keep_gradients()
    for number, batch in enumerate(batches):
        losses = []
        for part in share(engine, batch):
            assert engine.global_step == number
            losses.append(loss_of(engine, part))
            engine.backward(losses[-1])
            engine.step()
        steps.append(Step(mean_over_ranks(losses), engine.grad_norm, engine.full_gradients()))
    with torch.no_grad():
        losses = [loss_of(engine.eval(), part) for part in share(engine, batches[0])]
    return Run(steps, engine.full_state_dict(), mean_over_ranks(losses))


@pytest.mark.parametrize(
    ("plan", "loss_of"),
    [
        ("dp2zero0", own_loss),
        ("dp2zero1", outside_loss),
        ("dp2zero2", loss_of_two_calls),
        ("tp2dp2zero3", loss_of_two_calls),
    ],
)
def test_the_loop_trains_alike(plan, loss_of):
    model, batches = noisy(with_copies), token_batches()
    start = {name: x.clone() for name, x in model.state_dict().items()}
    job = partial(loop, weights=start, batches=batches, loss_of=loss_of)
    runs = run_program(job, compiled(with_copies, plan), with_copies)
    assert_same_runs(runs, train_original(model, batches, pooled_rows=2), start)


def both_ways():
    """With equal counts of labels, the loop's mean of means is `train_batch`'s mean."""
    schedule = methodcaller("replace_moe", "mlp", experts=4, top_k=2)
    program = compiled(Logits, "dp2ep2zero2", schedule=schedule, loss=from_logits)
    batch, found = tokens() | {"labels": tokens()["input_ids"]}, []
    for in_loop in (False, True):
        engine = dscc.initialize(program, config=sgd_config())
        for part in share(engine, batch) if in_loop else ():
            engine.backward(outside_loss(engine, part))
            engine.step()
        if not in_loop:
            engine.train_batch(share(engine, batch))
        found.append((engine.grad_norm, engine.routing))
    return found


def test_the_loop_counts_routes_and_adds_the_term_of_new_experts():
    for (norm, routing), (norm_in_loop, routing_in_loop) in run_ranks(both_ways, 2):
        assert norm_in_loop == pytest.approx(norm, rel=1e-5)
        assert routing_in_loop.load == routing.load
        assert routing_in_loop.balancing_loss == pytest.approx(routing.balancing_loss, rel=1e-5)
        assert routing.balancing_loss > 0


with_dropout = partial(LM, mlp=MLP, drop=partial(nn.Dropout, 0.5))


def modes_and_misuse(program):
    engine, batch = dscc.initialize(program, config=sgd_config(4)), tokens(2)
    assert engine(**batch) != engine(**batch)
    assert engine.eval()(**batch) == engine(**batch)
    with pytest.raises(dscc.DsccError, match="no gradients to take"):
        engine.train().step()
    with pytest.raises(dscc.DsccError, match="backward takes a loss"):
        engine.backward(engine(batch["input_ids"]))
    engine.backward(engine(**batch))
    with pytest.raises(dscc.DsccError, match="twice in a row"):
        engine.backward(engine(**batch))
    engine.step()
    with pytest.raises(dscc.DsccError, match="inside a step: 1 of its 2"):
        engine.train_batch(share(engine, tokens(4)))
    engine.backward(engine(**batch) + torch.inf)
    with pytest.raises(dscc.RunError, match="step 1: the loss is inf"):
        engine.step()


def test_dropout_follows_the_mode_and_calls_out_of_order_are_refused():
    run_program(modes_and_misuse, compiled(with_dropout, "zero1"), with_dropout)


def logits_then_kept(program):
    engine, batch = dscc.initialize(program), tokens(2)
    spared = engine(**batch).logits
    engine.keep_logits()
    return spared, engine(**batch).logits.shape


def test_logits_are_kept_when_asked_for():
    ((spared, shape),) = run_program(logits_then_kept, compiled(routed.mixtral, "zero3"), routed.mixtral)
    assert (spared, shape[:2]) == (None, (2, 9))


def call(program):
    dscc.initialize(program)(**tokens(2))


def test_a_pipeline_refuses_the_loop():
    with pytest.raises(dscc.DsccError, match=r"pp2.*\n.*use train_batch"):
        run_program(call, compiled(LM, "pp2"), LM)

"""`program.module()` in a plain PyTorch loop, beside the original in the same loop."""

import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import dscc
from examples import moe_layer
from tests.models import routed, tiny
from tests.support.harness import (
    CLIP,
    RATE,
    assert_same_tensors,
    compiled,
    noisy,
    run_program,
    run_ranks,
    token_batches,
    tokens,
)


def own_loss(model, batch):
    output = model(batch["input_ids"], labels=batch["labels"])
    return getattr(output, "loss", output)


def from_logits(output, batch):
    return F.cross_entropy(output.flatten(0, 1), batch["labels"].flatten())


def outside_loss(model, batch):
    return from_logits(model(batch["input_ids"]), batch)


def loop(model, loss_of, parts, clip):
    """Each step accumulates the two-row micro-batches numbered `parts`."""
    optimizer, norms = torch.optim.SGD(model.parameters(), lr=RATE), []
    for batch in token_batches(lengths=(9, 5)):
        optimizer.zero_grad()
        for part in parts:
            (loss_of(model, {key: x[2 * part : 2 * part + 2] for key, x in batch.items()}) / len(parts)).backward()
        norms.append(clip(CLIP).item())
        optimizer.step()
    return norms


def on_ranks(program, *, weights, loss_of):
    module = program.module(weights=weights)
    norms = loop(module, loss_of, range(module.dp_rank, 4, module.dp_size), module.clip_grad_norm_)
    return norms, module.full_state_dict(), [name for name, _ in module.named_parameters()]


@pytest.mark.parametrize(
    ("build", "plan", "loss_of", "dtype", "tolerance"),
    [
        (partial(routed.lm, routed.Indexed), "dp4ep2", own_loss, torch.float64, 1e-6),
        (routed.mixtral, "tp2ep2", own_loss, torch.float32, 2e-3),
        (partial(tiny.Logits, tied=True), "tp2dp2", outside_loss, torch.float32, 2e-3),
        (tiny.Logits, "tp2sp", outside_loss, torch.float32, 2e-3),
    ],
)
def test_a_plain_loop_trains_alike(build, plan, loss_of, dtype, tolerance):
    model = noisy(build).to(dtype)
    start = {name: x.clone() for name, x in model.state_dict().items()}
    program = compiled(build, plan, dtype=dtype, loss=from_logits if loss_of is outside_loss else None)
    runs = run_program(partial(on_ranks, weights=start, loss_of=loss_of), program, build)
    want = loop(model, loss_of, range(4), partial(torch.nn.utils.clip_grad_norm_, list(model.parameters())))
    for norms, _, names in runs:
        assert norms == pytest.approx(want, rel=tolerance / 10 + 1e-7)
        assert set(names) <= start.keys()
    updates = ({name: state[name] - start[name] for name in state} for state in (runs[0][1], model.state_dict()))
    assert_same_tensors(*updates, "the update", tolerance)


def structures(program):
    module, batch = program.module(), tokens(2)
    spared, unlabelled = module(**batch, use_cache=False), module(batch["input_ids"])
    module.keep_logits()
    return type(spared).__name__, spared.logits, unlabelled.logits.detach(), module(**batch).logits.detach()


def test_logits_are_none_unless_they_are_asked_for():
    program = compiled(routed.mixtral, "tp2")
    kind, spared, *kept = run_program(structures, program, routed.mixtral)[1]
    assert (kind, spared) == ("MoeCausalLMOutputWithPast", None)
    want = dscc.create_schedule(routed.mixtral).model()(tokens(2)["input_ids"]).logits
    for logits in kept:
        torch.testing.assert_close(logits, want)


@dataclass
class Result:
    scores: torch.Tensor
    extras: dict


class Structured(tiny.LM):
    def forward(self, input_ids):
        scores = super().forward(input_ids)
        return Result(scores, {"best": scores.argmax(-1), "pair": (None, "text")})


def scores_loss(output, batch):
    return from_logits(output.scores, batch)


def upcycled():
    sch = dscc.create_schedule(partial(Structured, depth=1), example=tokens(2), loss=scores_loss)
    sch.replace_moe("mlp", experts=2)
    return sch


def structured():
    module = dscc.compile(upcycled(), plan="tp1").module()
    result = module(tokens(1)["input_ids"])
    module.balancing_loss.backward()
    learning = [name for name, p in module.named_parameters() if p.grad is not None and "mlp" in name]
    return type(result), result.extras["pair"], result.scores.detach(), result.extras["best"], learning


def test_any_structure_comes_back_and_the_balancing_loss_is_the_callers_to_add():
    ((kind, pair, scores, best, learning),) = run_ranks(structured, 1)
    want = upcycled().model()(tokens(1)["input_ids"])
    assert (kind, pair, learning) == (Result, (None, "text"), ["layers.0.mlp.router.weight"])
    torch.testing.assert_close((scores, best), (want.scores, want.extras["best"]))


def test_a_pipeline_is_refused():
    with pytest.raises(dscc.DsccError, match="a plain loop cannot run a pipeline"):
        compiled(tiny.LM, "pp2").module()


def run_example(*arguments):
    sys.argv[1:] = [*arguments, "--batch-size=2", "--num-tokens=8", "--model-dim=8", "--hidden-size=8", "--num-steps=2"]
    moe_layer.main(moe_layer.parse_options())


@pytest.mark.parametrize("arguments", [["--dtype=float64"], ["--impl=deepspeed", "--top=1", "--dtype=bfloat16"]])
def test_the_example_of_one_routed_layer(arguments, capfd):
    run_ranks(partial(run_example, *arguments), 2)
    lines = capfd.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines[-3:]] == ["step 0", "step 1", "mean of the last 2 steps"]
    assert lines[-2].endswith("TFLOP/s")
